"""Copies of a checkpoint's bytes that no other process can reach, for state that waits to be placed.

Holding the checkpoint open is not enough, since torch.save truncates in place. A copy is made of unlinked files, so it
goes away with its last reference or with the process. safe_resume reads its copy, and `ckpt-doctor run` maps its own,
in a Python that may have only the standard library.
"""

import contextlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, TypeVar

from ...base.errors import DamagedError, changed_while_read
from ...base.host import has_room_on_disk, host_free_bytes, ranks_on_this_host
from ...base.memory import ALIGNMENT, CHUNK_BYTES, rounded_up
from ...base.mounts import FICLONE, may_be_bucket
from ...base.text import GIB, MIB, format_size, listing
from ..index import Source, Storage
from ..threads import share
from .fetched import FetchedFile, Range
from .file_bytes import (
    OpenFile,
    has_changed,
    identity_of,
    is_fetched,
    opened,
    plan_reads,
    raw_ranges,
    read_descriptor,
    reading_threads,
    storage_chunks,
)
from .lease import LeasedFile, can_lease
from .paths import SCRATCH_VARIABLE, is_remote, scratch_folder

_SPARE_BYTES = GIB
# Each has a process.
_MOST_LEASES = 4

Part = TypeVar("Part")
_Create = Callable[[], IO[bytes]]
_Check = Callable[[dict[Storage, str]], None]
_Moves = dict[Storage, tuple[Source, int]]
# Gets a part's number, the descriptor of its copy, and where each of its pieces starts there. The copy is then closed.
Keep = Callable[[int, int, list[int]], None]


class NoPrivateCopy(Exception):
    """The message says why, as the end of a sentence."""


def make_private(names: dict[Storage, str], verify: bool, check: _Check) -> str:
    """Point the storages at a private copy, unpacked, and say where that is.

    With `verify` their checksums are compared. `check` does that where no copy passes through this process.
    """
    home = _folder_of(next(iter(names)).source)
    if home:
        with contextlib.suppress(OSError, ImportError):
            _reflink(names, verify, check, home)
            return "a reflink of the checkpoint"
    nbytes = sum(storage.nbytes for storage in names)
    if home and _suits_a_lease(names, nbytes):
        with contextlib.suppress(NoPrivateCopy):
            where = _in_first_place(partial(_lease, names, verify, check), nbytes, home, or_in_memory=True)
            return f"the checkpoint. If a writer comes, it is first copied to {where}"
    return _in_first_place(lambda create: _repoint(_copy(names, verify, create)), nbytes, home, or_in_memory=True)


def copy_ranges(source: int, parts: list[list[Range]], keep: Keep) -> None:
    """Copy an open file's ranges to disk, into one file for each part. They are in the file's order."""

    def write(target: int, part: list[Range]) -> list[int]:
        # From a block's start, so that a file system that can share blocks does not copy them.
        first = part[0][0] - part[0][0] % mmap.PAGESIZE
        _copy_range(source, target, first, max(end for _, end in part))
        return [start - first for start, _ in part]

    before = identity_of(os.fstat(source))
    _copy_parts(parts, sum(end - start for part in parts for start, end in part), write, keep)
    if has_changed(source, before):
        raise NoPrivateCopy("it changed while it was being read")


def copy_memory(parts: list[list[memoryview]], keep: Keep) -> None:
    """Copy host memory to disk, into one file for each part."""

    def write(target: int, part: list[memoryview]) -> list[int]:
        offsets = list(itertools.accumulate((rounded_up(data.nbytes, ALIGNMENT) for data in part[:-1]), initial=0))
        for data, offset in zip(part, offsets, strict=True):
            os.lseek(target, offset, os.SEEK_SET)
            _write_all(target, data)
        return offsets

    _copy_parts(parts, sum(data.nbytes for part in parts for data in part), write, keep)


def _copy_parts(parts: Sequence[Part], nbytes: int, write: Callable[[int, Part], list[int]], keep: Keep) -> None:
    def work(create: _Create, numbers: Iterator[int]) -> None:
        for number in numbers:
            with create() as file:
                keep(number, file.fileno(), write(file.fileno(), parts[number]))

    _in_first_place(lambda create: share(range(len(parts)), partial(work, create)), nbytes)


def _in_first_place(
    write: Callable[[_Create], None], nbytes: int, home: str | None = None, or_in_memory: bool = False
) -> str:
    """Have `write` make the copy in the first place that takes it, and say which that is."""
    # Every rank makes its copy at the same moment.
    needed = nbytes * ranks_on_this_host()
    reason = f"no disk has room for a private copy of {format_size(needed)}. Set {SCRATCH_VARIABLE} to a folder on one"
    for where, create in _places(needed, home, or_in_memory):
        try:
            write(create)
        except OSError as error:
            reason = f"its private copy in {where} failed ({error})"
        else:
            return where
    raise NoPrivateCopy(reason)


