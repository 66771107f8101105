"""Running a checkpoint in transformers, a block at a time."""
