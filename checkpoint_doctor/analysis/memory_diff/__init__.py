"""Accounts for the difference between two runs' memory."""
