"""What runs inside a child process. Started by name, never imported by the parent."""
