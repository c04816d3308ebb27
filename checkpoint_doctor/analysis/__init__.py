"""Pure functions from a checkpoint's index or from recordings to findings, shared by the commands."""
