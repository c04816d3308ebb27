"""The bytes of a zip around its records' data, laid out as torch lays them out.

A record's checksum follows its data, so the zip can be written in one pass. Its length never depends on a checksum, so
every record's place is known before any data is read.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ...base.memory import ALIGNMENT

_FOLDER = "archive/"
# A size or an offset from here on does not fit its field, and goes into a zip64 one.
_LIMIT = 0xFFFFFFFF
_MOST_RECORDS = 0xFFFF
_ZIP64_FIELD = 1
_ZIP64_VERSION = 45
# The checksum and the sizes follow the data, and the name is UTF-8.
_FLAGS = 0x0008 | 0x0800


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


# Data that is read only when its turn comes.
Data = TypeVar("Data", bound=_Sized)


@dataclass(eq=False, slots=True)
class Record(Generic[Data]):
    name: str
    data: bytes | Data
    # These two are set by whoever lays the file out and writes the data.
    offset: int = 0
    crc32: int = 0

    @property
    def nbytes(self) -> int:
        return len(self.data) if isinstance(self.data, bytes) else self.data.nbytes


def torch_records(pickled: bytes, byte_order: str, storages: Iterable[Data]) -> list[Record[Data]]:
    """What torch.load expects. The pickle must name the storages by their positions."""
    return [
        Record("data.pkl", pickled),
        Record("byteorder", byte_order.encode()),
        *(Record(f"data/{key}", data) for key, data in enumerate(storages)),
        Record("version", b"3\n"),
    ]


def zip_parts(records: list[Record[Data]], alignment: int = ALIGNMENT) -> Iterator[bytes | Record[Data]]:
    """The zip from start to end. A record stands for its data, and must have its checksum before the next part."""
    at, directory = 0, []
    for record in records:
        name = (_FOLDER + record.name).encode()
        header = _local_header(name, record.nbytes, at, alignment)
        yield header
        yield record
        sizes = "QQ" if record.nbytes >= _LIMIT else "II"
        descriptor = struct.pack(f"<4sI{sizes}", b"PK\x07\x08", record.crc32, record.nbytes, record.nbytes)
        yield descriptor
        directory.append(_directory_entry(name, record, at))
        at += len(header) + record.nbytes + len(descriptor)
    entries = b"".join(directory)
    yield entries + _end(len(records), at, len(entries))


def _zip64_field(numbers: list[int]) -> bytes:
    if not numbers:
        return b""
    return struct.pack(f"<HH{len(numbers)}Q", _ZIP64_FIELD, 8 * len(numbers), *numbers)


def _local_header(name: bytes, nbytes: int, at: int, alignment: int) -> bytes:
    # The field's presence says that the sizes after the data have eight bytes each.
    extra = _zip64_field([0, 0] if nbytes >= _LIMIT else [])
    padding = -(at + 30 + len(name) + len(extra) + 4) % alignment
    extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    return struct.pack("<4sHH18xHH", b"PK\x03\x04", 0, _FLAGS, len(name), len(extra)) + name + extra


def _directory_entry(name: bytes, record: Record[Any], at: int) -> bytes:
    numbers = [record.nbytes, record.nbytes, at]
    extra = _zip64_field([number for number in numbers if number >= _LIMIT])
    size, _, offset = (min(number, _LIMIT) for number in numbers)
    fields = _FLAGS, record.crc32, size, size, len(name), len(extra), offset
    return struct.pack("<4s4xH6xIIIHH10xI", b"PK\x01\x02", *fields) + name + extra


def _end(count: int, start: int, nbytes: int) -> bytes:
    """What tells a reader where the directory is: the zip64 record, the pointer to that, and the older record."""
    versions = _ZIP64_VERSION, _ZIP64_VERSION
    zip64 = struct.pack("<4sQHH8xQQQQ", b"PK\x06\x06", 44, *versions, count, count, nbytes, start)
    pointer = struct.pack("<4s4xQI", b"PK\x06\x07", start + nbytes, 1)
    count = min(count, _MOST_RECORDS)
    older = struct.pack("<4s4xHHII2x", b"PK\x05\x06", count, count, min(nbytes, _LIMIT), min(start, _LIMIT))
    return zip64 + pointer + older
