"""Short digests of values, so that ranks can compare their state without sending it.

Every byte of a tensor counts. It passes through host memory a piece at a time, and nothing is allocated on its device.
"""

import hashlib
import pickle
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...base.memory import CHUNK_BYTES
from ..tensors.digests import digest_of_bytes
from ..tensors.origins import origin_of


def digest(value: object) -> str:
    """Equal for values that would be saved alike, whichever device their tensors are on."""
    hasher = hashlib.blake2b(digest_size=12)
    pickler = _Pickler(SimpleNamespace(write=hasher.update), protocol=4)
    # Otherwise the bytes would depend on which equal values happen to be one object.
    pickler.fast = True
    pickler.dump(value)
    return hasher.hexdigest()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return tuple, ([str(value.dtype), tuple(value.shape), _contents(value.detach())],)


def _contents(tensor: torch.Tensor) -> object:
    """What stands for a tensor's data. Tensors in the result are digested in their turn."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if tensor.is_meta or tensor.numel() == 0:
        return None
    if tensor.is_quantized:
        return tensor.cpu().dequantize()
    if tensor.layout != torch.strided:
        sparse = tensor.cpu().to_sparse().coalesce()
        return sparse.indices(), sparse.values()
    if not (tensor.is_cpu or tensor.is_cuda):
        return tensor.cpu()
    # Outermost in memory first, so that any dense tensor is read in one run. An expanded dimension is read once.
    dims = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1 and tensor.stride(dim) > 0]
    dims.sort(key=tensor.stride, reverse=True)
    data = _as_bytes(tensor, dims)
    return dims, tensor.is_conj(), tensor.is_neg(), digest_of_bytes(_host_pieces(data), data.numel())


def _as_bytes(tensor: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """A view with the given dimensions, and a last one for the bytes of an element."""
    width = tensor.element_size()
    shape = [*(tensor.shape[dim] for dim in dims), width]
    strides = [*(tensor.stride(dim) * width for dim in dims), 1]
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), tensor.storage_offset() * width, shape, strides)


def _host_pieces(view: torch.Tensor) -> Iterator[torch.Tensor]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    if max(span, view.numel()) <= CHUNK_BYTES:
        # The gaps are copied too: leaving them out would take a temporary on the device.
        run = _on_host(view.as_strided((span,), (1,)))
        yield run.as_strided(view.shape, view.stride()).contiguous()
    elif len(view) == 1:
        yield from _host_pieces(view[0])
    else:
        for half in view.chunk(2):
            yield from _host_pieces(half)


def _on_host(run: torch.Tensor) -> torch.Tensor:
    origin = origin_of(run.untyped_storage())
    if origin is None or origin.source is None:
        return run.cpu()
    copied = torch.empty_like(run)
    origin.read(copied.numpy().data, int(run.storage_offset()))
    return copied
