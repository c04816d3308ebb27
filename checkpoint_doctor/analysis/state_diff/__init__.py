"""Accounts for the difference between a resumed run's state and that of the run it continues."""
