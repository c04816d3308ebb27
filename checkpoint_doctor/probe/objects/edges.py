"""The references that an object holds, read from its dict, slots or items so that none of its code runs."""

import contextlib
import functools
import gc
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch

from ...checkpoints.tree import PLAIN_TYPES
from ...recording.places import is_users
from .. import budgets

SCALARS = PLAIN_TYPES | {
    complex,
    range,
    types.BuiltinFunctionType,
    types.CodeType,
    types.ModuleType,
    torch.dtype,
    torch.device,
}
SEQUENCES = (list, tuple, deque, set, frozenset)
_PLAIN_TABLES = frozenset({dict, OrderedDict, set})
# Large, and never holders.
_SKIPPED_PACKAGES = (
    "logging.",
    "threading.",
    "multiprocessing.",
    "rich.",
    "tqdm.",
    "typing.",
    "importlib.",
    "_frozen_importlib.",
    "_frozen_importlib_external.",
    "torch._ops.",
    "torch._dynamo.",
    "torch.fx.",
    "torch._inductor.",
    "sympy.",
    "_ckpt_doctor_probe.",
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

ITEM, ATTRIBUTE = "item", "attribute"
# The key, its kind, and the value.
Edge = tuple[object, str, object]
# The key of an item that has none: one inside an iterator, a generator or a cache that is written in C.
INSIDE = object()


class _Layout(NamedTuple):
    # Held, so that no other class can take its id.
    cls: type
    # The built-in container that the class extends.
    base: Any
    read_dict: Callable[[object], Any] | None
    slots: list[types.MemberDescriptorType]
    # Only the garbage collector can list its references.
    is_opaque: bool
    is_skipped: bool


# By each class's id. A metaclass may define equality, as that of a tensor which waits under `run` does.
_layouts: dict[int, _Layout] = {}


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    # Not isinstance, which asks a proxy for its __class__.
    return issubclass(type(value), torch.Tensor)


def is_bare_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Most of what a search meets is a tensor with no attributes."""
    return (type(value) is torch.Tensor or type(value) is torch.nn.Parameter) and not vars(value)


def is_skipped(module_name: str) -> bool:
    return f"{module_name}.".startswith(_SKIPPED_PACKAGES)


def is_users_class(cls: type) -> bool:
    return is_users(_own_dict(sys.modules.get(str(cls.__module__))).get("__file__") or "")


def _layout_of(value: object) -> _Layout:
    return _layouts.get(id(type(value))) or _new_layout(type(value))


def _new_layout(cls: Any) -> _Layout:
    tables = [vars(part) for part in cls.__mro__]
    slots = [
        item
        for table in tables
        if "__slots__" in table
        for item in table.values()
        if type(item) is types.MemberDescriptorType
    ]
    # Python's own descriptor. A proxy's class may put a property in its place.
    built_in = (types.GetSetDescriptorType, types.MemberDescriptorType)
    read_dict = next((table["__dict__"].__get__ for table in tables if type(table.get("__dict__")) in built_in), None)
    base = next((base for base in (dict, *SEQUENCES) if issubclass(cls, base)), None)
    in_c = any(part.__flags__ & _IMMUTABLE_TYPE or not part.__flags__ & _HEAP_TYPE for part in cls.__mro__[:-1])
    hides_dict = bool(cls.__dictoffset__) and read_dict is None
    is_opaque = (in_c or hides_dict) and not base and not issubclass(cls, torch._C.TensorBase)
    skipped = issubclass(cls, types.ModuleType) or is_skipped(cls.__module__)
    if len(_layouts) >= budgets.CACHED_LAYOUTS:
        _layouts.clear()
    return _layouts.setdefault(id(cls), _Layout(cls, base, read_dict, slots, is_opaque, skipped))


def container_base(value: object) -> Any:
    """The built-in container that it is or extends, or None. That class's methods run none of a subclass's code."""
    return _layout_of(value).base


def length_of(value: object) -> int:
    """Zero for what is no container."""
    base = _layout_of(value).base
    return int(base.__len__(value)) if base else 0


def items_of(container: Any, most: int) -> list[tuple[Any, Any]]:
    """Keys and values, evenly spaced. By the base class's view: a subclass may compute, draw or place its values."""
    base = _layout_of(container).base
    if base is None:
        return []
    length = base.__len__(container)
    end = length if base in (list, tuple) else min(length, budgets.READ_ITEMS)
    stride = max(1, -(-end // most))
    # Each is copied in one call, since another thread may change the container.
    if base is dict:
        return list(itertools.islice(base.items(container), 0, end, stride))
    if base in (list, tuple):
        values = base.__getitem__(container, slice(0, end, stride))
    else:
        values = list(itertools.islice(base.__iter__(container), 0, end, stride))
    return list(zip(itertools.count(0, stride), values))


def _own_dict(value: object) -> Any:
    read_dict = _layout_of(value).read_dict
    try:
        return read_dict(value) if read_dict else {}
    except (AttributeError, TypeError):
        return {}


def attributes_of(value: object) -> dict[str, Any]:
    """A copy of its dict, with its slots."""
    table = _own_dict(value)
    if type(table) in (dict, types.MappingProxyType):
        attributes: dict[str, Any] = table.copy()
    else:
        attributes = dict(items_of(table, budgets.READ_ITEMS))
    for slot in _layout_of(value).slots:
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


def closure_of(function: types.FunctionType) -> list[tuple[str, types.CellType, object]]:
    """Each variable that has a value, with its cell."""
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found.append((name, cell, cell.cell_contents))
    return found


def edges(value: Any, most_items: int = budgets.READ_ITEMS, with_scalars: bool = False) -> list[Edge]:
    """The references that a value holds. Beyond `most_items`, items are sampled.

    Without `with_scalars`, those that cannot lead to a tensor are left out.
    """
    cls: Any = type(value)
    layout = _layout_of(value)
    if layout.is_skipped:
        return []
    items: list[tuple[object, object]] = []
    attributes: list[tuple[object, object]] = []
    if issubclass(cls, type):
        if is_users_class(value):
            attributes = [(key, item) for key, item in attributes_of(value).items() if not key.startswith("__")]
    elif layout.read_dict or layout.slots:
        attributes = list(attributes_of(value).items())
    if layout.base:
        items = items_of(value, most_items)
    elif cls is types.FunctionType:
        attributes[:0] = _variables_of(value)
    elif cls is types.MethodType:
        attributes = [("__self__", value.__self__), ("__func__", value.__func__)]
    elif cls is functools.partial:
        attributes[:0] = [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    elif layout.is_opaque and not issubclass(cls, type):
        items = _unnamed_items(value, attributes, most_items)
    found = _as_edges(items, ITEM, with_scalars) if items else []
    return found + _as_edges(attributes, ATTRIBUTE, with_scalars) if attributes else found


def _as_edges(pairs: list[tuple[object, object]], kind: str, with_scalars: bool) -> list[Edge]:
    # Every module has a dozen empty tables of hooks.
    return [
        (key, kind, item)
        for key, item in pairs
        if with_scalars or ((cls := type(item)) not in SCALARS and (cls not in _PLAIN_TABLES or item))
    ]


def _variables_of(function: types.FunctionType) -> list[tuple[object, object]]:
    """Its arguments' defaults, and its closure."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    closure = [(name, value) for name, _, value in closure_of(function)]
    return [*defaults, *(function.__kwdefaults__ or {}).items(), *closure]


def _unnamed_items(value: object, attributes: list[tuple[object, object]], most: int) -> list[tuple[object, object]]:
    named = {id(_own_dict(value)), *(id(item) for _, item in attributes)}
    held = [item for _, item in items_of(gc.get_referents(value), most)]
    return [(INSIDE, item) for item in held if id(item) not in named and not _is_definition(item)]


def _is_definition(value: object) -> bool:
    """A class, or a module's globals, which every generator and frame refers to."""
    return issubclass(type(value), type) or (type(value) is dict and "__name__" in value and "__spec__" in value)
