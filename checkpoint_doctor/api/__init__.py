"""The public functions that join the steps."""
