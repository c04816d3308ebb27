"""Finding an optimizer's second moments that float16 rounded to zero.

A zero alone proves nothing, since an embedding's unused rows have them too. Only float16 is searched: bfloat16 and
float32 reach far below the `eps` that an optimizer adds.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...base.errors import DamagedError
from ...checkpoints.formats.scalars import Scalars
from ...checkpoints.index import CompoundTensor, DenseTensor, Index, SavedTensor, dotted
from ...checkpoints.tree import as_mapping

if TYPE_CHECKING:
    from ...checkpoints.rewrite.values import Reader

_SECOND_MOMENT_KEYS = ("exp_avg_sq", "square_avg", "sum")
_SEARCHED_DTYPES = ("float16", "bfloat16", "float32")
_SMALLEST_FLOAT16 = 2.0**-24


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
    # Imported here because NumPy alone would double the time that a plain inspect takes.
    from ...checkpoints.rewrite.values import Reader

    found = []
    with Reader(index) as reader:
        for moment in {moment.tensor: moment for moment in half_precision_moments(index)}.values():
            # The checksums report damage.
            with contextlib.suppress(DamagedError):
                if lost := _lost_values(reader, moment, scalars.number(moment.eps) or 0):
                    found.append(Underflow(moment.name, lost))
    return found


def _lost_values(reader: "Reader", moment: SecondMoment, eps: float) -> int:
    seconds, firsts = _dense_parts(moment.tensor), _dense_parts(moment.first_moment)
    if [part.shape for part in firsts] == [part.shape for part in seconds]:
        # A first moment shows that there were gradients. Above eps, dividing by eps alone makes the step too large.
        pairs = (pair for parts in zip(seconds, firsts, strict=True) for pair in reader.as_floats(moment.name, *parts))
        return sum(int((abs(means[squares == 0]) > max(eps, 1e-15)).sum()) for squares, means in pairs)
    # With no first moment, the sign is values that run right down to the smallest that float16 has.
    zeros = at_the_edge = 0
    for (squares,) in (block for part in seconds for block in reader.as_floats(moment.name, part)):
        zeros += int((squares == 0).sum())
        at_the_edge += int((squares == _SMALLEST_FLOAT16).sum())
    return zeros if at_the_edge and eps * eps < _SMALLEST_FLOAT16 else 0


def _dense_parts(tensor: SavedTensor | None) -> list[DenseTensor]:
    """The parts that each are one unbroken run of bytes. Moments are made that way."""
    parts: list[object] = [tensor]
    if isinstance(tensor, CompoundTensor) and tensor.kind == "chunked":
        parts = [chunk for _, chunk in tensor.parts["chunks"]]
    elif isinstance(tensor, CompoundTensor) and tensor.kind == "dtensor":
        parts = [tensor.parts["local"]]
    dense = [part for part in parts if isinstance(part, DenseTensor) and part.storage]
    return [part for part in dense if part.span_bytes == part.nbytes and part.dtype in _SEARCHED_DTYPES]
