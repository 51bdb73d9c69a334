"""Least squares and logistic regression."""

from mltrainers.linear.linear_regression import LinearRegression, Ridge
from mltrainers.linear.logistic import LogisticRegression
from mltrainers.linear.ols import OLSRegressor

__all__ = ["LinearRegression", "LogisticRegression", "OLSRegressor", "Ridge"]
