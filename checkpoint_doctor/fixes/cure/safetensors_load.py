"""Curing safetensors' loads to a GPU. On the CPU it maps the file by itself.

`load_file` and `load_model` read through `safe_open`, so that is the one thing to replace.
"""

import os
from typing import Any

import torch

from ...checkpoints.storage.private_copy import NoPrivateCopy
from . import journal as limits
from .copies import WaitingCopies
from .journal import Journal, Outcome, is_loading_data
from .survey import is_checkpoint_key
from .tensor import waiting_device


def open_waiting(
    plain: Any, journal: Journal, filename: Any, framework: str, device: object, **options: object
) -> "WaitingFile | None":
    """None where the file is left to safetensors."""
    target = _device_to_wait_for(filename, device)
    if target is None:
        return None
    on_host = plain(filename, framework, "cpu", **options)
    is_wanted = journal.wants_file(any(map(is_checkpoint_key, on_host.keys())))
    return WaitingFile(on_host, os.fsdecode(filename), target, journal) if is_wanted else None


def _device_to_wait_for(filename: Any, device: object) -> torch.device | None:
    if type(device) not in (str, int):
        return None
    target = waiting_device(device if isinstance(device, str) else f"cuda:{device}")
    if target is None or not os.path.isfile(filename) or os.path.getsize(filename) < limits.MIN_FILE_BYTES:
        return None
    return None if is_loading_data() else target


class WaitingFile:
    """A file that is open for the host, and gives tensors that wait for the device."""

    stands_for_safe_open = True

    def __init__(self, on_host: Any, name: str, device: torch.device, journal: Journal) -> None:
        self._on_host, self._name, self._device, self._journal = on_host, name, device, journal
        self._cured_bytes = 0
        self._left_because: str | None = None

    def __enter__(self) -> "WaitingFile":
        self._on_host.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._report()
        self._on_host.__exit__(*error)

    def __del__(self) -> None:
        self._report()

    def __getattr__(self, name: str) -> object:
        attribute = getattr(object.__getattribute__(self, "_on_host"), name)
        if name == "get_tensors":
            return lambda: self._waiting(attribute())
        return attribute

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._waiting({name: self._on_host.get_tensor(name)})[name]

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._on_host.get_slice(name), self._device)

    def _waiting(self, on_host: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        copies = WaitingCopies()
        tensors = {name: copies.add(tensor, self._device) for name, tensor in on_host.items()}
        try:
            self._cured_bytes += copies.detach_from_sources()
        except NoPrivateCopy as reason:
            self._left_because = self._left_because or str(reason)
        return tensors

    def _report(self) -> None:
        if self._cured_bytes or self._left_because:
            self._journal.add(Outcome("safetensors", self._name, self._cured_bytes, self._left_because))
        self._cured_bytes, self._left_because = 0, None


class _Slice:
    """Whoever asks for part of a tensor is about to use it."""

    def __init__(self, on_host: Any, device: torch.device) -> None:
        self._on_host, self._device = on_host, device

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_on_host"), name)

    def __getitem__(self, index: object) -> torch.Tensor:
        part: torch.Tensor = self._on_host[index].to(self._device, copy=True)
        return part
