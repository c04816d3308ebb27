"""Pending optimizer state as a save needs it: on the host, and without being read into memory.

A tensor that lies in the private copy just as the optimizer would have it is mapped from there. One that needs a cast,
other strides or other shards is built in host memory, which is given back after the save.
"""

import mmap
from collections.abc import Mapping
from typing import Any

import torch

from ....base.dtypes import ITEM_BYTES
from ...index import SavedTensor, Source
from ...live.torch_internals import local_part
from ...tensors.origins import Origin, note_origin, origin_of
from ...tensors.pieces import Copy, copies_into, is_verbatim
from ...tree import walk
from ..loader import Loader
from .state_layout import ParameterState, StateLayout


def state_for_saving(layout: StateLayout, pending: Mapping[Any, ParameterState], tagged: bool) -> dict[Any, object]:
    """Each parameter's entry, which is the save's own: nothing that is done to it reaches the optimizer."""
    loader = _MappingLoader(tagged)
    with torch.inference_mode(False), torch.no_grad():
        entries = {param: layout.place(loader, param, item, host=True) for param, item in pending.items()}
        loader.finish()
    for param, item in pending.items():
        device = item.device if param.is_cpu or param.is_meta else param.device
        for (key, saved), built in zip(item.entry.items(), entries[param].values(), strict=True):
            if not layout.on_host(item.group, key, saved):
                _note_device(built, device)
    return entries


def _note_device(built: object, device: torch.device) -> None:
    """The checkpoint then says where the state belongs, as if it had been placed."""
    for _, node in walk(built):
        if type(node) is torch.Tensor and node.layout == torch.strided:
            storage = node.untyped_storage()
            origin = origin_of(storage) or Origin("")
            note_origin(storage, Origin(str(device), origin.is_fixed, origin.source, origin.offset))


class _MappingLoader(Loader):
    def __init__(self, tagged: bool) -> None:
        super().__init__(verify=False, tagged=tagged)
        # Each mapping holds a descriptor, so a file is mapped only once.
        self._mappings: dict[Source, mmap.mmap] = {}

    def fill(self, name: str, saved: SavedTensor, target: torch.Tensor) -> None:
        local = local_part(target)
        copies = [] if target.is_meta else copies_into(name, saved, target)
        if len(copies) != 1 or not self._map(copies[0], local):
            super().fill(name, saved, target)

    def _map(self, copy: Copy, target: torch.Tensor) -> bool:
        storage, nbytes = copy.saved.storage, copy.saved.span_bytes
        if storage is None or storage.offset is None or storage.source.handle is None or storage.encoding != "raw":
            return False
        if type(target) is not torch.Tensor or not is_verbatim(copy.saved, target):
            return False
        if not nbytes or target.untyped_storage().nbytes() != nbytes:
            return False
        source, offset = storage.source, storage.offset + copy.saved.offset * ITEM_BYTES[copy.saved.dtype]
        try:
            if source not in self._mappings:
                self._mappings[source] = mmap.mmap(storage.source.handle.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:
            return False
        mapped = torch.frombuffer(self._mappings[source], dtype=torch.uint8, offset=offset, count=nbytes)
        target.set_(mapped.untyped_storage(), 0, target.shape, target.stride())
        note_origin(target.untyped_storage(), Origin("cpu", is_fixed=True, source=source, offset=offset))
        return True
