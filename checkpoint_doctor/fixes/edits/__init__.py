"""Reading a user's source, finding where a change is sound, and writing the change.

This runs only in the parent process. Python's own `ast` reads, and LibCST writes, because it keeps the formatting.
"""
