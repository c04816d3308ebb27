"""A zip that holds checkpoints, read as the folder that it would unpack to. A zip inside it is not opened."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

from ....base.errors import DamagedError, UnreadableError
from ...index import HEADER_KEY, Index, Source, Span, Storage
from ...storage.file_bytes import Spool, opened, storage_chunks
from .. import limits
from ..readers.folder_files import add_parts, checked_name, missing_file, natural_order
from ..readers.single_file import SEARCHED_BYTES, looks_like_checkpoint
from ..readers.torch_zip import describe_zip, is_exported_program
from ..readers.zip_directory import Record, data_offset
from .folders import read_known_layout

_MOST_LEVELS = 32


def read_zipped(source: Source, records: list[Record]) -> Index:
    names = [record.name for record in records]
    if is_exported_program(names) or all(name.endswith(".npy") for name in names):
        raise UnreadableError(describe_zip(names))
    if len(records) > limits.ZIPPED_FILES:
        raise limits.past_limit("files in its zip", limits.ZIPPED_FILES)
    if sum(map(_stored_bytes, records)) > source.size:
        raise DamagedError("its zip directory lists more data than the file has")
    files = {record.name.removeprefix("./"): record for record in records if _is_content(record.name)}
    folder = _ZipFolder(_Zip(source), files)
    index = read_known_layout(folder)
    # Zipping a folder puts everything under that folder's path.
    for _ in range(_MOST_LEVELS):
        if index or len(folder.names) != 1 or not (inside := folder.subfolder(folder.names[0])):
            break
        folder, index = inside, read_known_layout(inside)
    index = index or _read_loose_files(folder)
    if index is None:
        raise UnreadableError(describe_zip(names))
    index.sources = [source]
    return index


def _stored_bytes(record: Record) -> int:
    return record.encoded_bytes if record.deflated else record.nbytes


def _is_content(name: str) -> bool:
    """A folder has a record of its own, and macOS adds a twin of each file."""
    return not name.endswith("/") and not name.startswith("__MACOSX/") and name.isprintable()


def _read_loose_files(folder: "_ZipFolder") -> Index | None:
    names = [name for name in sorted(folder.files, key=natural_order) if looks_like_checkpoint(folder.head(name))]
    if not names:
        return None
    index = Index(folder.path, "zip", {}, [])
    add_parts(index, folder, names)
    trees = list(index.root.values())
    if len(trees) == 1:
        index.root = trees[0]
    elif any(isinstance(tree, dict) and HEADER_KEY in tree for tree in trees):
        # Such a file's header says how to read it, and is looked for only at the top of the tree.
        raise UnreadableError("it is a zip of several checkpoints. Unpack it, and give one of them")
    return index


class _Zip:
    """A stored file is read in place. A compressed one is inflated once, into a temporary file."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._spool = Spool(source.path)
        self._spans: dict[int, Span] = {}
        self._inflated_bytes = 0

    def span(self, record: Record) -> Span:
        if record.header_offset not in self._spans:
            self._spans[record.header_offset] = self._inflate(record) if record.deflated else self._in_place(record)
        return self._spans[record.header_offset]

    def head(self, record: Record) -> bytes:
        nbytes, encoded_bytes = min(record.nbytes, SEARCHED_BYTES), min(record.encoded_bytes, 2 * SEARCHED_BYTES)
        start = replace(record, nbytes=nbytes, encoded_bytes=encoded_bytes)
        return b"".join(bytes(chunk) for chunk in self._chunks(start))

    def _in_place(self, record: Record) -> Span:
        stored_bytes = _stored_bytes(record)
        with opened(self.source) as file:
            offset = data_offset(file, record)
        if offset is None or offset + stored_bytes > self.source.size:
            raise DamagedError(f"{record.name} is not where the zip directory says")
        return Span(self.source, offset, offset + stored_bytes)

    def _chunks(self, record: Record) -> Iterator[bytes | memoryview]:
        place = self._in_place(record)
        storage = Storage(self.source, record.name, record.nbytes, offset=place.start, encoded_bytes=place.size)
        storage.encoding = "deflate" if record.deflated else "raw"
        with opened(self.source) as file:
            yield from storage_chunks(file, storage)

    def _inflate(self, record: Record) -> Span:
        self._inflated_bytes += record.nbytes
        if self._inflated_bytes > limits.INFLATED_BYTES:
            too_much = limits.past_limit("bytes to inflate", limits.INFLATED_BYTES)
            raise UnreadableError(f"{too_much}. Unpack the zip first")
        return self._spool.append(self._checked_chunks(record))

    def _checked_chunks(self, record: Record) -> Iterator[bytes | memoryview]:
        checksum = 0
        for chunk in self._chunks(record):
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
        if checksum != record.crc32:
            raise DamagedError("it does not match its checksum in the zip")


class _ZipFolder:
    is_zipped = True

    def __init__(self, archive: _Zip, files: dict[str, Record]) -> None:
        self.path, self.files, self._archive = archive.source.path, files, archive
        self._inside: dict[str, dict[str, Record]] = {}
        for name, record in files.items():
            first, slash, rest = name.partition("/")
            if slash:
                self._inside.setdefault(first, {})[rest] = record
        self.names = sorted({name.partition("/")[0] for name in files}, key=natural_order)

    def subfolder(self, name: str) -> "_ZipFolder | None":
        return _ZipFolder(self._archive, self._inside[name]) if name in self._inside else None

    def span(self, name: str) -> Span:
        if checked_name(name) not in self.files:
            raise missing_file(name)
        return self._archive.span(self.files[name])

    def head(self, name: str) -> bytes:
        return self._archive.head(self.files[name]) if name in self.files else b""
