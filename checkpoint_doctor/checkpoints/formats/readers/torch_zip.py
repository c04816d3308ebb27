"""The zip that torch.save and torch.jit.save write."""

import zlib
from collections import Counter
from typing import Any

from ....base.errors import DamagedError, TruncatedError, UnreadableError
from ....base.text import listing
from ...index import Damage, Index, Source, Storage
from ...storage.file_bytes import OpenFile, expect_small_read, is_fetched, read_at, start_small_reads, storage_chunks
from .. import limits
from ..pickles.builder import Builder
from ..pickles.pickle_machine import read_pickle, read_pickle_at
from .zip_directory import IN_ZIP64, LOCAL_MAGIC, Record, data_offset, inferred_offsets, local_record, read_directory

_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_LOCAL_HEADER_BYTES = 30


class OtherZipError(UnreadableError):
    """A whole zip that torch did not write. It may hold files that torch did write."""

    def __init__(self, message: str, records: list[Record] | None = None) -> None:
        super().__init__(message)
        self.records = records or []


def read_torch_zip(file: OpenFile, source: Source, start: int = 0, end: int | None = None) -> Index:
    end = source.size if end is None else end
    try:
        listed = read_directory(file, start, end)
        if listed is not None:
            _check_names(file, listed)
    except DamagedError as error:
        return _recover(file, source, start, end, Damage(error.code, str(error)))
    if listed is None:
        damage = Damage("truncated", f"it ends at byte {end - start:,}, before its zip directory")
        return _recover(file, source, start, end, damage)
    names = [record.name for record in listed]
    prefix = _torchs_prefix(names)
    if prefix is None:
        raise OtherZipError(describe_zip(names), listed)
    records = {record.name[len(prefix) :]: record for record in listed if record.name.startswith(prefix)}
    archive = _Archive(file, source, end, records, _known_offsets(file, source, listed, start))
    index = Index(source.path, "torch-zip", None, [source])
    index.root = archive.tree("data", index)
    if "constants.pkl" in records:
        index.format, index.producer = "torchscript", "torch.jit.save"
        if constants := archive.tree("constants", index):
            index.root = {"module": index.root, "constants": constants}
    return index


def _check_names(file: OpenFile, records: list[Record]) -> None:
    """One changed digit in a name would give a tensor another's data, with a checksum that matches."""
    counts = Counter(record.name for record in records)
    for record in records:
        if (
            counts[record.name] > 1
            and (local := local_record(file, record.header_offset))
            and local.name != record.name
        ):
            raise DamagedError("its zip directory is malformed")


def _known_offsets(file: OpenFile, source: Source, records: list[Record], start: int) -> dict[int, int]:
    """Reading each record's own header would take a remote file one request for each tensor."""
    if not is_fetched(source):
        start_small_reads(file, (record.header_offset for record in records), _LOCAL_HEADER_BYTES)
        return {}
    offsets = inferred_offsets(file, records, start)
    if not offsets:
        for record in records:
            expect_small_read(source, record.header_offset, _LOCAL_HEADER_BYTES)
    return offsets


