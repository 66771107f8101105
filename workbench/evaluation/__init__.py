"""Quality on held-out text."""
