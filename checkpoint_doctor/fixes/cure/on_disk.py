"""Tells the probe which host storages take no memory of their own, because they still read from a private copy."""

import mmap

import torch

# It is set on the storage, since `ckpt-doctor run`, the probe and the script may each have a copy of this package.
_MARK = "_mapped_from_private_copy"
_ENTRY_BYTES = 8
# The top three bits of a page's entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _FILE_BACKED = 0x80, 0x40, 0x20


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
