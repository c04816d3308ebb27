"""Wraps the calls that mark what a script is doing. Nothing here imports torch before the script has."""
