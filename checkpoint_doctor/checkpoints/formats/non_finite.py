"""Finding NaN and Inf by their bits, which also serves the float types that NumPy lacks."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...base.dtypes import ITEM_BYTES, word_bytes
from ..index import DenseTensor

_Places = NDArray[np.intp]
_NOWHERE: _Places = np.empty(0, np.intp)
# The bits of infinity. Without its sign, a NaN is any greater number.
_INFINITY = {
    "float64": 0x7FF << 52,
    "complex128": 0x7FF << 52,
    "float32": 0xFF << 23,
    "complex64": 0xFF << 23,
    "bfloat16": 0xFF << 7,
    "float16": 0x1F << 10,
    "complex32": 0x1F << 10,
    "float8_e5m2": 0x1F << 2,
}
# Types that have no infinity, and their NaNs.
_NANS = {
    "float8_e4m3fn": (0x7F, 0xFF),
    "float8_e4m3fnuz": (0x80,),
    "float8_e5m2fnuz": (0x80,),
    "float8_e8m0fnu": (0xFF,),
}


def scan_chunk(
    chunk: bytes | memoryview, start: int, named: list[tuple[str, DenseTensor]], big_endian: bool
) -> Iterator[tuple[str, bool]]:
    """(name, whether it is NaN and not Inf) for each tensor with such a value in this part of its storage."""
    found: dict[str, tuple[_Places, _Places]] = {}
    for name, tensor in named:
        if tensor.dtype not in found:
            found[tensor.dtype] = _positions(chunk, start, tensor.dtype, big_endian)
        for positions, is_nan in zip(found[tensor.dtype], (True, False), strict=True):
            if len(positions) and _views_any(tensor, positions):
                yield name, is_nan


def is_all_finite(chunk: bytes | memoryview, dtype: str, big_endian: bool) -> bool:
    return not any(map(len, _positions(chunk, 0, dtype, big_endian)))


def _positions(chunk: bytes | memoryview, start: int, dtype: str, big_endian: bool) -> tuple[_Places, _Places]:
    """Where in the storage, in elements, the chunk has NaN, and where Inf."""
    if dtype not in _INFINITY and dtype not in _NANS:
        return _NOWHERE, _NOWHERE
    width = word_bytes(dtype)
    words = np.frombuffer(chunk, f"{'>' if big_endian else '<'}u{width}", len(chunk) // width)
    if dtype in _NANS:
        return np.flatnonzero(np.isin(words, _NANS[dtype])) + start, _NOWHERE
    sign = 1 << 8 * width - 1
    # The largest signed word has the largest positive magnitude, and the largest unsigned one the negative. No copy.
    signed = words.view(words.dtype.str.replace("u", "i"))
    if int(signed.max(initial=0)) < _INFINITY[dtype] and int(words.max(initial=0)) < sign + _INFINITY[dtype]:
        return _NOWHERE, _NOWHERE
    magnitudes = words & (sign - 1)
    nan, inf = np.flatnonzero(magnitudes > _INFINITY[dtype]), np.flatnonzero(magnitudes == _INFINITY[dtype])
    return (nan * width + start) // ITEM_BYTES[dtype], (inf * width + start) // ITEM_BYTES[dtype]


def _views_any(tensor: DenseTensor, positions: _Places) -> bool:
    """A view's storage may hold anything in the places that the view leaves out."""
    end = tensor.offset + tensor.span_bytes // ITEM_BYTES[tensor.dtype]
    rest = positions[np.searchsorted(positions, tensor.offset) : np.searchsorted(positions, end)] - tensor.offset
    for step, size in sorted(zip(tensor.stride, tensor.shape, strict=True), reverse=True):
        if step and size > 1:
            rest = rest - np.minimum(rest // step, size - 1) * step
    return bool((rest == 0).any())
