"""Benchmarks against peer libraries. Run them in the checkout: ``python -m benchmarks.NAME``."""
