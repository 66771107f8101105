"""Writing a checkpoint: plan every byte, convert in threads, resume, read back, rename."""
