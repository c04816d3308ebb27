"""repair, convert and the diff of checkpoints: from an index to a new file, or to differences. No torch is needed."""
