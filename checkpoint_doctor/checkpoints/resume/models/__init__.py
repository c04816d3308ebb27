"""Restores a module's weights."""
