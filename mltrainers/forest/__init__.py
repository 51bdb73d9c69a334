"""The random forest estimators."""
