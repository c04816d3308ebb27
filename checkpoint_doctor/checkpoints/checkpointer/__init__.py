"""Checkpointer: when to save, which checkpoints to keep, and stopping on a signal."""
