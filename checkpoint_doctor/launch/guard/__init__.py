"""Keeps a trial from changing anything of the user's, with the strongest means that the host allows."""
