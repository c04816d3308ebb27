"""Reads a pickle as data, without running any of its code."""
