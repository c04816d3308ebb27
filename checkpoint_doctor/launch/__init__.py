"""Start, stop and clean up child processes, and collect their recordings."""
