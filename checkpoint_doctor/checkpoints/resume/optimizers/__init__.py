"""Restores an optimizer's settings and state."""
