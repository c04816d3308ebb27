"""A pickle of unknown length inside a file."""

from typing import Any

from ....base.errors import TruncatedError
from ...index import Source
from ...storage.file_bytes import OpenFile, read_at
from .. import limits
from .builder import Builder
from .pickle_machine import read_pickle


def read_pickle_at(file: OpenFile, source: Source, offset: int, end: int | None = None) -> tuple[Any, int, Builder]:
    """The tree, the file position after it, and its builder. Reads little of what follows, which is tensor data."""
    end = source.size if end is None else end
    window = 2**16
    while True:
        builder = Builder(source)
        data = read_at(file, offset, min(window, end - offset))
        try:
            root, length = read_pickle(data, builder, complete=False)
            return root, offset + length, builder
        except TruncatedError:
            if offset + window >= end:
                raise
            if window >= limits.INDEX_BYTES:
                raise limits.past_limit("bytes of index", limits.INDEX_BYTES) from None
            window *= 8
