"""Spending a size budget."""
