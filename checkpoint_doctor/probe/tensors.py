"""Counting live tensors. Bytes are counted by storage, so an alias counts once."""

from collections.abc import Iterable, Iterator

import torch

from ..checkpoints.tree import walk
from .torch_internals import dense_parts

# By id. Two tensors are the same memory if they have the same storage.
Storages = dict[int, torch.UntypedStorage]
_PLAIN = (torch.Tensor, torch.nn.Parameter)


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


def distinct_storages(tensors: Iterable[torch.Tensor | None]) -> Storages:
    return {id(storage): storage for tensor in tensors if tensor is not None for storage in storages_of(tensor)}


def storages_in(value: object) -> Storages:
    return distinct_storages(tensors_in(value))


def size_of(storages: Storages) -> int:
    return sum(storage.nbytes() for storage in storages.values())


def bytes_of(tensors: Iterable[torch.Tensor | None]) -> int:
    return size_of(distinct_storages(tensors))


def bytes_on(storages: Iterable[torch.UntypedStorage], device: torch.device | None) -> int:
    return sum(storage.nbytes() for storage in storages if storage.device == device)
