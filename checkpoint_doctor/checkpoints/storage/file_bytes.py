"""Reading bytes from a checkpoint's files, local or remote, and noticing when one changes underneath."""

import os
import stat
import struct
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from ...base.dtypes import ITEM_BYTES
from ...base.errors import DamagedError, TruncatedError, UnreadableError, changed_while_read
from ...base.memory import CHUNK_BYTES
from ...base.mounts import mount_of
from ..index import DenseTensor, Source, Span, Storage
from .fetched import FetchedFile, FetchedSource, Range
from .lease import LeasedFile
from .paths import as_url

# What `opened` gives. Read it only with this module's functions, since a remote one has no descriptor or position.
OpenFile = IO[bytes] | FetchedFile

_SEEK_LOCK = threading.Lock()
_SCALAR_CODES = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i", "int16": "h", "uint8": "B"}


def identity_of(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_ino, status.st_size, status.st_mtime_ns)


def has_changed(descriptor: int, identity: tuple[int, ...]) -> bool:
    """A FUSE mount makes its inode numbers up. After a rename, rclone gives one file two of them by turns."""
    now = identity_of(os.fstat(descriptor))
    return now != identity and not (now[1:] == identity[1:] and mount_of(descriptor).kind.split(".")[0] == "fuse")


def source_of(path: str) -> Source:
    if url := as_url(path):
        from .remote.source import RemoteSource

        return RemoteSource(url)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableError("it is not a regular file. Save it to disk first")
    return Source(path, status.st_size, identity_of(status))


def span_of(path: str) -> Span:
    source = source_of(path)
    return Span(source, 0, source.size)


class Spool:
    """An unlinked temporary file, for data that a checkpoint holds only in an encoded form."""

    def __init__(self, path: str) -> None:
        self._source = Source(path, 0)

    def append(self, chunks: Iterable[bytes | memoryview]) -> Span:
        source = self._source
        if source.handle is None:
            # Few files need this, and importing tempfile would slow the start of every inspect.
            import tempfile

            from .paths import scratch_folder

            source.handle = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
            weakref.finalize(source, source.handle.close)
        start = source.handle.seek(0, os.SEEK_END)
        source.handle.writelines(chunks)
        source.handle.flush()
        source.size = source.handle.tell()
        return Span(source, start, source.size)


@contextmanager
def opened(source: Source) -> Iterator[OpenFile]:
    """The file, provided that it is still the one indexed when the reading ends."""
    if isinstance(source, FetchedSource):
        fetched = FetchedFile(source)
        try:
            yield fetched
        except DamagedError:
            # What looks like damage may be bytes of two versions.
            source.check_unchanged(fetched.fetched_bytes)
            raise
        source.check_unchanged(fetched.fetched_bytes)
        return
    file = open(source.path, "rb", buffering=0) if source.handle is None else source.handle  # noqa: SIM115
    try:
        yield file
    finally:
        # A private copy has no identity, as nothing else can reach it.
        is_another = source.identity and has_changed(file.fileno(), source.identity)
        if source.handle is None:
            file.close()
        if is_another:
            raise changed_while_read(source.path)


def is_fetched(source: Source) -> bool:
    """Whether each read is a request, so that it pays to make few."""
    return isinstance(source, FetchedSource)


def reading_threads(sources: Iterable[Source]) -> int | None:
    """How many threads should fetch from these, whatever the number of cores. None where all are local."""
    return max((source.threads for source in sources if isinstance(source, FetchedSource)), default=None)


def expect_small_read(source: Source, start: int, nbytes: int) -> None:
    """Note one of many scattered reads that may come, so that a remote file can fetch them in parallel."""
    if isinstance(source, FetchedSource):
        source.expect(start, start + nbytes)


def start_small_reads(file: OpenFile, starts: Iterable[int], nbytes: int) -> None:
    """Has the kernel fetch scattered bytes of a local file all at once. One by one, each would wait for the disk."""
    if not isinstance(file, FetchedFile) and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            for start in starts:
                os.posix_fadvise(file.fileno(), start, nbytes, os.POSIX_FADV_WILLNEED)


def plan_reads(file: OpenFile, ranges: Iterable[Range]) -> None:
    """Say what is about to be read, in the order of the file, so that a remote file can fetch neighbours together."""
    if isinstance(file, FetchedFile):
        file.plan(ranges)