def _torchs_prefix(names: list[str]) -> str | None:
    """The folder that torch put its records in. None for a zip that someone else wrote."""
    pickles = [name for name in names if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        return None
    prefix = min(pickles, key=len).removesuffix("data.pkl")
    has_version = f"{prefix}version" in names or f"{prefix}.data/version" in names
    # People call their own files data.pkl too.
    if not has_version and any(name.endswith((".pt", ".pth", ".ckpt", ".safetensors")) for name in names):
        return None
    return prefix


class _Archive:
    def __init__(
        self, file: OpenFile, source: Source, end: int, records: dict[str, Record], known_offsets: dict[int, int]
    ) -> None:
        self.file, self.source, self.end, self.records = file, source, end, records
        self.known_offsets = known_offsets
        self.big_endian = "byteorder" in records and self._read("byteorder") == b"big"

    def tree(self, name: str, index: Index) -> Any:
        builder = Builder(self.source)
        pickled = self._read(f"{name}.pkl")
        root, _ = read_pickle(pickled, builder)
        index.parsed_bytes += len(pickled)
        absent = 0
        for key, storage in builder.storages.items():
            record = self.records.get(f"{name}/{key}")
            if record is not None and record.nbytes >= storage.nbytes:
                self._locate(storage, record)
            storage.big_endian = self.big_endian
            absent += storage.offset is None
        if absent:
            index.damage.append(Damage("truncated", f"{absent:,} of its data records are missing or too short"))
        index.globals |= builder.globals
        index.pickle_protocol = builder.protocol
        return root

    def _read(self, name: str) -> bytes:
        record = self.records[name]
        if record.nbytes > limits.INDEX_BYTES:
            raise limits.past_limit("bytes of index", limits.INDEX_BYTES)
        storage = Storage(self.source, name, record.nbytes)
        self._locate(storage, record)
        if storage.offset is None:
            raise DamagedError(f"its record {name} is not where the zip directory says")
        data = b"".join(bytes(chunk) for chunk in storage_chunks(self.file, storage))
        if record.crc32 and zlib.crc32(data) != record.crc32:
            raise DamagedError(f"its record {name} does not match its checksum")
        return data

    def _locate(self, storage: Storage, record: Record) -> None:
        offset = self.known_offsets.get(record.header_offset) or data_offset(self.file, record)
        if offset is None or offset + (record.encoded_bytes if record.deflated else record.nbytes) > self.end:
            return
        storage.offset = offset
        if record.deflated:
            storage.encoding, storage.encoded_bytes = "deflate", record.encoded_bytes
        # Zero is what torch writes with checksums turned off.
        if record.crc32 and record.nbytes == storage.nbytes:
            storage.crc32 = record.crc32


def _recover(file: OpenFile, source: Source, start: int, end: int, damage: Damage) -> Index:
    """Read a zip without its directory: the pickle comes first, and gives the size of each record after it."""
    first = local_record(file, start)
    offset = data_offset(file, first) if first else None
    if first is None or offset is None or offset >= end:
        raise TruncatedError("it ends inside its first record")
    if not first.name.endswith("data.pkl") or first.deflated:
        if damage.code != "truncated":
            raise DamagedError(damage.message)
        raise TruncatedError("it is a zip whose directory is missing")
    root, at, builder = read_pickle_at(file, source, offset, end)
    checksum = _checksum_of(file, first, at - offset, at, end)
    if checksum and checksum != zlib.crc32(read_at(file, offset, at - offset)):
        raise DamagedError("its record data.pkl does not match its checksum")
    if checksum is not None:
        _locate_in_order(file, builder.storages, first.name.removesuffix("data.pkl"), at, end)
    index = Index(source.path, "torch-zip", root, [source], None, builder.globals, builder.protocol, [damage])
    index.parsed_bytes = at - offset
    return index


def _locate_in_order(file: OpenFile, storages: dict[str, Storage], prefix: str, at: int, end: int) -> None:
    """Go from each record to the next, up to the first that is not whole."""
    # Torch writes storages in the pickle's order, or sorted as text. A record out of turn has a damaged name.
    expected = zip(storages, sorted(storages), strict=True)
    big_endian = False
    while (gap := read_at(file, at, 128).find(LOCAL_MAGIC)) >= 0 and (record := local_record(file, at + gap)):
        offset = data_offset(file, record)
        if offset is None or offset > end:
            return
        at = offset
        big_endian |= record.name == f"{prefix}byteorder" and read_at(file, at, 3) == b"big"
        if storage := storages.get(record.name.removeprefix(f"{prefix}data/")):
            at += storage.nbytes
            checksum = _checksum_of(file, record, storage.nbytes, at, end)
            if checksum is None or storage.offset is not None or storage.key not in next(expected, ()):
                return
            storage.offset, storage.crc32, storage.big_endian = offset, checksum or None, big_endian


def _checksum_of(file: OpenFile, record: Record, nbytes: int, data_end: int, end: int) -> int | None:
    """Zero where none was recorded. None where the record was not finished: a crash can leave zeros in its place."""
    if record.deflated or data_end > end:
        return None
    if not record.has_descriptor:
        return record.crc32 if record.nbytes in (nbytes, IN_ZIP64) else None
    descriptor = read_at(file, data_end, min(8, end - data_end))
    if len(descriptor) < 8 or not descriptor.startswith(_DESCRIPTOR_MAGIC):
        return None
    return int.from_bytes(descriptor[4:], "little")


def describe_zip(names: list[str]) -> str:
    """The cause and the next step, for a zip with these files in it."""
    if names and all(name.endswith(".npy") for name in names):
        return "it is a NumPy .npz archive, not a PyTorch checkpoint. Open it with numpy.load"
    if "model.weights.h5" in names:
        return "it is a Keras model, not a PyTorch checkpoint. Open it with Keras"
    if is_exported_program(names):
        return "it is a program from torch.export, not a checkpoint. Open it with torch.export.load"
    return f"it is a zip archive that torch.save did not write (it holds {listing(names, 3)}). Unpack it first"


def is_exported_program(names: list[str]) -> bool:
    """Such a zip holds its example inputs as a torch.save file, which must not be taken for weights."""
    return any(name.rpartition("/")[2] in ("archive_format", "serialized_exported_program.json") for name in names)
