"""Paths and files: reading bytes, replacing a file safely, and scratch space."""
