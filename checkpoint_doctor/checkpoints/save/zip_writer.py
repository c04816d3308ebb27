"""Writing values as torch.save zips, one after another, in a file.

Into a local file, several threads write the large records at their places first, and the rest follows in order. Into
anything else it all goes in order. The bytes are the same either way.
"""

import io
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from ...base.errors import CheckpointError, UnreadableError, UsageError
from ...base.memory import ALIGNMENT, MAX_THREADS
from ...base.text import MIB
from ..formats import limits
from ..formats.pickles.builder import Builder
from ..formats.pickles.pickle_machine import read_pickle
from ..formats.sections.roles import find_sections
from ..formats.zip_layout import Record, zip_parts
from ..index import HEADER_KEY, Index, Source
from ..storage.atomic import not_saved, replace_file
from ..storage.file_bytes import write_at
from ..tensors.reading import Reader, Readers, Run
from ..threads import share
from .pickling import Alone, records_of

# A smaller record is not worth a system call of its own.
_SMALL_BYTES = 2**16
# The disk is set to work after this much, so that it writes while the rest is still being copied.
_SYNC_EVERY_BYTES = 256 * MIB


@dataclass(frozen=True)
class Writing:
    """How one save writes its files."""

    most_threads: int = MAX_THREADS
    # Called once the data has been read. If it raises, the file does not take the earlier one's place.
    check: Callable[[], None] = lambda: None


def write_values(place: str | IO[bytes], values: list[object], writing: Writing) -> list[int]:
    """Write to a path or a URL, all or nothing, or into a file that the caller opened. Returns each zip's size."""
    name = place if isinstance(place, str) else "The checkpoint"
    try:
        zips = [records_of(value) for value in values]
    except (RuntimeError, KeyError) as error:
        raise not_saved(name, error) from error
    for value, (index, *_) in zip(values, zips, strict=True):
        if not isinstance(value, Alone) and isinstance(index.data, bytes):
            refuse_unreadable(name, index.data)
    sizes = _lay_out(zips)

    def write(file: IO[bytes]) -> None:
        # The caller's file may append or compress, whatever its descriptor says.
        in_parallel = isinstance(place, str) and file.seekable() and hasattr(os, "pwrite")
        written = _write_large_records(file.fileno(), zips, writing) if in_parallel else set()
        _write_in_order(file, zips, written, writing)

    if isinstance(place, str):
        replace_file(place, write, expected_bytes=sum(sizes))
        return sizes
    try:
        write(place)
        if hasattr(place, "flush"):
            place.flush()
    except (OSError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"The open file could not be written ({error}), and holds no whole checkpoint."
        ) from error
    return sizes


def _parts(records: list[Record[Run]]) -> Iterator[bytes | Record[Run]]:
    # From torch 2.7 the user can ask for a wider alignment, for direct reads by the GPU.
    return zip_parts(records, getattr(torch.serialization, "_get_storage_alignment", lambda: ALIGNMENT)())


def _lay_out(zips: list[list[Record[Run]]]) -> list[int]:
    at, sizes = 0, []
    for records in zips:
        start = at
        for part in _parts(records):
            if isinstance(part, Record):
                part.offset = at
                at += part.nbytes
            else:
                at += len(part)
        sizes.append(at - start)
    return sizes


@dataclass(slots=True)
class _Task:
    record: Record[Run]
    piece: Run
    offset: int
    crc32: int = 0


def _write_large_records(descriptor: int, zips: list[list[Record[Run]]], writing: Writing) -> set[Record[Run]]:
    tasks = []
    for records in zips:
        for record in records:
            if isinstance(record.data, Run) and record.nbytes > _SMALL_BYTES:
                shift = record.offset - record.data.start
                tasks += [_Task(record, piece, piece.start + shift) for piece in record.data.pieces()]
    readers = Readers((task.piece for task in tasks), writing.most_threads)
    if readers.threads == 1:
        return set()
    syncer = _Syncer(descriptor)

    def work(mine: Iterator[_Task]) -> None:
        with readers.one() as reader:
            for task in mine:
                data = reader.read(task.piece)
                task.crc32 = crc32(data)
                write_at(descriptor, data, task.offset)
                syncer.reached(task.offset)

    share(tasks, work, readers.threads)
    for task in tasks:
        task.record.crc32 = crc32_combine(task.record.crc32, task.crc32, task.piece.nbytes)
    return {task.record for task in tasks}


class _Syncer:
    """One thread at a time waits for the disk, while the others go on."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._synced_at = descriptor, 0
        self._lock = threading.Lock()

    def reached(self, offset: int) -> None:
        if offset - self._synced_at >= _SYNC_EVERY_BYTES and self._lock.acquire(blocking=False):
            try:
                self._synced_at = offset
                os.fsync(self._descriptor)
            finally:
                self._lock.release()


def _write_in_order(
    file: IO[bytes], zips: list[list[Record[Run]]], written: set[Record[Run]], writing: Writing
) -> None:
    left = [record.data for records in zips for record in records if record not in written]
    with Readers((data for data in left if isinstance(data, Run)), 1).one() as reader:
        for records in zips:
            for part in _parts(records):
                if isinstance(part, bytes):
                    _write(file, memoryview(part))
                elif part in written:
                    file.seek(part.nbytes, os.SEEK_CUR)
                else:
                    _write_data(file, part, reader)
                # Before the zip's directory, since the caller's own file cannot be taken back.
                if part is zips[-1][-1]:
                    writing.check()


def _write_data(file: IO[bytes], record: Record[Run], reader: Reader) -> None:
    pieces = [memoryview(record.data)] if isinstance(record.data, bytes) else map(reader.read, record.data.pieces())
    for data in pieces:
        record.crc32 = crc32(data, record.crc32)
        _write(file, data)


def _write(file: IO[bytes], data: memoryview) -> None:
    if not isinstance(file, io.RawIOBase):
        # A file of the caller's own making may keep what it is given, and the reader's buffer is used again.
        file.write(data if isinstance(file, io.BufferedIOBase) else bytes(data))
        return
    while data:
        data = data[file.write(data) :]


def refuse_unreadable(name: str, pickled: bytes) -> None:
    try:
        if len(pickled) > limits.INDEX_BYTES:
            raise limits.past_limit("bytes of index", limits.INDEX_BYTES)
        root, _ = read_pickle(pickled, Builder(Source(name, 0)))
        match root:
            # A folder keeps all that is not sharded in a tuple.
            case (dict() as tree,) | (dict() as tree) if HEADER_KEY in tree:
                find_sections(Index(name, "torch-zip", tree, []))
    except UnreadableError as error:
        raise UsageError(
            f"{name} was not saved, since it could not be resumed: {error}. Keep long lists as tensors or arrays, or "
            "in a file of their own. Any earlier checkpoint is still whole."
        ) from None
