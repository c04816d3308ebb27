"""The references that an object holds, read from its dict, slots or items so that none of its code runs."""

import contextlib
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .places import is_users

_LONG = 2_000
SCALARS = frozenset(
    {
        str,
        bytes,
        int,
        float,
        bool,
        complex,
        type(None),
        range,
        types.BuiltinFunctionType,
        types.CodeType,
        torch.dtype,
        torch.device,
    }
)
_SEQUENCES = (list, tuple, deque, set, frozenset)
# Large, and never holders.
SKIPPED_PACKAGES = (
    "logging",
    "threading",
    "multiprocessing",
    "rich",
    "tqdm",
    "importlib",
    "_frozen_importlib",
    "torch._dynamo",
    "torch.fx",
    "torch._inductor",
    "sympy",
    "_ckpt_doctor_probe",
)


@functools.lru_cache(maxsize=4096)
def _layout(cls: type) -> tuple[bool, list[Any]] | None:
    """Whether instances have a dict, and their slots. None for a class that is not searched."""
    if issubclass(cls, types.ModuleType | types.FrameType) or str(cls.__module__).startswith(SKIPPED_PACKAGES):
        return None
    slots = [
        item
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for item in vars(base).values()
        if type(item) is types.MemberDescriptorType
    ]
    return bool(cls.__dictoffset__), slots


def _is_flat(items: Iterable[Any]) -> bool:
    """A long container whose first entries hold nothing is data, such as a list of file names."""
    return all(
        type(item) in SCALARS or (type(item) is tuple and all(type(part) in SCALARS for part in item))
        for item in itertools.islice(items, 20)
    )


def members(value: Any) -> Iterator[tuple[Any, str, Any, Any]]:
    """(key, kind, value, table) for each reference that a value holds."""
    cls: type = type(value)
    layout = _layout(cls)
    if layout is None:
        return
    if issubclass(cls, dict):
        # The base class's view: a subclass may compute or place its values when asked.
        if dict.__len__(value) < _LONG or not _is_flat(dict.values(value)):
            yield from ((key, "item", item, value) for key, item in list(dict.items(value)))
    elif base := next((base for base in _SEQUENCES if issubclass(cls, base)), None):
        if base.__len__(value) < _LONG or not _is_flat(base.__iter__(value)):
            yield from (
                (at, "item", item, value if base is list else None)
                for at, item in enumerate(list(base.__iter__(value)))
            )
    elif cls is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, "attribute", cell.cell_contents, None
        return
    elif cls is functools.partial:
        yield from ((name, "attribute", getattr(value, name), None) for name in ("args", "keywords"))
    elif issubclass(cls, type):
        if is_users(getattr(sys.modules.get(value.__module__), "__file__", None) or "-packages"):
            yield from (
                (name, "attribute", item, None) for name, item in vars(value).items() if not name.startswith("__")
            )
        return
    has_dict, slots = layout
    with contextlib.suppress(AttributeError, TypeError):
        table = object.__getattribute__(value, "__dict__") if has_dict else {}
        yield from ((name, "attribute", item, table) for name, item in list(table.items()))
    for slot in slots:
        with contextlib.suppress(AttributeError):
            yield slot.__name__, "attribute", slot.__get__(value), None
