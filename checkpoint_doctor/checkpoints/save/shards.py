"""A DTensor's part on this rank. Nothing here dispatches an operator on the DTensor, so any thread may call it."""

from importlib import import_module
from typing import Any

import torch

from ..live.torch_internals import local_part

_DTENSOR_PACKAGE = "torch.distributed.tensor" if torch.__version__ >= "2.5" else "torch.distributed._tensor"


def with_local_part(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """The same DTensor around other memory."""
    other: torch.Tensor = type(tensor)(local, tensor._spec, requires_grad=False)
    return other


def own_shard(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...]] | None:
    """The part, and where in the whole it starts. None where this rank has no part of it."""
    local = local_part(tensor)
    if tensor.device_mesh.get_coordinate() is None or not local.numel():
        return None
    locate = import_module(f"{_DTENSOR_PACKAGE}._utils").compute_local_shape_and_global_offset
    _, offsets = locate(tensor.shape, tensor.device_mesh, tensor.placements)
    return local.detach(), tuple(offsets)


def dense_copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
