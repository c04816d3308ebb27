"""Carries values from the fresh run into a resumed one, to see whether they affect training."""

import contextlib
import ctypes
import os
import pickle
import sys
import types
from collections import deque
from typing import Any

import torch

from ...base.frames import frames
from ...checkpoints.live.generator_states import get_state, set_state
from ...recording.places import is_users
from ...recording.state_events import FAR_VALUE, GENERATOR
from .. import budgets
from ..objects.search import Slot
from .distortions import distorted, distorted_count
from .roles import role_of
from .snapshot import Reference, StateSnapshot
from .values import is_tensor

# By holder and path.
Copies = dict[tuple[str, str], object]


class _NotCopied(Exception):
    pass


class _Copier:
    """Copies numbers, arrays, tensors and plain containers of them, up to a total size."""

    def __init__(self) -> None:
        self.left_bytes = budgets.TRANSPLANT_BYTES

    def copy(self, value: Any) -> object:
        cls = type(value)
        if cls in (bool, int, float, str, type(None)):
            return self._spend(8, value)
        if cls in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
            self._spend(value.nbytes, None)
            return _OnDevice(value.detach().to("cpu", copy=True), str(value.device))
        if cls.__module__ == "numpy" and hasattr(cls, "nbytes") and value.dtype.kind in "biuf":
            return self._spend(value.nbytes, value).copy()
        if cls in (list, tuple, set):
            return cls(map(self.copy, value))
        if cls is deque:
            return deque(map(self.copy, value), value.maxlen)
        if cls is dict:
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        raise _NotCopied

    def _spend(self, nbytes: int, value: Any) -> Any:
        if nbytes > self.left_bytes // 2:
            raise _NotCopied
        self.left_bytes -= nbytes
        return value


class _OnDevice:
    """A copy on the host, which is unpickled as a tensor on its own device."""

    def __init__(self, tensor: torch.Tensor, device: str) -> None:
        self.tensor, self.device = tensor, device

    def __reduce__(self) -> tuple[object, ...]:
        return _moved, (self.tensor, self.device)


def _moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return tensor.to(device)


def copy_values(snapshot: StateSnapshot) -> Copies:
    copier, copies = _Copier(), Copies()
    for place, reference in snapshot.references.items():
        with contextlib.suppress(_NotCopied, RecursionError):
            is_generator = role_of(reference.value) == GENERATOR
            copies[place] = get_state(reference.value) if is_generator else copier.copy(reference.value)
    return copies


def _file_of(folder: str, rank: int) -> str:
    return os.path.join(folder, f"values-{rank}")


def store(copies: Copies, folder: str, rank: int) -> None:
    with open(_file_of(folder, rank), "wb") as file:
        pickle.dump(copies, file)


def transplant(snapshot: StateSnapshot, places: list[list[str]], folder: str, rank: int) -> None:
    # The probe wrote this file itself, in a private folder.
    with open(_file_of(folder, rank), "rb") as file:
        copies = pickle.load(file)
    counts = []
    for holder, path, fresh_holder, fresh_path, how in places:
        if reference := snapshot.references.get((holder, path)):
            own = reference.value
            fresh = copies.get((fresh_holder, fresh_path), own)
            new = distorted(own, fresh) if how == FAR_VALUE else fresh
            if new is not own and replace(reference, new) and how == FAR_VALUE and type(own) is type(fresh) is int:
                counts.append((reference, fresh - own))
    if counts:
        _keep_distorted(counts)


def _keep_distorted(counts: list[tuple[Reference, int]]) -> None:
    """A `for` loop sets its variable anew, so each count is distorted again before each line of the user's."""

    def trace(frame: types.FrameType, event: str, _: object) -> Any:
        for reference, gap in counts:
            table, key = _table_of(reference, frame)
            if type(table.get(key)) is int:
                table[key] = distorted_count(table[key], gap)
        return trace

    sys.settrace(lambda frame, *_: trace if is_users(frame.f_code.co_filename) else None)
    for frame in frames():
        if is_users(frame.f_code.co_filename):
            frame.f_trace = trace


def _table_of(reference: Reference, frame: types.FrameType) -> tuple[Any, Any]:
    """What a trace function writes to f_locals reaches the frame."""
    owner = reference.owner
    if not isinstance(owner, Slot):
        is_plain = hasattr(owner, "__dict__") and not isinstance(owner, type)
        return owner if isinstance(owner, dict) else vars(owner) if is_plain else {}, reference.key
    if owner.function:
        return frame.f_locals if frame.f_code.co_name == owner.function else {}, owner.key
    module, _, name = str(owner.key).rpartition(".")
    return vars(sys.modules[module or "__main__"]), name


def replace(reference: Reference, new: Any) -> bool:
    """False where it stays as it is, as a tuple's item does. A frozen configuration may raise anything."""
    try:
        _put(reference, new)
    except Exception:
        return False
    return True


def _put(reference: Reference, new: Any) -> None:
    old, owner = reference.value, reference.owner
    if role_of(old) == GENERATOR:
        set_state(old, new)
    elif is_tensor(old) and is_tensor(new) and old.shape == new.shape and old.is_leaf:
        old.data = new
    elif type(old) is type(new) and isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict) and isinstance(new, dict):
        # In this order, so that one which refuses has lost nothing.
        old.update(new)
        old.clear()
        old.update(new)
    elif isinstance(owner, Slot):
        _set_variable(owner, new)
    elif isinstance(owner, types.CellType):
        owner.cell_contents = new
    elif isinstance(owner, dict | list | deque):
        owner[reference.key] = new
    elif isinstance(owner, type):
        setattr(owner, reference.key, new)
    else:
        object.__setattr__(owner, reference.key, new)


def _set_variable(slot: Slot, new: object) -> None:
    if not slot.function:
        module, _, name = str(slot.key).rpartition(".")
        setattr(sys.modules[module or "__main__"], name, new)
        return
    for frame in frames():
        if frame.f_code.co_name == slot.function and frame.f_locals.get(str(slot.key), new) is slot.value:
            frame.f_locals[str(slot.key)] = new
            # Before Python 3.13, f_locals is a copy.
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
