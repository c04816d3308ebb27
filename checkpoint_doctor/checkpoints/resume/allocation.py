"""Where a loaded tensor's memory is, and which tensors share it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...base.dtypes import ITEM_BYTES
from ...base.errors import MismatchError
from ..index import SMALL_BYTES, DenseTensor, Storage, is_dense
from ..tree import dense_tensors


@dataclass(frozen=True)
class Place:
    """Where a tensor goes. It keeps its saved strides, and its saved dtype unless one is given."""

    device: torch.device
    dtype: torch.dtype | None = None


# Gives the empty tensor to fill, or its place, for a saved tensor or one on the host. None leaves it on the host.
Allocate = Callable[[Any], torch.Tensor | Place | None]


def moved(value: torch.Tensor, target: torch.Tensor | Place | None) -> torch.Tensor:
    if target is None:
        return value
    if value.is_meta:
        raise MismatchError("The checkpoint holds a meta tensor, which has no data, where data is needed.")
    with torch.no_grad():
        if isinstance(target, Place) or value.layout != torch.strided or value.is_quantized:
            result = value.to(target.device, None if value.is_quantized else target.dtype)
        else:
            result = target.copy_(value)
    if result is value:
        return value
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(result, value.requires_grad)
    return result.requires_grad_() if value.requires_grad else result


def _covering(views: list[DenseTensor]) -> DenseTensor:
    """The flat tensor from the first element of any of the views to the last."""
    first = views[0]
    start = min(view.offset for view in views)
    end = max(view.offset + view.span_bytes // ITEM_BYTES[view.dtype] for view in views)
    return DenseTensor(first.dtype, (end - start,), first.storage, (1,), start)


class Views:
    def __init__(self, root: object = None) -> None:
        """Tensors under `root` that share a storage in the file will share one when they are loaded."""
        by_storage: dict[tuple[Storage | None, str], list[DenseTensor]] = defaultdict(list)
        for _, tensor in dense_tensors(root):
            if tensor.numel and not tensor.conj and not tensor.neg:
                by_storage[tensor.storage, tensor.dtype].append(tensor)
        self._bases: dict[DenseTensor, DenseTensor] = {}
        for views in by_storage.values():
            if len(views) == 1:
                continue
            base = _covering(views)
            # Two small slices at the ends of a huge storage are not worth all that lies between them.
            if base.nbytes <= sum(view.span_bytes for view in views) + SMALL_BYTES:
                self._bases.update(dict.fromkeys(views, base))
        self._memory: dict[tuple[DenseTensor, torch.dtype, torch.device], torch.Tensor] = {}

    @property
    def has_shared(self) -> bool:
        return bool(self._bases)

    def allocate(
        self, saved: DenseTensor, dtype: torch.dtype, device: torch.device
    ) -> tuple[torch.Tensor, tuple[DenseTensor, torch.Tensor] | None]:
        """The tensor, and what is still to be read into which memory to fill it."""
        is_expanded = saved.span_bytes < saved.nbytes and not saved.conj and not saved.neg
        if saved not in self._bases and not is_expanded:
            if is_dense(saved.shape, saved.stride):
                tensor = torch.empty_strided(saved.shape, saved.stride, dtype=dtype, device=device)
            else:
                order = torch.empty_strided(saved.shape, saved.stride, dtype=dtype, device="meta")
                tensor = torch.empty_like(order, device=device)
            return tensor, (saved, tensor)
        # An expanded tensor stays a view too: written out it could be any size.
        base = self._bases.get(saved) or _covering([saved])
        memory, to_read = self._memory.get((base, dtype, device)), None
        if memory is None:
            memory = torch.empty(base.shape, dtype=dtype, device=device)
            to_read = base, memory
            if saved in self._bases:
                self._memory[base, dtype, device] = memory
        return memory.as_strided(saved.shape, saved.stride, saved.offset - base.offset).detach(), to_read
