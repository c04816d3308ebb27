"""Reading a checkpoint from a file that the caller has open. It starts at the file's position, and leaves that be."""

import io
import os
import stat
import threading
from typing import IO, TYPE_CHECKING

from ...base.errors import StorageError, UsageError
from ...base.memory import CHUNK_BYTES
from ...base.secrets import hide_secrets
from ..index import Source, Span
from .fetched import FetchedSource
from .file_bytes import Spool, identity_of

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_LABEL = "<open file>"
# Their files can seek, but go back by unpacking everything again from the start.
_DECOMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression")


def is_open_file(given: object) -> "TypeIs[IO[bytes]]":
    return hasattr(given, "read") and not isinstance(given, str | os.PathLike)


def name_of(file: IO[bytes]) -> str:
    """What messages call it. Only a file on disk has a name that may be used as a path."""
    name = getattr(file, "name", None) or getattr(file, "path", None)
    if not isinstance(name, str | os.PathLike):
        return _LABEL
    if _is_on_disk(file):
        return os.fsdecode(name)
    return f"{_LABEL}/{os.path.basename(os.fsdecode(name).partition('?')[0])}"


def span_of_open_file(file: IO[bytes]) -> Span:
    _check_readable(file)
    name = name_of(file)
    if _is_on_disk(file):
        file.flush()
        status = os.fstat(file.fileno())
        span = Span(Source(name, status.st_size, identity_of(status), file), file.tell(), status.st_size)
    elif _seeks_cheaply(file):
        source = _CallersFile(name, file)
        span = Span(source, file.tell(), source.size)
    else:
        span = Spool(name).append(iter(lambda: file.read(CHUNK_BYTES), b""))
    if span.start and span.size <= 0:
        raise UsageError("it is open at its end. Call seek(0) on it first")
    return span


def _check_readable(file: IO[bytes]) -> None:
    if getattr(file, "closed", False):
        raise UsageError("it is closed. Make this call inside its `with` block")
    is_readable = not hasattr(file, "readable") or file.readable()
    if isinstance(file, io.TextIOBase) or not is_readable or not isinstance(file.read(0), bytes):
        raise UsageError('it is not open for reading bytes. Open it with "rb"')


def _is_on_disk(file: IO[bytes]) -> bool:
    """Having a descriptor is not enough: that of a gzip file leads to the compressed bytes."""
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file  # type: ignore[attr-defined]
    return type(raw) is io.FileIO and not raw.closed and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def _seeks_cheaply(file: IO[bytes]) -> bool:
    if type(file).__module__.partition(".")[0] in _DECOMPRESSORS:
        return False
    return hasattr(file, "seekable") and file.seekable()


class _CallersFile(FetchedSource):
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._file, self._position = file, file.tell()
        self._turn = threading.Lock()
        file.seek(0, os.SEEK_END)
        super().__init__(name, file.tell())
        file.seek(self._position)

    def fetch(self, start: int, end: int) -> bytes:
        try:
            with self._turn:
                data = self._read(start, end)
            if len(data) == end - start:
                return data
            reason = f"it now ends at byte {start + len(data):,}"
        except MemoryError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {hide_secrets(str(error))}"
        # Raised out here, so that the file's own error, which may quote a signed URL, is not its context.
        raise StorageError(f"{self.path} could not be read ({reason}). Open it again.")

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        parts = []
        while start < end and (part := self._file.read(end - start)):
            parts.append(part)
            start += len(part)
        self._file.seek(self._position)
        return b"".join(parts)
