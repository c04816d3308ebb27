"""The metadata of a torch.distributed.checkpoint folder: which entries there are, and where their bytes lie."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

from ....base.errors import DamagedError, TruncatedError, UnreadableError
from ...index import (
    CompoundTensor,
    Damage,
    DenseTensor,
    Index,
    KeyPath,
    Placeholder,
    Source,
    Storage,
    contiguous_stride,
)
from ...storage.file_bytes import expect_small_read, opened, read_at, source_of, storage_chunks
from ...tree import attributes
from .. import limits
from ..pickles.pickle_machine import read_pickle_at
from ..pickles.tensor_calls import dtype_name, integer, sizes
from .folder_files import absorb, member_path
from .json_file import parse_json
from .torch_zip import read_torch_zip
from .zip_directory import TAIL_BYTES, read_directory

_FILE_NAME = re.compile(r"__(\d{1,9})(\.metadata|_\d+\.distcp)")


@dataclass(frozen=True)
class Place:
    source: Source
    # None where the file ends before the item does.
    offset: int | None
    nbytes: int


@dataclass
class Entry:
    path: KeyPath
    # A tensor, or the place of a pickled object, which is read only if it is wanted.
    value: CompoundTensor | Place


class DataFiles:
    """The folder's data files, which all its metadata files share."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.sources: dict[str, Source] = {}
        self.cut: set[str] = set()
        self.safetensors_headers: dict[tuple[Source, int], tuple[int, dict[str, Any]]] = {}
        self.objects = 0

    def count(self, objects: int) -> None:
        self.objects += objects
        if self.objects > limits.CONTAINERS:
            raise limits.past_limit("objects", limits.CONTAINERS)

    def place(self, file_name: str, offset: int, nbytes: int) -> Place:
        if file_name not in self.sources:
            self.sources[file_name] = source_of(member_path(self.index.path, file_name))
            self.index.sources.append(self.sources[file_name])
        source = self.sources[file_name]
        if offset + nbytes <= source.size:
            # Each item is a zip, whose two ends are read before its data.
            expect_small_read(source, offset, min(nbytes, TAIL_BYTES))
            expect_small_read(source, max(offset, offset + nbytes - TAIL_BYTES), min(nbytes, TAIL_BYTES))
            return Place(source, offset, nbytes)
        if file_name not in self.cut:
            self.cut.add(file_name)
            self.index.damage.append(Damage("truncated", f"{file_name} ends inside its data"))
        return Place(source, None, nbytes)

    def place_in_safetensors(self, file_name: str, start: int, name: str, nbytes: int) -> Place:
        """With this format the metadata gives every tensor the same offset: where the safetensors part starts."""
        length = self.place(file_name, start, 8)
        source = length.source
        if length.offset is None:
            return length
        if (source, start) not in self.safetensors_headers:
            with opened(source) as file:
                header_bytes = int.from_bytes(read_at(file, start, 8), "little")
                if header_bytes > limits.INDEX_BYTES:
                    raise DamagedError(f"{file_name} does not hold what the metadata describes")
                if self.place(file_name, start + 8, header_bytes).offset is None:
                    return Place(source, None, nbytes)
                header = parse_json(read_at(file, start + 8, header_bytes), f"the header in {file_name}")
            self.safetensors_headers[source, start] = start + 8 + header_bytes, header
        data_start, header = self.safetensors_headers[source, start]
        begin, end = map(integer, header[name]["data_offsets"])
        if end - begin != nbytes:
            raise ValueError("the two sizes disagree")
        return self.place(file_name, data_start + begin, nbytes)

    def read_object(self, name: str, place: Place) -> object:
        if place.offset is None:
            self.index.incomplete.append(Placeholder("<lost>"))
            return self.index.incomplete[-1]
        with opened(place.source) as file:
            inner = read_torch_zip(file, place.source, place.offset, place.offset + place.nbytes)
        return absorb(self.index, inner, name)


def read_entries(files: DataFiles, file_name: str) -> dict[str, Entry]:
    """A metadata file's entries, by their flattened names."""
    source = source_of(member_path(files.index.path, file_name))
    files.index.sources.append(source)
    with opened(source) as file:
        pickled, _, _ = read_pickle_at(file, source, 0)
    metadata = attributes(pickled)
    stored = _stored_items(metadata)
    paths = metadata.get("planner_data") or {}
    entries = {}
    for key, described in metadata["state_dict_metadata"].items():
        name, fields = text(key), attributes(described)
        path = paths.get(name) or (name,)
        files.count(len(path))
        if "chunks" in fields:
            entries[name] = Entry(tuple(path), _tensor(files, name, fields, stored))
        else:
            entries[name] = Entry(tuple(path), files.place(*stored[name, None]))
    return entries


# An item's name and its offsets in its tensor, to its file's name, its offset there and its length.
_StoredItems = dict[tuple[str, tuple[int, ...] | None], tuple[str, int, int]]


