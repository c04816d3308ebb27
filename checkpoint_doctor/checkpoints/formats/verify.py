"""Streaming all tensor data, to check it against its checksums and to find NaN and Inf."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...base.errors import DamagedError
from ..index import DenseTensor, Index, Source, Storage, dotted
from ..optimizer_kinds import PARAMETER_SHAPED_KEYS
from ..storage.file_bytes import OpenFile, is_fetched, opened, plan_reads, raw_ranges, storage_chunks
from ..tree import dense_tensors
from .readers.distributed_folder import unpack

_TRAINED_NAMES = ("weight", "bias", "running_mean", "running_var", *PARAMETER_SHAPED_KEYS)
# The tensors of one storage, with their names.
_Views = list[tuple[str, DenseTensor]]


@dataclass
class Verification:
    checked_bytes: int = 0
    bytes_without_checksum: int = 0
    corrupt: list[str] = field(default_factory=list)
    with_nan: list[str] = field(default_factory=list)
    with_inf: list[str] = field(default_factory=list)
    corrupt_storages: set[Storage] = field(default_factory=set)

    @property
    def trained_with_inf(self) -> list[str]:
        """Inf is a fault only in these. A mask, a best score so far and a quantizer's range are infinite on purpose."""
        return [name for name in self.with_inf if name.endswith(_TRAINED_NAMES)]


def verify_data(index: Index, advance: Callable[[int], None] | None = None) -> Verification:
    result = Verification()
    views: dict[Storage, _Views] = {}
    for path, tensor in dense_tensors(index.root):
        if tensor.storage is not None and tensor.storage.offset is not None:
            name = dotted(path)
            if tensor.storage.encoding == "archive":
                # A sharded tensor is named once, whichever of its chunks is at fault.
                name = name.rpartition(".chunks.")[0] or name
            views.setdefault(tensor.storage, []).append((name, tensor))
    unpacked: dict[Storage, _Views] = {}
    for named in views.values():
        try:
            dense = [(name, unpack(tensor)) for name, tensor in named]
        except DamagedError:
            result.corrupt.append(named[0][0])
        else:
            assert dense[0][1].storage is not None
            unpacked[dense[0][1].storage] = dense
    for storages in _read_together(list(unpacked)):
        try:
            with opened(storages[0].source) as file:
                plan_reads(file, raw_ranges(storages))
                for storage in storages:
                    _verify_storage(file, unpacked[storage], result, advance)
        except DamagedError:
            # The file changed, so what was read of it proves nothing.
            result.corrupt += [unpacked[storage][0][0] for storage in storages]
    corrupt = set(result.corrupt)
    result.corrupt_storages = {storage for storage, named in views.items() if named[0][0] in corrupt}
    in_tree_order = [name for named in views.values() for name, _ in named]
    for names in (result.corrupt, result.with_nan, result.with_inf):
        if found := set(names):
            names[:] = dict.fromkeys(name for name in in_tree_order if name in found)
    return result


def _read_together(storages: list[Storage]) -> list[list[Storage]]:
    """Each file's storages. Those of a remote file are in its order, so that neighbours come in one request."""
    by_source: dict[Source, list[Storage]] = {}
    for storage in storages:
        by_source.setdefault(storage.source, []).append(storage)
    for source, found in by_source.items():
        if is_fetched(source):
            found.sort(key=lambda storage: storage.offset or 0)
    return list(by_source.values())


def _verify_storage(file: OpenFile, named: _Views, result: Verification, advance: Callable[[int], None] | None) -> None:
    # Imported here because NumPy alone would double the time that a plain inspect takes.
    from zlib_ng.zlib_ng import crc32

    from .non_finite import scan_chunk

    storage = named[0][1].storage
    assert storage is not None
    checksum = start = 0
    try:
        for chunk in storage_chunks(file, storage):
            checksum = crc32(chunk, checksum)
            for name, has_nan in scan_chunk(chunk, start, named, storage.big_endian):
                (result.with_nan if has_nan else result.with_inf).append(name)
            start += len(chunk)
            if advance:
                advance(len(chunk))
    except DamagedError:
        result.corrupt.append(named[0][0])
        return
    result.checked_bytes += storage.nbytes
    if storage.crc32 is None:
        result.bytes_without_checksum += storage.nbytes
    elif checksum != storage.crc32:
        result.corrupt.append(named[0][0])
