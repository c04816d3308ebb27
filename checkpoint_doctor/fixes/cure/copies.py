"""Copies of host tensors that wait for a device."""

import torch

from ...checkpoints.storage.private_copy import NoPrivateCopy
from .private_map import map_from_memory
from .tensor import WaitingStorage, make_wait, move_host_bytes, storage_of, view_of, wake


class WaitingCopies:
    """Each reads its source's memory until `detach_from_sources`, which copies them all to disk in one go."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []

    def add(self, source: torch.Tensor, device: torch.device) -> torch.Tensor:
        """What `source.to(device)` gives."""
        if not _is_dense(source) or not source.numel():
            return source.to(device, copy=True)
        start = source.storage_offset() * source.element_size()
        host = source.untyped_storage()[start : start + source.nbytes]
        self._tensors.append(make_wait(view_of(host, source, 0), WaitingStorage(host, device)))
        return self._tensors[-1]

    def detach_from_sources(self) -> int:
        """Gives the bytes that wait. Where no private copy can be made, all go to their devices before it raises."""
        waiting = [(tensor, storage) for tensor in self._tensors if (storage := storage_of(tensor))]
        self._tensors = []
        try:
            copies = map_from_memory([storage.host for _, storage in waiting])
        except NoPrivateCopy:
            for tensor, _ in waiting:
                wake(tensor)
            raise
        for (tensor, _), copy in zip(waiting, copies, strict=True):
            move_host_bytes(tensor, copy)
        return sum(copy.nbytes() for copy in copies)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills a stretch of its storage, in any order of dimensions."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
