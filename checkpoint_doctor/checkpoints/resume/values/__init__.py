"""Turns the nodes of an index into real values, for the loader."""
