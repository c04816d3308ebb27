"""A copy of this rank's state in host memory, with the same views and shared storages, that training cannot change.

Each section starts on its way as soon as it is collected, so the Python work is done while the GPU copies.
"""

import copy
import os
import socket
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ...base.host import host_free_bytes, ranks_on_this_host
from ...base.memory import ALIGNMENT, rounded_up
from ...base.text import format_size
from ..live.ranks import RankGroup
from ..live.torch_internals import dense_copy_on_host, is_dtensor, is_plain_strided, local_part, with_local_part
from ..tensors.buffers import LastingBuffer
from ..tensors.origins import Origin, note_origin, origin_of
from ..tree import walk
from .collect import RankState

_DEVICES_WITH_STORAGES = ("cpu", "cuda", "mps", "xpu")
# The rest is left to the data loaders, and to the page cache that the write goes through.
_SHARE_OF_FREE_MEMORY = 0.8

_kept: list[LastingBuffer] = []


class Snapshot:
    """Use it in a `with` block, which ends only when the copies have arrived."""

    def __init__(self, gpu: torch.device | None) -> None:
        self._space = Space()
        # Each storage met so far, and its copy. That is None while there is no memory for it.
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage | None]] = {}
        self._made: dict[int, torch.Tensor] = {}
        self._gpus: set[torch.device] = set()
        # What the few tensors that must be copied by torch's own means will take.
        self._other_bytes = 0
        if gpu is not None:
            # An optimizer that offloads may still be copying its state to the host.
            torch.cuda.current_stream(gpu).synchronize()

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        for gpu in self._gpus:
            torch.cuda.current_stream(gpu).synchronize()
        self._copies.clear()

    def begin(self, state: object) -> None:
        """Start to copy the tensors in `state`, as far as the memory from earlier saves reaches."""
        for _, node in walk(state):
            if isinstance(node, torch.Tensor):
                self._begin_tensor(local_part(node))

    def make_room(self, ranks: RankGroup) -> str | None:
        """Get memory for the rest, and start to copy it. Returns the reason if there is none."""
        waiting = [storage for storage, copied in self._copies.values() if copied is None]
        nbytes = sum(rounded_up(storage.nbytes(), ALIGNMENT) for storage in waiting)
        if waiting:
            self._space.release_unused()
        if reason := lack_of_room(nbytes + self._other_bytes, ranks):
            return reason
        if waiting:
            self._space.grow(nbytes, next((storage.device for storage in waiting if storage.is_cuda), None))
            for storage in waiting:
                self._begin_storage(storage)
        return None

    def of(self, own: RankState) -> RankState:
        sections = {name: replace(item, state=self._tree(item.state)) for name, item in own.sections.items()}
        # The generators' states are copies already.
        return RankState(sections, self._tree(own.extras), own.rng)

    def _begin_tensor(self, tensor: torch.Tensor) -> None:
        if _is_ordinary(tensor):
            storage = tensor.untyped_storage()
            if storage._cdata not in self._copies:
                self._begin_storage(storage)
        elif tensor.layout != torch.strided:
            for part in _sparse_parts(tensor):
                self._begin_tensor(part)
        elif not tensor.is_meta:
            self._other_bytes += tensor.numel() * tensor.element_size()

    def _begin_storage(self, storage: torch.UntypedStorage) -> None:
        origin, device, nbytes = origin_of(storage), storage.device, storage.nbytes()
        if origin is not None and origin.is_fixed:
            self._copies[storage._cdata] = storage, storage
            return
        is_cuda = device.type == "cuda"
        copied = self._space.take(nbytes, is_cuda) if nbytes else torch.UntypedStorage(0, device="cpu")
        self._copies[storage._cdata] = storage, copied
        if copied is not None:
            if is_cuda:
                self._gpus.add(device)
            copied.copy_(storage, non_blocking=is_cuda)
            note_origin(copied, Origin(origin.device if origin else str(device), is_fixed=True))

    def _tree(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            if id(node) not in self._made:
                self._made[id(node)] = self._tensor(node)
            return self._made[id(node)]
        if type(node) in (list, tuple):
            return type(node)(map(self._tree, node))
        if not isinstance(node, dict):
            return node
        copied = copy.copy(node)
        for key, value in node.items():
            copied[key] = self._tree(value)
        return copied

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            return with_local_part(tensor, self._values(local_part(tensor)))
        values = self._values(tensor)
        if type(tensor) is torch.nn.Parameter:
            return torch.nn.Parameter(values, tensor.requires_grad)
        return values.requires_grad_() if tensor.requires_grad else values

    def _values(self, tensor: torch.Tensor) -> torch.Tensor:
        """It must not look at the copied data, which may not have arrived."""
        if _is_ordinary(tensor):
            _, storage = self._copies[tensor.untyped_storage()._cdata]
            assert storage is not None
            view = torch.empty(0, dtype=tensor.dtype, device="cpu")
            view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            if tensor.is_conj():
                view = view.conj()
            return torch._neg_view(view) if tensor.is_neg() else view
        if tensor.is_meta:
            return tensor.detach()
        if tensor.layout != torch.strided:
            return _sparse_like(tensor, [self._values(part) for part in _sparse_parts(tensor)])
        copied = tensor.to("cpu", copy=True) if tensor.is_quantized else dense_copy_on_host(tensor)
        note_origin(copied.untyped_storage(), Origin(str(tensor.device), is_fixed=True))
        return copied


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor is all in its storage, its dtype and its strides."""
    if not is_plain_strided(tensor):
        return False
    return not tensor.is_quantized and (tensor.is_cuda or tensor.device.type in _DEVICES_WITH_STORAGES)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _sparse_like(tensor: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    arrays: Any = (*parts, tensor.shape)
    if tensor.layout == torch.sparse_coo:
        coalesced = tensor.is_coalesced()
        return torch.sparse_coo_tensor(*arrays, device="cpu", check_invariants=False, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*arrays, layout=tensor.layout, device="cpu", check_invariants=False)


if hasattr(os, "register_at_fork"):
    # A child shares these pages with its parent, and must not write its own state into them.
    os.register_at_fork(after_in_child=_kept.clear)


class Space:
    """Hands out the kept memory from its start. Only one is in use at a time, as only one save is."""

    def __init__(self) -> None:
        self._used_bytes: dict[LastingBuffer, int] = dict.fromkeys(_kept, 0)

    def take(self, nbytes: int, for_gpu: bool) -> torch.UntypedStorage | None:
        """None where no buffer has that much left."""
        for buffer, start in self._used_bytes.items():
            if start + nbytes <= buffer.nbytes and (buffer.is_for_gpu or not for_gpu):
                self._used_bytes[buffer] = start + rounded_up(nbytes, ALIGNMENT)
                return torch.frombuffer(buffer.region, dtype=torch.uint8, offset=start, count=nbytes).untyped_storage()
        return None

    def release_unused(self) -> None:
        for buffer, used_bytes in list(self._used_bytes.items()):
            if not used_bytes:
                del self._used_bytes[buffer]
                _kept.remove(buffer)
                buffer.unpin()

    def grow(self, nbytes: int, gpu: torch.device | None) -> None:
        buffer = LastingBuffer(nbytes, gpu)
        _kept.append(buffer)
        self._used_bytes[buffer] = 0


def release_kept_memory() -> None:
    while _kept:
        _kept.pop().unpin()


def lack_of_room(nbytes: int, ranks: RankGroup) -> str | None:
    """Why the ranks cannot each take the memory that they ask for, or None if they can. All get the same answer."""
    free_bytes = host_free_bytes() if nbytes else None
    if ranks.world_size > 1 and not ranks.together:
        # The others on this host are not asked, and may be doing the same.
        nbytes *= ranks_on_this_host()
    asked = ranks.gather([socket.gethostname(), nbytes, free_bytes])
    needed: Counter[str] = Counter()
    for host, wanted, _ in asked:
        needed[host] += wanted
    reason = ""
    for host, _, free in asked:
        if free is not None and needed[host] > _SHARE_OF_FREE_MEMORY * free:
            reason = f"{host} would need {format_size(needed[host])} more memory, and has {format_size(free)} free"
    return ranks.broadcast(reason) or None
