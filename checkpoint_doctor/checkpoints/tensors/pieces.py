"""Cutting a copy into pieces: by the shards of its file and its target, and to fit one buffer each."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from zlib_ng.zlib_ng import crc32_combine

from ...base.dtypes import ITEM_BYTES
from ...base.errors import DamagedError, MismatchError
from ..formats.readers.distributed_folder import unpack
from ..index import CompoundTensor, DenseTensor, SavedTensor, Storage, is_dense, overlap
from ..live.torch_internals import is_dtensor, local_shard

Chunks = list[tuple[tuple[int, ...], DenseTensor]]


@dataclass(slots=True)
class Copy:
    name: str
    saved: DenseTensor
    target: torch.Tensor
    # Whether to look for NaN and Inf in it as it passes.
    is_scanned: bool = False


@dataclass(slots=True)
class Piece:
    """A run of a storage's bytes. Without a target it is read only for the checksum."""

    storage: Storage
    start: int
    nbytes: int
    target: torch.Tensor | None = None
    # How to read the bytes, where they need converting. Otherwise they are exactly the flat target's.
    layout: DenseTensor | None = None
    checked: bool = False
    crc32: int = 0
    # The copy that it is part of, where that is scanned, and what was found.
    scanned_for: Copy | None = None
    has_nan: bool = False
    has_inf: bool = False


def narrow(saved: DenseTensor, dim: int, start: int, length: int) -> DenseTensor:
    shape = (*saved.shape[:dim], length, *saved.shape[dim + 1 :])
    offset = saved.offset + start * saved.stride[dim]
    return DenseTensor(saved.dtype, shape, saved.storage, saved.stride, offset, saved.conj, saved.neg)


def split(saved: DenseTensor, target: torch.Tensor, limit: int) -> Iterator[Piece]:
    """Slices along the dimension that is outermost in the file, so that each piece is one short read."""
    assert saved.storage is not None
    span, item = saved.span_bytes, ITEM_BYTES[saved.dtype]
    if not span:
        return
    if is_verbatim(saved, target):
        flat, length = target.as_strided((span // item,), (1,)), max(1, limit // item)
        for number, part in enumerate(flat.split(length) if span > limit else [flat]):
            yield Piece(saved.storage, (saved.offset + number * length) * item, part.nbytes, part)
    elif span > max(limit, item):
        step, dim = max((step, dim) for dim, step in enumerate(saved.stride) if saved.shape[dim] > 1)
        size = saved.shape[dim]
        row_span = span - (size - 1) * step * item
        rows = max(1, (limit - row_span) // (step * item) + 1)
        for start in range(0, size, rows):
            length = min(rows, size - start)
            yield from split(narrow(saved, dim, start, length), target.narrow(dim, start, length), limit)
    else:
        yield Piece(saved.storage, saved.offset * item, span, target, saved)


def is_verbatim(saved: DenseTensor, target: torch.Tensor) -> bool:
    """Whether the saved bytes, as they lie in the file, are exactly the target's."""
    assert saved.storage is not None
    if saved.conj or saved.neg or saved.storage.big_endian or target.is_conj() or target.is_neg():
        return False
    if target.dtype is not getattr(torch, saved.dtype, None):
        return False
    steps = zip(saved.shape, saved.stride, target.stride(), strict=True)
    return is_dense(saved.shape, saved.stride) and all(size < 2 or step == own for size, step, own in steps)


def cover(storage: Storage, pieces: list[Piece], limit: int) -> list[Piece]:
    """The pieces in file order, with more added so that the checked ones cover the storage exactly once."""
    covering, at = [], 0
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if piece.start >= at:
            covering += _gap(storage, at, piece.start, limit)
            piece.checked, at = True, piece.start + piece.nbytes
        covering.append(piece)
    return covering + _gap(storage, at, storage.nbytes, limit)


def _gap(storage: Storage, start: int, end: int, limit: int) -> list[Piece]:
    return [Piece(storage, at, min(limit, end - at), checked=True) for at in range(start, end, limit)]


def checksum_matches(storage: Storage, pieces: list[Piece]) -> bool:
    total = 0
    for piece in pieces:
        if piece.checked:
            total = crc32_combine(total, piece.crc32, piece.nbytes)
    return total == storage.crc32


def is_streamable(saved: object) -> bool:
    if isinstance(saved, DenseTensor):
        return saved.storage is not None
    return isinstance(saved, CompoundTensor) and saved.kind in ("chunked", "dtensor")


def _local(target: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    return local_shard(target) if is_dtensor(target) else (target.detach(), (0,) * target.dim())


def _chunks(name: str, saved: SavedTensor, local: torch.Tensor, origin: tuple[int, ...]) -> Chunks:
    if isinstance(saved, DenseTensor):
        return [((0,) * len(saved.shape), saved)]
    assert isinstance(saved, CompoundTensor)
    if saved.kind == "chunked":
        chunks: Chunks = saved.parts["chunks"]
        return chunks
    shard = saved.parts["local"]
    if shard.shape != tuple(local.shape) or not isinstance(shard, DenseTensor):
        raise MismatchError(
            f"{name} is one rank's shard, {list(shard.shape)} of {list(saved.shape)}, and here {list(local.shape)} is "
            "needed. Resume at the world size that saved it, with each rank reading its own file."
        )
    return [(origin, shard)]


def copies_into(name: str, saved: SavedTensor, target: torch.Tensor) -> list[Copy]:
    """The copies that fill this rank's part of a target whose whole shape is the saved one's."""
    if isinstance(saved, DenseTensor) and not is_dtensor(target):
        return [Copy(name, saved, target.detach())]
    local, origin = _local(target)
    copies = []
    for offsets, chunk in _chunks(name, saved, local, origin):
        if (bounds := overlap(offsets, chunk, origin, local.shape)) is None:
            continue
        part, place = unpack(chunk), local
        for dim, (start, end) in enumerate(bounds):
            part = narrow(part, dim, start - offsets[dim], end - start)
            place = place.narrow(dim, start - origin[dim], end - start)
        copies.append(Copy(name, part, place))
    if sum(copy.saved.numel for copy in copies) != local.numel():
        if isinstance(saved, CompoundTensor) and saved.parts.get("one_ranks_part"):
            raise MismatchError(
                f"{name} was saved by each rank for itself, and this rank now needs another part of it. Shard the "
                "model as it was when saved."
            )
        raise DamagedError(f"the saved chunks of {name} do not cover it exactly")
    return copies


def keep_only_needed(saved: SavedTensor, like: torch.Tensor) -> SavedTensor:
    """The saved tensor without the chunks that a target laid out as `like` would not read."""
    if not isinstance(saved, CompoundTensor) or saved.kind != "chunked":
        return saved
    chunks = saved.parts["chunks"]
    if saved.shape == tuple(like.shape):
        local, origin = _local(like)
        chunks = [
            (offsets, chunk) for offsets, chunk in chunks if overlap(offsets, chunk, origin, local.shape) is not None
        ]
    unpacked = [(offsets, unpack(chunk)) for offsets, chunk in chunks]
    return CompoundTensor(saved.dtype, saved.shape, "chunked", {**saved.parts, "chunks": unpacked})
