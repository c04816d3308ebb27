"""What torch.save wrote before 1.6: five pickles, then each storage as an element count and its bytes."""

import itertools

from ....base.errors import DamagedError, TruncatedError
from ...index import Damage, Index, Span
from ...storage.file_bytes import OpenFile, expect_small_read, read_at
from ..pickles.pickle_file import read_pickle_at

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def looks_like_torch_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:32]


def read_torch_legacy(file: OpenFile, span: Span) -> Index:
    source, at = span.source, span.start
    for _ in ("magic number", "version", "system"):
        _, at, _ = read_pickle_at(file, source, at, span.end)
    root, at, builder = read_pickle_at(file, source, at, span.end)
    index = Index(source.path, "torch-legacy", root, [source], None, builder.globals, builder.protocol)
    try:
        keys, at, _ = read_pickle_at(file, source, at, span.end)
    except TruncatedError:
        keys = []
    index.parsed_bytes = at - span.start
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in builder.storages for key in keys):
        raise DamagedError("its list of storages does not match its index")
    for size_at in itertools.accumulate((8 + builder.storages[key].nbytes for key in keys[:-1]), initial=at):
        expect_small_read(source, size_at, 8)
    for key in keys:
        storage = builder.storages[key]
        if at + 8 + storage.nbytes > span.end:
            break
        if int.from_bytes(read_at(file, at, 8), "little") * builder.element_bytes[key] != storage.nbytes:
            raise DamagedError(f"the storage at byte {at:,} does not have the size that its index gives")
        storage.offset = at + 8
        at += 8 + storage.nbytes
    if any(storage.offset is None for storage in builder.storages.values()):
        index.damage.append(Damage("truncated", f"it ends at byte {span.size:,}, inside its tensor data"))
    return index
