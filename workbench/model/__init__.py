"""An opened model, and running it in transformers, whole or a block at a time."""
