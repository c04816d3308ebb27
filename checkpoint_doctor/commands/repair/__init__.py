"""repair: a copy of a checkpoint with its faults mended."""
