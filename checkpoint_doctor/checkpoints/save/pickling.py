"""The records of a torch.save zip: the pickle, and a run of bytes for each storage that it names. No data is read.

torch.save itself copies each storage to the host whole, and cannot be told to leave the data out before torch 2.5, or
for a quantized tensor. Tensors still pickle themselves here, so torch.load finds what it expects.
"""

import io
import pickle
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from ..formats.zip_layout import Record, torch_records
from ..tensors.origins import origin_of
from ..tensors.reading import Run, run_of

# The only one that torch.load(weights_only=True) reads.
_PROTOCOL = 2


@dataclass(frozen=True)
class Alone:
    """A strided tensor that is saved as a host tensor, and without the rest of its storage."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class _PartOfStorage:
    storage: Any
    run: Run


def records_of(value: object) -> list[Record[Run]]:
    """Raises RuntimeError or KeyError for a tensor that torch.save refuses."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    return torch_records(pickled.getvalue(), sys.byteorder, pickler.runs)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=_PROTOCOL)
        self.runs: list[Run] = []
        self._known: dict[int, tuple[str, torch.dtype]] = {}

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Alone):
            return NotImplemented
        rebuild, arguments = value.tensor.__reduce_ex__(_PROTOCOL)
        storage, _, shape, stride, _, _, *rest = arguments
        return rebuild, (_PartOfStorage(storage, run_of(value.tensor)), 0, shape, stride, False, OrderedDict(), *rest)

    def persistent_id(self, value: object) -> object:
        if type(value) is _PartOfStorage:
            kind, dtype, _ = _unwrapped(value.storage)
            self.runs.append(value.run)
            return "storage", kind, str(len(self.runs) - 1), "cpu", value.run.nbytes // dtype.itemsize
        if not isinstance(value, _STORAGES):
            return None
        kind, dtype, storage = _unwrapped(value)
        if storage._cdata not in self._known:
            self._known[storage._cdata] = str(len(self.runs)), dtype
            self.runs.append(Run(storage, 0, storage.nbytes()))
        key, first_dtype = self._known[storage._cdata]
        if dtype != first_dtype and storage.nbytes():
            raise RuntimeError("two tensors view the same data as different types. Clone one of them")
        origin = origin_of(storage)
        device = origin.device if origin else torch.serialization.location_tag(storage)
        return "storage", kind, key, sys.intern(device), storage.nbytes() // dtype.itemsize


_STORAGES = (torch.storage.TypedStorage, torch.UntypedStorage)


def _unwrapped(storage: Any) -> tuple[type, torch.dtype, torch.UntypedStorage]:
    """The class that the pickle names for a storage, the dtype that its size is counted in, and its bytes."""
    if isinstance(storage, torch.UntypedStorage):
        return torch.UntypedStorage, torch.uint8, storage
    return getattr(torch, storage._pickle_storage_type()), storage.dtype, storage._untyped_storage
