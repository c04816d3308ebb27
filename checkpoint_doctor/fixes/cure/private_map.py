"""Storages that are mapped from a copy on disk that no other process can reach.

A mapping of the checkpoint itself would not do: torch.save truncates in place, and the next read would end the process.
Each storage has an unlinked file of its own, which goes away with it. Writes to a storage stay in the process, as they
do in ordinary memory.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator

import torch

from ...base.errors import UsageError
from ...base.host import has_room_on_disk, ranks_on_this_host
from ...base.memory import rounded_up
from ...base.text import GIB, KIB, MIB, format_size
from ...checkpoints.storage.paths import SCRATCH_VARIABLE, scratch_folder
from ...checkpoints.threads import share

# A smaller storage stays in ordinary memory. Step counters and generator states live long, and would keep a file.
MIN_MAPPED_BYTES = 16 * KIB
# As torch aligns its own storages.
ALIGNMENT = 64
# Linux allows a process 65,530 mappings by default, and everything else in it needs some too.
_MOST_FILES = 2**14
_SPARE_BYTES = GIB
_POPULATE_READ = 22

# Where some bytes start, and how many there are.
Span = tuple[int, int]
# It is set on the storage, since `ckpt-doctor run`, the probe and the script may each have a copy of this package.
_MARK = "_mapped_from_private_copy"
_ENTRY_BYTES = 8
# The top three bits of a page's entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _FILE_BACKED = 0x80, 0x40, 0x20


class NoPrivateCopy(Exception):
    """The message says why, as the end of a sentence."""


class _File:
    """Lives as long as a file is mapped."""


_files: "weakref.WeakSet[_File]" = weakref.WeakSet()


def map_from_file(source: int, spans: list[Span]) -> list[torch.UntypedStorage]:
    """A storage for each span of an open file. The spans are in the file's order."""

    def write(target: int, part: list[Span]) -> list[int]:
        # From a block's start, so that a file system that can share blocks does not copy them.
        start = part[0][0] - part[0][0] % mmap.PAGESIZE
        _copy_range(source, target, start, max(offset + nbytes for offset, nbytes in part))
        return [offset - start for offset, _ in part]

    before = os.fstat(source)
    storages = _map(spans, write)
    after = os.fstat(source)
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise NoPrivateCopy("it changed while it was being read")
    return storages


def map_from_memory(storages: list[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
    """A copy of each host storage."""

    def write(target: int, part: list[Span]) -> list[int]:
        offsets, end = [], 0
        for address, nbytes in part:
            offsets.append(rounded_up(end, ALIGNMENT))
            end = offsets[-1] + nbytes
            data = memoryview((ctypes.c_char * nbytes).from_address(address))
            while data:
                data = data[os.pwrite(target, data, end - len(data)) :]
        return offsets

    spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages if storage.nbytes() >= MIN_MAPPED_BYTES]
    mapped = iter(_map(spans, write))
    return [next(mapped) if storage.nbytes() >= MIN_MAPPED_BYTES else _cloned(storage) for storage in storages]


def _cloned(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    clone = torch.UntypedStorage(storage.nbytes(), device="cpu")
    clone.copy_(storage)
    return clone


def _map(spans: list[Span], write: Callable[[int, list[Span]], list[int]]) -> list[torch.UntypedStorage]:
    """`write` fills one file with some of the spans, and says where each starts in it."""
    if not spans:
        return []
    folder = _folder_with_room(sum(nbytes for _, nbytes in spans))
    # One load takes at most half of the files that are left. Beyond that, neighbours share one.
    most = (_MOST_FILES - len(_files)) // 2
    if most < 1:
        raise NoPrivateCopy("too many tensors wait on disk already")
    each = -(-len(spans) // most)
    parts = [spans[start : start + each] for start in range(0, len(spans), each)]
    storages: list[list[torch.UntypedStorage]] = [[] for _ in parts]

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                offsets = write(file.fileno(), parts[number])
                size = os.fstat(file.fileno()).st_size
                whole = torch.UntypedStorage.from_file(f"/dev/fd/{file.fileno()}", False, size)
            assert isinstance(whole, torch.UntypedStorage)
            _files.add(vars(whole).setdefault("_private_file", _File()))
            _populate(whole)
            for offset, (_, nbytes) in zip(offsets, parts[number], strict=True):
                storages[number].append(marked(whole[offset : offset + nbytes]))

    try:
        share(range(len(parts)), work)
    except (OSError, RuntimeError) as error:
        raise NoPrivateCopy(f"its private copy in {folder} failed ({error})") from None
    return [storage for part in storages for storage in part]


def _populate(storage: torch.UntypedStorage) -> None:
    """Maps the pages now, on several threads. Otherwise the one thread that copies them to the GPU waits for each."""
    if sys.platform == "linux":
        # A kernel from before 5.14 refuses, and nothing is lost but speed.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), _POPULATE_READ
        )


def _copy_range(source: int, target: int, start: int, end: int) -> None:
    while start < end:
        try:
            count = os.copy_file_range(source, target, end - start, start)
        except (OSError, AttributeError):
            # The two files are on different file systems.
            count = os.write(target, os.pread(source, min(MIB, end - start), start))
        if not count:
            raise OSError("the file ends early")
        start += count


def _folder_with_room(nbytes: int) -> str:
    if os.name != "posix":
        raise NoPrivateCopy("this system cannot map a deleted file")
    try:
        chosen = scratch_folder()
    except UsageError:
        raise NoPrivateCopy(f"{SCRATCH_VARIABLE} is not a folder") from None
    # Every rank makes its copy at the same moment.
    needed = nbytes * ranks_on_this_host()
    for folder in [chosen] if chosen else [tempfile.gettempdir(), "/var/tmp"]:
        if os.access(folder, os.W_OK) and has_room_on_disk(folder, needed + _SPARE_BYTES):
            return folder
    raise NoPrivateCopy(
        f"no disk has room for a private copy of {format_size(needed)}. Set {SCRATCH_VARIABLE} to a folder on one"
    )


def marked(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    setattr(storage, _MARK, True)
    return storage


def is_on_disk(storage: torch.UntypedStorage) -> bool:
    """False from the first write to it, and wherever the system cannot tell."""
    if not getattr(storage, _MARK, False):
        return False
    if _may_be_written(storage):
        setattr(storage, _MARK, False)
        return False
    return True


def _may_be_written(storage: torch.UntypedStorage) -> bool:
    """The kernel is asked, because a tensor's version misses writes through `.data` and NumPy."""
    # The pages at either end are shared with other storages.
    first = -(-storage.data_ptr() // mmap.PAGESIZE)
    count = max(0, (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE - first)
    try:
        with open("/proc/self/pagemap", "rb") as pages:
            pages.seek(first * _ENTRY_BYTES)
            entries = pages.read(count * _ENTRY_BYTES)
    except OSError:
        return True
    states = set(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES])
    return not states or any(state & (_PRESENT | _SWAPPED) and not state & _FILE_BACKED for state in states)
