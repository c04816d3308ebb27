"""Finds the script's live objects, and which variables lead to them."""
