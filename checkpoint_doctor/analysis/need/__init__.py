"""What replaying a run's allocations shows: the memory that it needs, and why it ran out."""
