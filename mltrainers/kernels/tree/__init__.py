"""Kernels that bin features and grow trees."""
