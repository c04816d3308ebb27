"""The references that an object holds, read from its dict, slots or items so that none of its code runs."""

import contextlib
import functools
import gc
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...checkpoints.tree import PLAIN_TYPES
from ...recording.places import is_users

# Of a longer container a search follows only this many items, evenly spaced.
MOST_ITEMS = 8_000
# A dict, a set or a deque cannot be indexed, and is walked only this far.
_MOST_WALKED = 200_000
SCALARS = PLAIN_TYPES | {
    complex,
    range,
    types.BuiltinFunctionType,
    types.CodeType,
    types.ModuleType,
    torch.dtype,
    torch.device,
}
_SEQUENCES = (list, tuple, deque, set, frozenset)
_PLAIN_TABLES = frozenset({dict, OrderedDict, set})
# The key, its kind ("item" or "attribute"), and the value.
Reference = tuple[object, str, object]
# The key of an item that has none: one inside an iterator, a generator or a cache that is written in C.
INSIDE = object()
# Large, and never holders.
SKIPPED_PACKAGES = (
    "logging",
    "threading",
    "multiprocessing",
    "rich",
    "tqdm",
    "typing",
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "torch._ops",
    "torch._dynamo",
    "torch.fx",
    "torch._inductor",
    "sympy",
    "_ckpt_doctor_probe",
)
_SKIPPED_PREFIXES = tuple(f"{package}." for package in SKIPPED_PACKAGES)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


class _Layout(NamedTuple):
    # The built-in container that the class extends.
    base: Any
    has_dict: bool
    slots: list[types.MemberDescriptorType]
    # It keeps references in C, where only the garbage collector can list them.
    is_opaque: bool


def is_skipped(module_name: str) -> bool:
    return f"{module_name}.".startswith(_SKIPPED_PREFIXES)


@functools.lru_cache(maxsize=4096)
def _layout(cls: type) -> _Layout | None:
    """None for a class whose instances are not searched."""
    if issubclass(cls, types.ModuleType) or is_skipped(str(cls.__module__)):
        return None
    slots = [
        item
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for item in vars(base).values()
        if type(item) is types.MemberDescriptorType
    ]
    base = next((base for base in (dict, *_SEQUENCES) if issubclass(cls, base)), None)
    in_c = any(part.__flags__ & _IMMUTABLE_TYPE or not part.__flags__ & _HEAP_TYPE for part in cls.__mro__[:-1])
    return _Layout(base, bool(cls.__dictoffset__), slots, in_c and not base and not issubclass(cls, torch.Tensor))


def length_of(value: object) -> int:
    """Of a built-in container or a subclass of one. Zero for anything else."""
    cls: type = type(value)
    layout = _layout(cls)
    return int(layout.base.__len__(value)) if layout and layout.base else 0


def items_of(container: Any, most: int) -> list[tuple[object, object]]:
    """Keys and values, evenly spaced. By the base class's view: a subclass may compute, draw or place its values."""
    cls: type = type(container)
    layout = _layout(cls)
    if layout is None or layout.base is None:
        return []
    length = layout.base.__len__(container)
    end = length if layout.base in (list, tuple) else min(length, _MOST_WALKED)
    stride = max(1, -(-end // most))
    # Each is copied in one call, since another thread may change the container.
    if layout.base is dict:
        return list(itertools.islice(dict.items(container), 0, end, stride))
    if layout.base in (list, tuple):
        values = layout.base.__getitem__(container, slice(0, end, stride))
    else:
        values = list(itertools.islice(layout.base.__iter__(container), 0, end, stride))
    return list(zip(itertools.count(0, stride), values))


def _worth_following(pairs: Iterable[tuple[object, object]], kind: str) -> list[Reference]:
    # Copied first, since another thread may change it. Every module has a dozen empty tables of hooks.
    return [
        (key, kind, value)
        for key, value in list(pairs)
        if (cls := type(value)) not in SCALARS and (cls not in _PLAIN_TABLES or value)
    ]


def _is_flat(container: object) -> bool:
    """A long container whose entries hold nothing is data, such as a list of file names."""
    return all(
        type(item) in SCALARS or (type(item) is tuple and all(type(part) in SCALARS for part in item))
        for _, item in items_of(container, 20)
    )


def references(value: Any, most_items: int | None = None) -> list[Reference]:
    """The references that a value holds and that could lead to a tensor. Beyond `most_items`, items are sampled."""
    if most_items is None:
        most_items = 1 if length_of(value) > MOST_ITEMS and _is_flat(value) else _MOST_WALKED
    cls: type = type(value)
    layout = _layout(cls)
    if layout is None:
        return []
    if issubclass(cls, type):
        return _class_attributes(value)
    attributes = _attributes(value, layout)
    if layout.base is not None:
        return _worth_following(items_of(value, most_items), "item") + attributes
    if cls is types.FunctionType:
        return _function_variables(value) + attributes
    if cls is types.MethodType:
        return _worth_following([("__self__", value.__self__), ("__func__", value.__func__)], "attribute")
    if cls is functools.partial:
        parts = [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
        return _worth_following(parts, "attribute") + attributes
    if layout.is_opaque:
        return _inside(value, attributes, most_items) + attributes
    return attributes


def _own_dict(value: object) -> dict[object, object]:
    try:
        table = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return table if isinstance(table, dict) else {}


def _attributes(value: object, layout: _Layout) -> list[Reference]:
    found = _worth_following(dict.items(_own_dict(value)), "attribute") if layout.has_dict else []
    for slot in layout.slots:
        with contextlib.suppress(AttributeError):
            found += _worth_following([(slot.__name__, slot.__get__(value))], "attribute")
    return found


def _class_attributes(cls: type) -> list[Reference]:
    module = sys.modules.get(str(cls.__module__))
    if not is_users(_own_dict(module).get("__file__") or ""):
        return []
    return _worth_following((pair for pair in vars(cls).items() if not pair[0].startswith("__")), "attribute")


def _function_variables(function: types.FunctionType) -> list[Reference]:
    """Those of its closure, and its arguments' defaults."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    variables: list[tuple[object, object]] = list(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    variables += (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            variables.append((name, cell.cell_contents))
    return _worth_following(variables, "attribute")


def _inside(value: object, attributes: list[Reference], most_items: int) -> list[Reference]:
    named = {id(_own_dict(value)), *(id(attribute) for _, _, attribute in attributes)}
    held = [item for _, item in items_of(gc.get_referents(value), most_items)]
    unnamed = [item for item in held if id(item) not in named and not _is_definition(item)]
    return _worth_following(((INSIDE, item) for item in unnamed), "item")


def _is_definition(value: object) -> bool:
    """A class, or a module's globals, which every generator and frame refers to."""
    return issubclass(type(value), type) or (type(value) is dict and "__name__" in value and "__spec__" in value)
