"""Optimizer state that goes to the GPU at the first step, when a fresh run would make it.

Torch's own load_state_dict still runs, with its checks and hooks. Only the moving of each tensor is put off.
"""

import functools
import threading
import weakref
from typing import Any

import torch

from ...base.patches import Function, Patches
from ...checkpoints.storage.private_copy import NoPrivateCopy
from . import tensor as tensors
from .copies import WaitingCopies
from .journal import Journal, Outcome
from .tensor import WaitingStorage, host_view, is_waiting, storage_of


class _StateLoad:
    def __init__(self) -> None:
        self.copies = WaitingCopies()
        # Each parameter's id with a storage of its state, in the saved order, which is the order a fresh run makes.
        self.storages: list[tuple[int, WaitingStorage]] = []
        self.left_because: str | None = None
        self._groups: object = None
        self._group_of: dict[object, dict[str, Any]] = {}

    def own_group(self, param_id: object, groups: Any) -> Any:
        """Torch searches all saved groups for each tensor's own. Given only that one, it takes linear time."""
        if groups is not self._groups:
            self._groups = groups
            self._group_of = {member: group for group in reversed(groups or ()) for member in group["params"]}
        return [self._group_of[param_id]] if param_id in self._group_of else groups

    def cast(self, plain_cast: Any, param: torch.Tensor, value: torch.Tensor, *args: object, **kwargs: object) -> Any:
        host = host_view(value) if is_waiting(value) else value
        if param.device.type not in tensors.DEVICE_TYPES or host is None or not _is_ordinary_on_host(host):
            return plain_cast(param, value, *args, **kwargs)
        # Torch decides the dtype and the device. It is asked with a tensor that takes no memory.
        question = torch.empty(0, dtype=host.dtype, device="cpu")
        answer = plain_cast(param, question, *args, **kwargs)
        if answer is question or (answer.dtype, answer.device) == (value.dtype, value.device):
            result = value
        else:
            result = self.copies.add(host.to(answer.dtype), answer.device)
        if storage := storage_of(result):
            self.storages.append((id(param), storage))
        return result

    def finish(self, optimizer: torch.optim.Optimizer) -> Outcome | None:
        try:
            self.copies.detach_from_sources()
        except NoPrivateCopy as reason:
            self.left_because = str(reason)
        waiting = [(param, storage) for param, storage in self.storages if storage.placed is None]
        # A step makes the state of one group, and then updates that group.
        group_of = {id(param): id(group) for group in optimizer.param_groups for param in group["params"]}
        by_group: dict[int, list[WaitingStorage]] = {}
        for param, storage in waiting:
            if param in group_of:
                by_group.setdefault(group_of[param], []).append(storage)
        for storages in by_group.values():
            together = [weakref.ref(storage) for storage in storages]
            for storage in storages:
                storage.together = together
        nbytes = sum(storage.host.nbytes() for storage in {storage for _, storage in waiting})
        if not nbytes and self.left_because is None:
            return None
        return Outcome("optimizer", type(optimizer).__name__, nbytes, self.left_because)


def _is_ordinary_on_host(value: torch.Tensor) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and not value.requires_grad and not value.is_quantized


class _Current(threading.local):
    load: _StateLoad | None = None


def cure_optimizer_loads(patches: Patches, journal: Journal) -> None:
    current = _Current()
    patches.add("torch.optim:Optimizer.load_state_dict", functools.partial(_cured_load, current, journal))
    patches.add(
        "torch.optim:Optimizer._process_value_according_to_param_policy", functools.partial(_cured_cast, current)
    )


def _cured_load(current: _Current, journal: Journal, plain_load: Function) -> Function:
    @functools.wraps(plain_load)
    def load_state_dict(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if current.load is not None or not journal.is_active:
            return plain_load(optimizer, *args, **kwargs)
        load = current.load = _StateLoad()
        try:
            return plain_load(optimizer, *args, **kwargs)
        finally:
            current.load = None
            if outcome := load.finish(optimizer):
                journal.add(outcome)

    return load_state_dict


def _cured_cast(current: _Current, plain_cast: Function) -> Function:
    @functools.wraps(plain_cast)
    def cast(param: Any, value: Any, param_id: Any, param_groups: Any, *args: Any, **kwargs: Any) -> Any:
        if (load := current.load) is None:
            return plain_cast(param, value, param_id, param_groups, *args, **kwargs)
        return load.cast(plain_cast, param, value, param_id, load.own_group(param_id, param_groups), *args, **kwargs)

    return cast
