"""Bytes on disk to an index. Nothing here imports torch or runs code from a file."""
