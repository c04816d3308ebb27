"""Saving while training goes on: a copy of the state in host memory, and the thread that writes it."""
