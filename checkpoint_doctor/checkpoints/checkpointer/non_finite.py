"""Finding NaN and Inf in the state that is about to be saved. It is read on the host, a piece at a time."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...base.dtypes import dtype_text
from ..formats.non_finite import is_all_finite, scan_chunk
from ..index import DenseTensor, KeyPath, dotted
from ..keys import is_running_statistic
from ..live.torch_internals import is_plain_strided, local_part
from ..optimizer_kinds import PARAMETER_SHAPED_KEYS
from ..save.collect import RankState, SectionState
from ..tensors.reading import Readers, Run, run_of
from ..threads import share

_IS_BIG_ENDIAN = sys.byteorder == "big"


class _Piece(NamedTuple):
    path: KeyPath
    tensor: torch.Tensor
    run: Run
    is_of_module: bool


def first_non_finite(own: RankState, most_threads: int) -> str | None:
    """The name of a weight, a running statistic or a piece of optimizer state that training cannot go on from."""
    pieces = list(_pieces(own))
    readers = Readers((piece.run for piece in pieces), most_threads)
    found: list[str] = []

    def work(mine: Iterator[_Piece]) -> None:
        with readers.one() as reader:
            for piece in mine:
                if found:
                    return
                if _is_fatal(piece, reader.read(piece.run)):
                    found.append(dotted(piece.path))

    share(pieces, work, readers.threads)
    return min(found, default=None)


def _pieces(own: RankState) -> Iterator[_Piece]:
    for name, section in own.sections.items():
        for path, leaf in section.leaves().items() if section.role in ("model", "ema", "optimizer") else ():
            tensor = local_part(leaf) if isinstance(leaf, torch.Tensor) else leaf
            if isinstance(tensor, torch.Tensor) and _has_floats(tensor) and _is_learned(section, path):
                for run in run_of(tensor).pieces():
                    yield _Piece((name, *path), tensor, run, section.is_module)


def _is_fatal(piece: _Piece, chunk: memoryview) -> bool:
    tensor, dtype = piece.tensor, dtype_text(piece.tensor.dtype)
    # Training waits for whatever Python does here, so the usual case comes first.
    if is_all_finite(chunk, dtype, _IS_BIG_ENDIAN):
        return False
    layout = DenseTensor(dtype, tuple(tensor.shape), None, tensor.stride(), int(tensor.storage_offset()))
    # An optimizer's best loss so far, or a bound, may be infinite on purpose.
    must_be_finite = piece.is_of_module or piece.path[-1] in PARAMETER_SHAPED_KEYS
    return any(
        is_nan or must_be_finite for _, is_nan in scan_chunk(chunk, piece.run.start, [("", layout)], _IS_BIG_ENDIAN)
    )


def _has_floats(tensor: torch.Tensor) -> bool:
    if not is_plain_strided(tensor):
        return False
    return tensor.device.type in ("cpu", "cuda", "mps", "xpu") and (tensor.is_floating_point() or tensor.is_complex())


def _is_learned(section: SectionState, path: KeyPath) -> bool:
    """Other buffers are masks and caches, which may hold anything."""
    return not section.is_module or section.is_trained(path) or is_running_statistic(path[-1])
