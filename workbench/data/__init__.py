"""Measured time series, and reading them from tables."""
