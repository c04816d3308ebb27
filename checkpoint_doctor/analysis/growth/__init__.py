"""What grows during a run, and whether it is a leak."""
