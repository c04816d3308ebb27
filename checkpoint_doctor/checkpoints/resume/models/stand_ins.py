"""Learning what another library would do with a file's tensors, without reading them.

The library's own code is given meta tensors. What it makes of them by slicing and joining can still be streamed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...index import CompoundTensor, DenseTensor, SavedTensor
from ...tensors.pieces import Chunks
from ...tensors.transfer import torch_dtype

_KEEPS_VALUES = (torch.Tensor.contiguous, torch.Tensor.clone, torch.Tensor.detach, torch.clone)


class StandIns(TorchFunctionMode):
    """Makes the meta tensors. As a context manager, it follows what is done with them."""

    def __init__(self) -> None:
        super().__init__()
        # Each `target.copy_(source)` that was seen, as (target, source).
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._saved: dict[torch.Tensor, SavedTensor] = {}
        self._laid_out_as_saved: set[torch.Tensor] = set()

    def make(self, saved: object) -> object:
        """A meta tensor for a saved one. Any other value stands for itself."""
        if not isinstance(saved, SavedTensor):
            return saved
        dtype = torch_dtype(saved.dtype)
        if isinstance(saved, DenseTensor):
            tensor = torch.empty_strided(saved.shape, saved.stride, dtype=dtype, device="meta")
            self._laid_out_as_saved.add(tensor)
        else:
            tensor = torch.empty(saved.shape, dtype=dtype, device="meta")
        self._saved[tensor] = saved
        return tensor

    def in_file(self, value: object) -> object | None:
        """The part of the file that a value stands for. None for a tensor that had to be computed."""
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_inference() or value._version:
            # It was changed in place, or might have been.
            return None
        if value in self._saved:
            return self._saved[value]
        base = value._base
        if base is None or base not in self._laid_out_as_saved or base.dtype != value.dtype:
            return None
        whole = self._saved[base]
        assert isinstance(whole, DenseTensor)
        offset = whole.offset + int(value.storage_offset())
        return DenseTensor(
            whole.dtype, tuple(value.shape), whole.storage, value.stride(), offset, whole.conj, whole.neg
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        made: object = None
        if func is torch.Tensor.copy_:
            self.copies.append((args[0], args[1]))
        elif func in _KEEPS_VALUES and args:
            made = self.in_file(args[0])
        elif func in (torch.cat, torch.stack) and args:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            made = self._joined(args[0], dim % result.dim(), result, stacked=func is torch.stack)
        if isinstance(made, SavedTensor):
            self._saved.setdefault(result, made)
        return result

    def _joined(
        self, parts: Sequence[torch.Tensor], dim: int, result: torch.Tensor, stacked: bool
    ) -> SavedTensor | None:
        joined: Chunks = []
        start = 0
        for part in parts:
            chunks = _chunks_of(self.in_file(part))
            if not chunks or part.dtype != result.dtype:
                return None
            for offsets, chunk in chunks:
                if stacked:
                    offsets, chunk = _inserted(offsets, dim, 0), _unsqueezed(chunk, dim)
                moved = (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :])
                joined.append((moved, chunk))
            start += 1 if stacked else part.shape[dim]
        if not joined:
            return None
        return CompoundTensor(joined[0][1].dtype, tuple(result.shape), "chunked", {"chunks": joined})


def _chunks_of(saved: object) -> Chunks:
    """Empty for a tensor that cannot be cut up where it lies."""
    chunks: Chunks = []
    if isinstance(saved, DenseTensor):
        chunks = [((0,) * len(saved.shape), saved)]
    elif isinstance(saved, CompoundTensor) and saved.kind == "chunked":
        chunks = saved.parts["chunks"]
    if all(chunk.storage is not None and chunk.storage.encoding != "archive" for _, chunk in chunks):
        return chunks
    return []


def _inserted(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position:])


def _unsqueezed(saved: DenseTensor, dim: int) -> DenseTensor:
    shape, stride = _inserted(saved.shape, dim, 1), _inserted(saved.stride, dim, 1)
    return DenseTensor(saved.dtype, shape, saved.storage, stride, saved.offset, saved.conj, saved.neg)
