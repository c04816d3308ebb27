"""Counting and digesting live tensors. Bytes are counted by storage, so an alias counts once."""

from collections.abc import Iterator

import torch

from ..core.tree import walk
from .torch_internals import dense_parts

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DIGEST_ELEMENTS = 2**22
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The storages that hold a tensor's bytes, if any do."""
    try:
        # A census asks this of every tensor, and nearly all are plain.
        if type(tensor) in _PLAIN and tensor.layout is torch.strided:
            return [storage] if (storage := tensor.untyped_storage()).data_ptr() else []
        return [storage for part in dense_parts(tensor) if (storage := part.untyped_storage()).data_ptr()]
    except (RuntimeError, ValueError, AttributeError):
        return []


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    # Asked of each piece of optimizer state, where a walk would be most of the time.
    if isinstance(value, torch.Tensor):
        return iter([value])
    return (node for _, node in walk(value) if isinstance(node, torch.Tensor))


def storages_in(value: object) -> dict[int, torch.UntypedStorage]:
    return {id(storage): storage for tensor in tensors_in(value) for storage in storages_of(tensor)}


def digest(tensor: torch.Tensor) -> int:
    """Equal for equal values on any device, and unchanged by a cast that loses nothing, such as bfloat16 to float32."""
    values = tensor.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    values = values.to_dense() if values.layout != torch.strided else values
    if values.is_quantized:
        values = values.int_repr()
    elif values.is_complex():
        values = torch.view_as_real(values)
    total = 0
    for part in values.reshape(-1).split(_DIGEST_ELEMENTS):
        part = part.float() if part.is_floating_point() and part.itemsize < 4 else part
        bits = part.contiguous().view(_SAME_WIDTH_INTEGER[part.itemsize]).long()
        weights = torch.arange(1, 2 * len(bits), 2, device=bits.device) if len(bits) else bits
        total = (total * 1_000_003 + int((bits * weights).sum())) % 2**61
    return total
