"""np.memmap opens its file for writing by default, which would copy a whole data set that the script only reads.

So a large file of the user's is mapped privately. Only once the script has written to that mapping is the file copied.
"""

import ctypes
import functools
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from .file_calls import Guard

_LARGE_BYTES, _CHUNK_BYTES = 64 * 2**20, 16 * 2**20
_FIXED, _NO_RESERVE = 0x10, 0x4000
# By address, the mappings that are still private.
_private: dict[int, "_PrivateMap"] = {}


class _PrivateMap:
    def __init__(self, array: Any, path: str) -> None:
        self.path, self._mapping = path, array.base
        self._offset = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
        self._address = array.ctypes.data - array.offset % mmap.ALLOCATIONGRANULARITY
        with open(path, "rb") as file:
            self._map(file.fileno(), mmap.MAP_PRIVATE | _NO_RESERVE)
            # In a view, a descriptor would go on to read the trial's copy.
            self._original = mmap.mmap(file.fileno(), len(self._mapping), prot=mmap.PROT_READ, offset=self._offset)
        _private[self._address] = self
        weakref.finalize(array, self._close)

    def _map(self, descriptor: int, flags: int) -> None:
        """In place of what is at this address, so that every view of the array follows."""
        function = ctypes.CDLL(None, use_errno=True).mmap
        function.restype = ctypes.c_void_p
        numbers = (self._address, len(self._mapping), mmap.PROT_READ | mmap.PROT_WRITE, flags | _FIXED, descriptor)
        if function(*map(ctypes.c_long, (*numbers, self._offset))) != self._address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.path)

    def _is_written(self) -> bool:
        with open("/proc/self/smaps") as table:
            found = re.search(rf"^{self._address:x}-.*?^Anonymous: +(\d+).*?^Swap: +(\d+)", table.read(), re.M | re.S)
        return found is not None and found.groups() != ("0", "0")

    def write_back(self) -> None:
        """Only the bytes that it changed, since other ranks may have changed others. The mapping is shared after it."""
        if _private.get(self._address) is not self or self._mapping.closed or not self._is_written():
            return
        import numpy as np

        del _private[self._address]
        size = len(self._mapping)
        with open(self.path, "r+b") as file, mmap.mmap(file.fileno(), size, offset=self._offset) as shared:
            for start in range(0, size, _CHUNK_BYTES):
                ours = np.frombuffer(self._mapping[start : start + _CHUNK_BYTES], np.uint8)
                original = np.frombuffer(self._original[start : start + _CHUNK_BYTES], np.uint8)
                np.copyto(np.frombuffer(shared, np.uint8, len(ours), start), ours, where=ours != original)
            self._map(file.fileno(), mmap.MAP_SHARED)

    def _close(self) -> None:
        self.write_back()
        if _private.get(self._address) is self:
            del _private[self._address]
        self._original.close()


def write_back(path: str | None = None) -> None:
    """Puts what the script has written to one file's mappings, or to all, into the trial's files."""
    for item in list(_private.values()):
        if path in (None, item.path):
            item.write_back()


def install(guard: Guard, numpy: Any) -> None:
    make, flush = numpy.memmap.__new__, numpy.memmap.flush

    @functools.wraps(make)
    def new(cls: type, filename: Any, dtype: object = numpy.uint8, mode: str = "r+", *args: Any, **options: Any) -> Any:
        def made(file: object) -> Any:
            return make(cls, file, dtype, mode, *args, **options)

        if not isinstance(filename, str | os.PathLike):
            return made(filename)
        write_back(path := guard.overlay.resolve(os.fspath(filename)))
        is_large = mode in ("r+", "readwrite") and os.path.isfile(path) and os.path.getsize(path) >= _LARGE_BYTES
        is_users = is_large and not guard.overlay.is_unguarded(path) and not guard.overlay.holds(path)
        array = _privately(guard, path, made) if is_users else None
        return made(filename) if array is None else array

    @functools.wraps(flush)
    def flush_written(array: Any) -> None:
        if array.filename:
            write_back(os.fspath(array.filename))
        flush(array)

    numpy.memmap.__new__, numpy.memmap.flush = staticmethod(new), flush_written


def _privately(guard: Guard, path: str, make: Callable[[object], Any]) -> Any:
    """NumPy lays the array out on an empty file of the same size. None where it would make the file longer."""
    with tempfile.TemporaryFile(dir=guard.overlay.plan.folder) as empty:
        empty.truncate(size := os.path.getsize(path))
        array = make(empty)
        if os.fstat(empty.fileno()).st_size != size:
            return None
    array.filename = path
    _PrivateMap(array, path)
    return array
