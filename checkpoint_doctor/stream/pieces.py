"""Cutting copies into pieces that each fit one buffer, and putting the pieces' checksums back together."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from zlib_ng.zlib_ng import crc32_combine

from ..core.dtypes import ITEM_BYTES
from ..core.index import DenseTensor, Storage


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
    expected = 1
    for step, size, target_step in sorted(zip(saved.stride, saved.shape, target.stride(), strict=True)):
        if size > 1 and not step == target_step == expected:
            return False
        expected *= size
    return True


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
