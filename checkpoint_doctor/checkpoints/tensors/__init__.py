"""Moves bytes between files and tensors, in a fixed amount of host memory."""
