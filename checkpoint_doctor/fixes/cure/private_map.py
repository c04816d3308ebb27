"""Storages that are mapped from a copy on disk that no other process can reach.

A mapping of the checkpoint itself would not do: torch.save truncates in place, and the next read would end the process.
Each storage has an unlinked file of its own, which goes away with it. Writes to a storage stay in the process, as they
do in ordinary memory.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from ...base.errors import UsageError
from ...base.host import memory_at
from ...base.text import KIB
from ...checkpoints.storage.fetched import Range
from ...checkpoints.storage.paths import SCRATCH_VARIABLE
from ...checkpoints.storage.private_copy import Keep, NoPrivateCopy, copy_memory, copy_ranges

# A smaller storage stays in ordinary memory. Step counters and generator states live long, and would keep a file.
MIN_MAPPED_BYTES = 16 * KIB
# Linux allows a process 65,530 mappings by default, and everything else in it needs some too.
_MOST_FILES = 2**14
_POPULATE_READ = 22

Piece = TypeVar("Piece")
# It is set on the storage, since `ckpt-doctor run`, the probe and the script may each have a copy of this package.
_MARK = "_mapped_from_private_copy"
_ENTRY_BYTES = 8
# The top three bits of a page's entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _FILE_BACKED = 0x80, 0x40, 0x20


class _File:
    """Lives as long as a file is mapped."""


_files: "weakref.WeakSet[_File]" = weakref.WeakSet()


def map_from_file(source: int, ranges: list[Range]) -> list[torch.UntypedStorage]:
    """A storage for each range of an open file. The ranges are in the file's order."""
    return _map(ranges, [end - start for start, end in ranges], partial(copy_ranges, source))


def map_from_memory(storages: list[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
    """A copy of each host storage."""
    large = [memory_at(item.data_ptr(), item.nbytes()) for item in storages if item.nbytes() >= MIN_MAPPED_BYTES]
    mapped = iter(_map(large, [data.nbytes for data in large], copy_memory))
    return [next(mapped) if storage.nbytes() >= MIN_MAPPED_BYTES else _cloned(storage) for storage in storages]


def _cloned(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    clone = torch.UntypedStorage(storage.nbytes(), device="cpu")
    clone.copy_(storage)
    return clone


def _map(
    pieces: list[Piece], sizes: list[int], copy: Callable[[list[list[Piece]], Keep], None]
) -> list[torch.UntypedStorage]:
    if not pieces:
        return []
    # One load takes at most half of the files that are left. Beyond that, neighbours share one.
    most = (_MOST_FILES - len(_files)) // 2
    if most < 1:
        raise NoPrivateCopy("too many tensors wait on disk already")
    each = -(-len(pieces) // most)
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(part: int, descriptor: int, offsets: list[int]) -> None:
        whole, file = _mapped(descriptor), _File()
        _files.add(file)
        _populate(whole)
        for number, offset in enumerate(offsets, part * each):
            storages[number] = whole[offset : offset + sizes[number]]
            # On the parts, since torch 2.4 forgets what was set on the whole.
            vars(storages[number]).update({_MARK: True, "_private_file": file})

    try:
        copy([pieces[start : start + each] for start in range(0, len(pieces), each)], keep)
    except UsageError:
        raise NoPrivateCopy(f"{SCRATCH_VARIABLE} is not a folder") from None
    except RuntimeError as error:
        raise NoPrivateCopy(f"its private copy cannot be mapped ({error})") from None
    return [storages[number] for number in range(len(pieces))]


def _mapped(descriptor: int) -> torch.UntypedStorage:
    if sys.platform == "win32":
        # The mapping has a handle of its own, and the file goes with the last one.
        return torch.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), dtype=torch.uint8).untyped_storage()
    whole = torch.UntypedStorage.from_file(f"/dev/fd/{descriptor}", False, os.fstat(descriptor).st_size)
    assert isinstance(whole, torch.UntypedStorage)
    return whole


def _populate(storage: torch.UntypedStorage) -> None:
    """Maps the pages now, on several threads. Otherwise the one thread that copies them to the GPU waits for each."""
    if sys.platform == "linux":
        # A kernel from before 5.14 refuses, and nothing is lost but speed.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), _POPULATE_READ
        )


def is_on_disk(storage: torch.UntypedStorage) -> bool:
    """Whether it takes no memory of its own. False from the first write to it, and where the system cannot tell."""
    if not getattr(storage, _MARK, False):
        return False
    if _may_be_written(storage):
        setattr(storage, _MARK, False)
        return False
    return True


def _may_be_written(storage: torch.UntypedStorage) -> bool:
    """The kernel is asked, because a tensor's version misses writes through `.data` and NumPy."""
    if sys.platform != "linux":
        return True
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
