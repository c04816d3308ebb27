"""Checkpoints of several files: which files a framework writes, and where each goes in the tree."""
