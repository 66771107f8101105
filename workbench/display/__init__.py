"""Plots, rich display, the explorer and the model card."""
