"""Find a checkpoint and read its weights a tensor at a time."""
