"""Solvers of linear models. They take row sources and return arrays."""
