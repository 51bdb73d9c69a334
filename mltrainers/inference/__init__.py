"""Covariances, test statistics and summaries of linear models."""
