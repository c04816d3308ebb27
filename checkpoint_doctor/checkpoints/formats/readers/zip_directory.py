"""Where a zip's records lie.

`zipfile` does not give data offsets, reads a directory of any size, and cannot open one of several zips in a file.
"""

import itertools
import struct
from dataclasses import dataclass

from ....base.errors import DamagedError, UnreadableError
from ....base.memory import ALIGNMENT
from ...storage.file_bytes import OpenFile, read_at
from .. import limits

LOCAL_MAGIC = b"PK\x03\x04"
_END_MAGIC, _END64_MAGIC, _ENTRY_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x01\x02"
_END, _END64 = struct.Struct("<10xHIIH"), struct.Struct("<32xQQQ")
_ENTRY, _LOCAL = struct.Struct("<4s4xHH4xIIIHHH8xI"), struct.Struct("<4s2xHH4xIIIHH")
_LOCATOR_BYTES, _MAX_COMMENT, IN_ZIP64, _DEFLATE = 20, 65535, 0xFFFFFFFF, 8
# The end of a zip with no long comment. For a zip of one tensor, its directory is in there too.
TAIL_BYTES = 2048
_HAS_DESCRIPTOR, _DESCRIPTOR_SIZES = 8, (16, 24)


@dataclass(slots=True)
class Record:
    name: str
    header_offset: int
    nbytes: int
    encoded_bytes: int
    crc32: int
    deflated: bool
    # Whether its checksum and sizes follow its data.
    has_descriptor: bool = False


def read_directory(file: OpenFile, start: int, end: int) -> list[Record] | None:
    """The records of the zip in `start:end`, or None where its directory is gone."""
    for tail_bytes in (TAIL_BYTES, _END.size + _MAX_COMMENT):
        tail_start = max(start, end - tail_bytes)
        tail = read_at(file, tail_start, end - tail_start)
        at = tail.rfind(_END_MAGIC)
        if at >= _LOCATOR_BYTES + _END64.size:
            break
    if at < 0 or at + _END.size > len(tail):
        return None
    count, nbytes, offset, _ = _END.unpack_from(tail, at)
    at64 = at - _LOCATOR_BYTES - _END64.size
    if at64 >= 0 and tail.startswith(_END64_MAGIC, at64):
        count, nbytes, offset = _END64.unpack_from(tail, at64)
    # The magic number can also be tensor data, in a file that was cut.
    if start + offset + nbytes > end or read_at(file, start + offset, 4) != _ENTRY_MAGIC:
        return None
    if count > 2 * limits.TENSORS:
        raise limits.past_limit("zip records", 2 * limits.TENSORS)
    if nbytes > limits.INDEX_BYTES:
        raise limits.past_limit("bytes of zip directory", limits.INDEX_BYTES)
    try:
        return _records(read_at(file, start + offset, nbytes), count, start, end)
    except (struct.error, IndexError):
        raise DamagedError("its zip directory is malformed") from None


def _records(directory: bytes, count: int, start: int, end: int) -> list[Record]:
    records, at = [], 0
    for _ in range(count):
        magic, flags, method, crc32, encoded, nbytes, name_bytes, extra_bytes, comment_bytes, offset = (
            _ENTRY.unpack_from(directory, at)
        )
        if magic != _ENTRY_MAGIC:
            raise DamagedError("its zip directory is malformed")
        if flags & 1 or method not in (0, _DEFLATE):
            raise UnreadableError("it is a zip that is encrypted or not compressed by deflate. Unpack it first")
        at += _ENTRY.size + name_bytes
        name = directory[at - name_bytes : at].decode("utf-8", "replace")
        if IN_ZIP64 in (nbytes, encoded, offset):
            wide = _zip64_values(directory[at : at + extra_bytes])
            nbytes, encoded, offset = (
                wide.pop(0) if value == IN_ZIP64 else value for value in (nbytes, encoded, offset)
            )
        deflated, has_descriptor = method == _DEFLATE, bool(flags & _HAS_DESCRIPTOR)
        records.append(Record(name, min(start + offset, end), nbytes, encoded, crc32, deflated, has_descriptor))
        at += extra_bytes + comment_bytes
    return records


def _zip64_values(extra: bytes) -> list[int]:
    while True:
        kind, nbytes = struct.unpack_from("<HH", extra)
        if kind == 1:
            return list(struct.unpack_from(f"<{nbytes // 8}Q", extra, 4))
        extra = extra[4 + nbytes :]


def data_offset(file: OpenFile, record: Record) -> int | None:
    """Torch aligns data with padding that only the local header mentions."""
    header = read_at(file, record.header_offset, _LOCAL.size)
    if len(header) < _LOCAL.size or not header.startswith(LOCAL_MAGIC):
        return None
    name_bytes, extra_bytes = _LOCAL.unpack(header)[-2:]
    return int(record.header_offset + _LOCAL.size + name_bytes + extra_bytes)


def inferred_offsets(file: OpenFile, records: list[Record], start: int) -> dict[int, int]:
    """Data offsets by header offset, worked out with two reads where `data_offset` takes one for each record.

    Torch leaves no gaps, so a record's data ends where the next header begins, but for a descriptor. It also aligns
    all data. Empty unless that holds for every record, and the headers of the first and the last confirm it.
    """
    in_order = sorted(records, key=lambda record: record.header_offset)
    offsets, inferred = {}, []
    for record, following in itertools.pairwise(in_order):
        if record.deflated:
            return {}
        latest = following.header_offset - record.nbytes
        candidates = [latest - size for size in (_DESCRIPTOR_SIZES if record.has_descriptor else (0,))]
        aligned = [offset for offset in candidates if (offset - start) % ALIGNMENT == 0]
        if not aligned:
            return {}
        extra_bytes = aligned[0] - record.header_offset - _LOCAL.size - len(record.name.encode())
        if not 0 <= extra_bytes < 2 * ALIGNMENT:
            return {}
        offsets[record.header_offset] = aligned[0]
        inferred.append(record)
    if any(data_offset(file, record) != offsets[record.header_offset] for record in inferred[:1] + inferred[-1:]):
        return {}
    return offsets


def local_record(file: OpenFile, offset: int) -> Record | None:
    """The record whose local header is at `offset`. Torch leaves its sizes and checksum zero there."""
    header = read_at(file, offset, _LOCAL.size)
    if len(header) < _LOCAL.size or not header.startswith(LOCAL_MAGIC):
        return None
    _, flags, method, crc32, encoded, nbytes, name_bytes, _ = _LOCAL.unpack(header)
    name = read_at(file, offset + _LOCAL.size, name_bytes).decode("utf-8", "replace")
    return Record(name, offset, nbytes, encoded, crc32, method == _DEFLATE, bool(flags & _HAS_DESCRIPTOR))
