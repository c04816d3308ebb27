"""What a checkpoint holds, what is wrong with it, and what resuming it will cost."""
