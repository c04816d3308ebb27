"""The library that reads, saves and restores checkpoints, inside the user's own process."""
