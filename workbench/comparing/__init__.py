"""Ranking anyone's checkpoints of one model on the same tokens."""
