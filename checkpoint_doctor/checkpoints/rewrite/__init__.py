"""Writing a checkpoint's index out as a new file, without torch."""
