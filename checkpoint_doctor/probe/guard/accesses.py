"""Tells a measurement which files a guarded script reads and writes. Each path is absolute, as the script sees it.

A file in a remote store is named by its URL.
"""

from collections.abc import Callable, Iterable

# A file that the overlay holds is opened for reading.
on_read: list[Callable[[str], None]] = []
# A file is opened for writing, or gets a new name.
on_write: list[Callable[[str], None]] = []
# A file in a remote store is deleted, or loses its name.
on_delete: list[Callable[[str], None]] = []
# The script looked for a path that the overlay does not hold. It may exist outside.
on_miss: list[Callable[[str], None]] = []
# Each gives the files that other programs, too, have written since a time.
written_since: list[Callable[[float], Iterable[str]]] = []


def tell(listeners: list[Callable[[str], None]], path: str) -> None:
    for listener in listeners:
        listener(path)
