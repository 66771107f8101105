"""Rounding a model's layers under measured statistics, and keeping the results."""
