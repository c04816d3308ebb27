"""A copy of storages that no other process can reach.

Holding the checkpoint open is not enough, since torch.save truncates in place. The copy is an unlinked file, so it
goes away with its last reference or with the process.
"""

import contextlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO

from zlib_ng.zlib_ng import crc32

from ...base.errors import CheckpointError, DamagedError
from ...base.host import has_room_on_disk, host_free_bytes, ranks_on_this_host
from ...base.memory import CHUNK_BYTES
from ...base.text import GIB, format_size, listing
from ..index import Source, Storage
from ..storage.fetched import FetchedFile
from ..storage.file_bytes import OpenFile, is_fetched, opened, plan_reads, raw_ranges, reading_threads, storage_chunks
from ..storage.paths import SCRATCH_VARIABLE, is_remote, scratch_folder
from ..threads import share

_FICLONE = 0x40049409
_SPARE_BYTES = GIB
_Moves = dict[Storage, tuple[Source, int]]


def make_private(names: dict[Storage, str], verify: bool) -> str | None:
    """Point the storages at a private copy, and say where that is. None where there is no room for one."""
    nbytes = sum(storage.nbytes for storage in names)
    home = _folder_of(next(iter(names)).source)
    if home:
        with contextlib.suppress(OSError, ImportError):
            _reflink(names, verify, home)
            return "a reflink of the checkpoint"
    for where, create in _places(nbytes, home):
        with contextlib.suppress(OSError):
            _repoint(_copy(names, verify, create))
            return where
    return None


def inflate(names: dict[Storage, str], verify: bool) -> None:
    """Deflated data can be read only from its start, so it is unpacked before it is cut into pieces."""
    if names and make_private(names, verify) is None:
        needed = format_size(sum(storage.nbytes for storage in names))
        raise CheckpointError(
            f"There is no room to unpack {needed} of compressed data. Set {SCRATCH_VARIABLE} to a folder with room."
        )


def _folder_of(source: Source) -> str | None:
    """None for a file that is on no local disk."""
    if is_fetched(source) or is_remote(source.path):
        return None
    return os.path.dirname(os.path.realpath(source.path))


def _places(nbytes: int, home: str | None) -> Iterator[tuple[str, Callable[[], IO[bytes]]]]:
    chosen = scratch_folder()
    for folder in [chosen] if chosen else [tempfile.gettempdir(), "/var/tmp", home]:
        if folder and has_room_on_disk(folder, nbytes + _SPARE_BYTES):
            yield f"an unlinked file in {folder}", lambda folder=folder: _unlinked(folder)  # type: ignore[misc]
    if hasattr(os, "memfd_create") and 2 * nbytes < (host_free_bytes() or 0) // ranks_on_this_host():
        yield "host memory", lambda: os.fdopen(os.memfd_create("checkpoint-doctor"), "r+b", buffering=0)


def _unlinked(folder: str) -> IO[bytes]:
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def _private_source(handle: IO[bytes]) -> Source:
    source = Source("a private copy of the checkpoint", 0, handle=handle)
    weakref.finalize(source, handle.close)
    return source


def _reflink(names: dict[Storage, str], verify: bool, home: str) -> None:
    import fcntl

    if any(storage.encoding != "raw" for storage in names):
        raise OSError("compressed data must be unpacked")
    clones = {}
    for source in {storage.source for storage in names}:
        clone = clones[source] = _private_source(_unlinked(home))
        assert clone.handle is not None
        with opened(source) as file:
            if isinstance(file, FetchedFile):
                raise OSError("only a local file can be cloned")
            fcntl.ioctl(clone.handle.fileno(), _FICLONE, file.fileno())
    if verify:
        _copy(names, verify, None)
    _repoint({storage: (clones[storage.source], storage.offset or 0) for storage in names})


def _copy(names: dict[Storage, str], verify: bool, create: Callable[[], IO[bytes]] | None) -> _Moves:
    """Read and check each storage, and write it out if asked. Each thread has a file: one would make them queue."""
    moves: _Moves = {}
    damaged = []

    def copy_one(file: OpenFile, storage: Storage, copy: Source | None, buffer: memoryview) -> None:
        checksum, checked = 0, verify and storage.crc32 is not None
        if copy:
            moves[storage] = copy, copy.size
        for chunk in storage_chunks(file, storage, buffer):
            checksum = crc32(chunk, checksum) if checked else 0
            if copy:
                _append(copy, memoryview(chunk))
        if checked and checksum != storage.crc32:
            damaged.append(names[storage])

    def work(groups: Iterator[list[Storage]]) -> None:
        copy = _private_source(create()) if create else None
        buffer = memoryview(bytearray(2**20))
        for source, of_one_file in itertools.groupby(groups, lambda group: group[0].source):
            with opened(source) as file:
                for group in of_one_file:
                    plan_reads(file, raw_ranges(group))
                    for storage in group:
                        copy_one(file, storage, copy, buffer)

    fetching_threads = reading_threads({storage.source for storage in names})
    if fetching_threads:
        groups = _neighbours(list(names))
    else:
        groups = [[storage] for storage in sorted(names, key=lambda storage: -storage.nbytes)]
    share(groups, work, fetching_threads)
    if damaged:
        raise DamagedError(f"the data of {listing(sorted(damaged))} does not match its checksum")
    return moves


def _neighbours(storages: list[Storage]) -> list[list[Storage]]:
    """In the order of their files, with small ones in groups that one request can fetch."""
    groups: list[list[Storage]] = []
    room = 0
    for storage in sorted(storages, key=lambda storage: (id(storage.source), storage.offset or 0)):
        if not groups or storage.nbytes > room or storage.source is not groups[-1][0].source:
            groups.append([])
            room = CHUNK_BYTES
        groups[-1].append(storage)
        room -= storage.nbytes
    return groups


def _append(copy: Source, data: memoryview) -> None:
    assert copy.handle is not None
    copy.size += data.nbytes
    while data:
        data = data[copy.handle.write(data) :]


def _repoint(moves: _Moves) -> None:
    for storage, (source, offset) in moves.items():
        storage.source, storage.offset, storage.encoding, storage.crc32 = source, offset, "raw", None
