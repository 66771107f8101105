"""Plumbing that knows nothing of models: files, names, units and terminal output."""
