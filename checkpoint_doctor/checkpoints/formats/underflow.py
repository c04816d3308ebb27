"""Finding an optimizer's second moments that float16 rounded to zero.

A zero alone proves nothing, since an embedding's unused rows have them too. Only float16 is searched: bfloat16 and
float32 reach far below the `eps` that an optimizer adds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...base.dtypes import ITEM_BYTES
from ...base.errors import DamagedError
from ..index import CompoundTensor, DenseTensor, Index, SavedTensor, dotted
from ..storage.file_bytes import byte_blocks
from ..tree import as_mapping
from .readers.distributed_folder import unpack
from .scalars import Scalars

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SECOND_MOMENT_KEYS = ("exp_avg_sq", "square_avg", "sum")
_BLOCK_VALUES = 2**20
_NUMPY_CODES = {"float16": "f2", "bfloat16": "u2", "float32": "f4"}


@dataclass(frozen=True)
class SecondMoment:
    name: str
    tensor: SavedTensor
    first_moment: SavedTensor | None
    eps: object


@dataclass(frozen=True)
class Underflow:
    name: str
    lost_values: int


def half_precision_moments(index: Index) -> Iterator[SecondMoment]:
    """Reads no data."""
    for optimizer in index.with_role("optimizer"):
        eps = {saved_id: group.get("eps") for group in optimizer.state["param_groups"] for saved_id in group["params"]}
        for saved_id in eps:
            entry = as_mapping(optimizer.state["state"].get(saved_id)) or {}
            for key in _SECOND_MOMENT_KEYS:
                second, first = entry.get(key), entry.get("exp_avg")
                if isinstance(second, SavedTensor) and second.dtype == "float16":
                    name = dotted((*optimizer.path, "state", saved_id, key))
                    yield SecondMoment(name, second, first if isinstance(first, SavedTensor) else None, eps[saved_id])


def find_underflow(index: Index, scalars: Scalars) -> list[Underflow]:
    found, seen = [], set()
    for moment in half_precision_moments(index):
        if moment.tensor in seen:
            continue
        seen.add(moment.tensor)
        try:
            lost = _lost_values(moment, scalars.number(moment.eps) or 0)
        except DamagedError:
            continue  # The checksums report it.
        if lost:
            found.append(Underflow(moment.name, lost))
    return found


def _lost_values(moment: SecondMoment, eps: float) -> int:
    seconds = _dense_parts(moment.tensor)
    firsts = _dense_parts(moment.first_moment)
    if [(part.shape, part.stride) for part in firsts] == [(part.shape, part.stride) for part in seconds]:
        return sum(_zeros_with_momentum(second, first, eps) for second, first in zip(seconds, firsts, strict=True))
    return _zeros_below_the_smallest_value(seconds, eps)


def _zeros_with_momentum(second: DenseTensor, first: DenseTensor, eps: float) -> int:
    """A first moment shows that there were gradients. Above eps, dividing by eps alone makes the step too large."""
    lost = 0
    for squares, means in zip(_values(second), _values(first), strict=True):
        lost += int((abs(means[squares == 0]) > max(eps, 1e-15)).sum())
    return lost


def _zeros_below_the_smallest_value(seconds: list[DenseTensor], eps: float) -> int:
    """With no first moment, the sign is values that run right down to the smallest that float16 has."""
    smallest = 2.0**-24
    zeros = at_the_edge = 0
    for part in seconds:
        for squares in _values(part):
            zeros += int((squares == 0).sum())
            at_the_edge += int((squares == smallest).sum())
    return zeros if at_the_edge and eps * eps < smallest else 0


def _dense_parts(tensor: SavedTensor | None) -> list[DenseTensor]:
    """The parts that each are one unbroken run of bytes. Moments are made that way."""
    parts: list[object] = [tensor]
    if isinstance(tensor, CompoundTensor) and tensor.kind == "chunked":
        parts = [chunk for _, chunk in tensor.parts["chunks"]]
    elif isinstance(tensor, CompoundTensor) and tensor.kind == "dtensor":
        parts = [tensor.parts["local"]]
    dense = [unpack(part) for part in parts if isinstance(part, DenseTensor) and part.storage]
    return [part for part in dense if part.span_bytes == part.nbytes and part.dtype in _NUMPY_CODES]


def _values(tensor: DenseTensor) -> Iterator["NDArray[np.float32]"]:
    """A tensor's values in the file's order, as float32 arrays that have the same lengths whatever the dtype."""
    import numpy as np

    storage = tensor.storage
    assert storage is not None
    item_bytes = ITEM_BYTES[tensor.dtype]
    code = (">" if storage.big_endian else "<") + _NUMPY_CODES[tensor.dtype]
    for block in byte_blocks(storage, tensor.offset * item_bytes, tensor.nbytes, _BLOCK_VALUES * item_bytes):
        words = np.frombuffer(block, code)
        if tensor.dtype == "bfloat16":
            yield (words.astype(np.uint32) << 16).view(np.float32)
        else:
            yield words.astype(np.float32)