def _stored_items(metadata: dict[str, Any]) -> _StoredItems:
    items: _StoredItems = {}
    for key, value in metadata["storage_data"].items():
        item, place = attributes(key), attributes(value)
        if place.get("transform_descriptors"):
            raise UnreadableError(
                "its data is compressed or encrypted by a torch.distributed.checkpoint extension. Load it with "
                "torch.distributed.checkpoint.load"
            )
        offsets = None if item.get("offset") is None else sizes(item["offset"])
        where = text(place["relative_path"]), integer(place["offset"]), integer(place["length"])
        items[text(item["fqn"]), offsets] = where
    return items


def _tensor(files: DataFiles, name: str, fields: dict[str, Any], stored: _StoredItems) -> CompoundTensor:
    properties = fields["properties"].state
    dtype = dtype_name(properties["dtype"] if isinstance(properties, dict) else properties[0])
    whole, chunks = sizes(fields["size"]), []
    files.count(len(fields["chunks"]))
    for chunk in map(attributes, fields["chunks"]):
        offsets, shape = sizes(chunk["offsets"]), sizes(chunk["sizes"])
        if any(at + size > end for at, size, end in zip(offsets, shape, whole, strict=True)):
            raise ValueError("a chunk lies outside its tensor")
        if 0 in shape:
            continue
        part = DenseTensor(dtype, shape, None, contiguous_stride(shape))
        file_name, start, length = stored[name, offsets]
        # A zip is longer than its data, so an item of just that length is in the safetensors format.
        if length == part.nbytes:
            place = files.place_in_safetensors(file_name, start, name, length)
            part.storage = Storage(place.source, name, part.nbytes, offset=place.offset)
        else:
            place = files.place(file_name, start, length)
            part.storage = Storage(
                place.source, name, part.nbytes, offset=place.offset, encoding="archive", encoded_bytes=length
            )
        chunks.append((offsets, part))
    return CompoundTensor(dtype, whole, "chunked", {"chunks": chunks})


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return value


def rank_metadata_names(names: list[str]) -> list[str]:
    """In rank order. Empty for a folder that has none."""
    matches = [match for name in names if (match := _FILE_NAME.fullmatch(name))]
    ranks = {int(match[1]) for match in matches if match[2] == ".metadata"}
    if not ranks:
        return []
    if max(int(match[1]) for match in matches) >= len(ranks):
        absent = min(set(range(len(ranks) + 1)) - ranks)
        raise TruncatedError(f"it has no __{absent}.metadata, which rank {absent} writes last")
    return [f"__{rank}.metadata" for rank in range(len(ranks))]


def merged(by_rank: list[dict[str, Entry]], rank: int | None) -> dict[str, Entry]:
    """One rank's entries, with the other ranks' chunks where it has none. With no rank, all entries, rank 0's first."""
    entries = dict(by_rank[rank or 0])
    for theirs in by_rank:
        for name, entry in theirs.items():
            if name in entries:
                entries[name] = _with_chunks_of(entries[name], entry)
            elif rank is None:
                entries[name] = entry
    return entries


def _with_chunks_of(entry: Entry, other: Entry) -> Entry:
    ours, theirs = entry.value, other.value
    if isinstance(ours, Place) or isinstance(theirs, Place) or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return entry
    chunks = dict(theirs.parts["chunks"]) | dict(ours.parts["chunks"])
    return Entry(entry.path, CompoundTensor(ours.dtype, ours.shape, "chunked", {"chunks": list(chunks.items())}))


def has_gaps(entry: Entry) -> bool:
    tensor = entry.value
    return not isinstance(tensor, Place) and sum(chunk.numel for _, chunk in tensor.parts["chunks"]) < tensor.numel


def differing(by_rank: list[dict[str, Entry]]) -> list[Entry]:
    """The entries of which two ranks saved different copies."""
    copies: dict[tuple[str, tuple[int, ...] | None], list[Storage]] = {}
    for entries in by_rank:
        for name, entry in entries.items():
            for offsets, storage in _items(name, entry):
                copies.setdefault((name, offsets), []).append(storage)
    names = {name for (name, _), found in copies.items() if len(found) > 1 and len(set(map(_checksums, found))) > 1}
    return [entry for name, entry in merged(by_rank, None).items() if name in names]


def _items(name: str, entry: Entry) -> list[tuple[tuple[int, ...] | None, Storage]]:
    value = entry.value
    if isinstance(value, Place):
        return [
            (None, Storage(value.source, name, 0, offset=value.offset, encoding="archive", encoded_bytes=value.nbytes))
        ]
    return [(offsets, chunk.storage) for offsets, chunk in value.parts["chunks"]]


def _checksums(item: Storage) -> tuple[int, ...]:
    """A zip's directory has them ready, so its data need not be read."""
    assert item.offset is not None
    with opened(item.source) as file:
        if item.encoding == "archive":
            records = read_directory(file, item.offset, item.offset + item.encoded_bytes) or []
            listed = tuple(record.crc32 for record in records if not record.name.endswith("serialization_id"))
            if any(listed):
                return listed
            item = Storage(item.source, item.key, item.encoded_bytes, offset=item.offset)
        checksum = 0
        for chunk in storage_chunks(file, item):
            checksum = zlib.crc32(chunk, checksum)
        return (checksum,)
