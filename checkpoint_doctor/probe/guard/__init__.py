"""The guard's part inside a trial's Python: what the kernel cannot redirect, and remote stores."""