def _places(nbytes: int, home: str | None, or_in_memory: bool) -> Iterator[tuple[str, _Create]]:
    chosen = scratch_folder()
    for folder in [chosen] if chosen else [tempfile.gettempdir(), "/var/tmp", home]:
        if folder and os.access(folder, os.W_OK) and has_room_on_disk(folder, nbytes + _SPARE_BYTES):
            yield f"an unlinked file in {folder}", partial(_unlinked, folder)
    if or_in_memory and hasattr(os, "memfd_create") and 2 * nbytes < (host_free_bytes() or 0):
        yield "host memory", lambda: os.fdopen(os.memfd_create("checkpoint-doctor"), "r+b", buffering=0)


def _folder_of(source: Source) -> str | None:
    """None for a file that is on no local disk."""
    if is_fetched(source) or is_remote(source.path):
        return None
    folder = os.path.dirname(os.path.realpath(source.path))
    return None if may_be_bucket(folder) else folder


def _unlinked(folder: str) -> IO[bytes]:
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def _private_source(handle: IO[bytes]) -> Source:
    source = Source("a private copy of the checkpoint", 0, handle=handle)
    # An exit handler may still save the state.
    weakref.finalize(source, handle.close).atexit = False
    return source


def _reflink(names: dict[Storage, str], verify: bool, check: _Check, home: str) -> None:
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
            fcntl.ioctl(clone.handle.fileno(), FICLONE, file.fileno())
    if verify:
        check(names)
    _repoint({storage: (clones[storage.source], storage.offset or 0) for storage in names})


def _suits_a_lease(names: dict[Storage, str], nbytes: int) -> bool:
    sources = {storage.source for storage in names}
    if len(sources) > _MOST_LEASES or any(storage.encoding != "raw" for storage in names):
        return False
    return all(source.handle is None and can_lease(source.path, nbytes) for source in sources)


def _lease(names: dict[Storage, str], verify: bool, check: _Check, create: _Create) -> None:
    files = {
        source: LeasedFile(source.path, list(raw_ranges(item for item in names if item.source is source)), create())
        for source in {storage.source for storage in names}
    }
    leased = {source: _private_source(file) for source, file in files.items()}
    if verify:
        check(names)
    for source, file in files.items():
        # Asked only now, since it starts during the check. Another folder would not help it.
        if not file.has_keeper():
            raise NoPrivateCopy("the lease has no keeper")
        if has_changed(file.fileno(), source.identity):
            raise changed_while_read(source.path)
    _repoint({storage: (leased[storage.source], storage.offset or 0) for storage in names})


def _copy(names: dict[Storage, str], verify: bool, create: _Create) -> _Moves:
    """Read, check and write each storage. Each thread has a file: one would make them queue."""
    from zlib_ng.zlib_ng import crc32

    moves: _Moves = {}
    damaged = []

    def copy_one(file: OpenFile, storage: Storage, copy: Source, buffer: memoryview) -> None:
        assert copy.handle is not None
        checksum, checked = 0, verify and storage.crc32 is not None
        moves[storage] = copy, copy.size
        for chunk in storage_chunks(file, storage, buffer):
            checksum = crc32(chunk, checksum) if checked else 0
            _write_all(copy.handle.fileno(), memoryview(chunk))
            copy.size += len(chunk)
        if checked and checksum != storage.crc32:
            damaged.append(names[storage])

    def work(groups: Iterator[list[Storage]]) -> None:
        copy = _private_source(create())
        buffer = memoryview(bytearray(MIB))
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


def _write_all(descriptor: int, data: memoryview) -> None:
    """At the file's position, since Windows has no pwrite."""
    while data:
        data = data[os.write(descriptor, data) :]


def _repoint(moves: _Moves) -> None:
    for storage, (source, offset) in moves.items():
        storage.source, storage.offset, storage.encoding, storage.crc32 = source, offset, "raw", None


def _copy_range(source: int, target: int, start: int, end: int) -> None:
    while start < end:
        try:
            count = os.copy_file_range(source, target, end - start, start)
        except (OSError, AttributeError):
            # The two files are on different file systems.
            count = os.write(target, read_descriptor(source, start, min(MIB, end - start)))
        if not count:
            raise OSError("the file ends early")
        start += count