def raw_ranges(storages: Iterable[Storage]) -> Iterator[Range]:
    for storage in storages:
        if storage.encoding == "raw" and storage.offset is not None:
            yield storage.offset, storage.offset + storage.nbytes


def read_into(file: OpenFile, buffer: memoryview, offset: int) -> None:
    """Fill the buffer. Several threads may do so from one file."""
    if isinstance(file, LeasedFile) and not file.is_copy:
        with suppress(TruncatedError):
            _fill(file, buffer, offset)
            if file.is_intact():
                return
        file.use_copy()
    _fill(file, buffer, offset)


def _fill(file: OpenFile, buffer: memoryview, offset: int) -> None:
    while buffer.nbytes:
        if isinstance(file, FetchedFile):
            count = _fetch_into(file, buffer, offset)
        elif hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [buffer], offset)
        else:
            count = len(data := read_descriptor(file.fileno(), offset, min(buffer.nbytes, CHUNK_BYTES)))
            buffer[:count] = data
        if not count:
            raise TruncatedError(f"it ends at byte {offset:,}, inside its data")
        buffer, offset = buffer[count:], offset + count


def _fetch_into(file: FetchedFile, buffer: memoryview, offset: int) -> int:
    data = file.read(offset, min(buffer.nbytes, CHUNK_BYTES))
    buffer[: len(data)] = data
    return len(data)


def read_at(file: OpenFile, offset: int, nbytes: int) -> bytes:
    """Up to `nbytes`: fewer where the file ends."""
    if isinstance(file, FetchedFile):
        return bytes(file.read(offset, nbytes))
    return read_descriptor(file.fileno(), offset, nbytes)


def read_descriptor(descriptor: int, offset: int, nbytes: int) -> bytes:
    """It leaves the position where it was, since the file may be the caller's."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, nbytes, offset)
    with _SEEK_LOCK:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, nbytes)
        finally:
            os.lseek(descriptor, position, os.SEEK_SET)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def read_span(span: Span, most_bytes: int) -> bytes:
    with opened(span.source) as file:
        return read_at(file, span.start, min(span.size, most_bytes))


def storage_chunks(file: OpenFile, storage: Storage, buffer: memoryview | None = None) -> Iterator[bytes | memoryview]:
    """A raw or deflated storage's bytes in order, every chunk but the last of one size, each valid until the next."""
    if storage.offset is None:
        raise TruncatedError("the file does not hold this tensor's data")
    if storage.encoding == "deflate":
        yield from _inflated(file, storage.offset, storage.encoded_bytes, storage.nbytes)
        return
    buffer = buffer or memoryview(bytearray(min(CHUNK_BYTES, storage.nbytes + 1)))
    for start in range(0, storage.nbytes, len(buffer)):
        chunk = buffer[: storage.nbytes - start]
        read_into(file, chunk, storage.offset + start)
        yield chunk


def _inflated(file: OpenFile, offset: int, encoded_bytes: int, nbytes: int) -> Iterator[bytes]:
    inflater, end, chunk = zlib.decompressobj(-zlib.MAX_WBITS), offset + encoded_bytes, b""
    while nbytes:
        encoded = inflater.unconsumed_tail
        if not encoded:
            encoded = read_at(file, offset, min(CHUNK_BYTES, end - offset))
            offset += len(encoded)
        wanted = min(CHUNK_BYTES, nbytes)
        try:
            more = inflater.decompress(encoded, wanted - len(chunk))
        except zlib.error as error:
            raise DamagedError(f"a compressed record does not inflate ({error})") from None
        if not more and (not encoded or inflater.eof):
            raise DamagedError("a compressed record is shorter than its stated size")
        chunk += more
        if len(chunk) == wanted:
            yield chunk
            nbytes, chunk = nbytes - wanted, b""


def read_scalar(tensor: DenseTensor) -> int | float | None:
    """The value of a one-element tensor, or None where that takes more than one small read."""
    storage = tensor.storage
    if storage is None or storage.offset is None or tensor.numel != 1 or tensor.dtype not in _SCALAR_CODES:
        return None
    if storage.encoding == "archive" or storage.nbytes > 4096:
        return None
    with opened(storage.source) as file:
        raw = b"".join(storage_chunks(file, storage))
    code = (">" if storage.big_endian else "<") + _SCALAR_CODES[tensor.dtype]
    value: int | float = struct.unpack_from(code, raw, tensor.offset * ITEM_BYTES[tensor.dtype])[0]
    return value
