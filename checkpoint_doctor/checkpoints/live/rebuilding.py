"""Rebuilds an object from saved attributes, without importing its class and without running any of its code."""

import dataclasses
import enum
import functools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable

import torch

from ..index import Global, Placeholder
from ..tree import PLAIN_TYPES, attributes

_SEARCH_DEPTH = 8
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
_SCALARS = PLAIN_TYPES | {torch.Tensor, torch.nn.Parameter}
_CONTAINERS = (OrderedDict, dict, list, tuple)


def qualified_name(named: object) -> str:
    """A class's or a function's name, as pickle writes it."""
    return f"{getattr(named, '__module__', None)}.{getattr(named, '__qualname__', None)}"


def is_code(value: object) -> bool:
    return isinstance(value, _CODE)


def saved_name(node: object) -> str | None:
    """The class or function that a node stands for. Old pickle protocols write Outer.Inner as a call of getattr."""
    if isinstance(node, Global):
        return node.name
    if isinstance(node, Placeholder) and node.name == "builtins.getattr" and len(node.args) == 2:
        owner, name = saved_name(node.args[0]), node.args[1]
        return f"{owner}.{name}" if owner and isinstance(name, str) else None
    return None


def classes_held_by(roots: Iterable[object]) -> dict[str, type]:
    """The classes of the values in these objects' attributes and containers, by name."""
    classes: dict[str, type] = {}
    seen: dict[int, object] = {}
    level = list(roots)
    for _ in range(_SEARCH_DEPTH):
        inner: list[object] = []
        for value in level:
            if type(value) in _SCALARS or id(value) in seen:
                continue
            seen[id(value)] = value
            cls = value if isinstance(value, type) else type(value)
            classes.setdefault(qualified_name(cls), cls)
            inner += _contents(value)
        level = inner
    return classes


def _contents(value: object) -> list[object]:
    if is_code(value) or isinstance(value, types.ModuleType | enum.Enum):
        return []
    contents = list(own_attributes(value).values())
    if isinstance(value, dict):
        # Through dict itself, so that pending optimizer state stays pending.
        contents += [*dict.keys(value), *dict.values(value)]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        contents += value
    return contents


def own_attributes(value: object) -> dict[str, object]:
    """An object's `__dict__` and slots."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name in _slots(type(value)):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def imported_class(name: str) -> type | None:
    """The class of this name, if the program has already imported it."""
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        found: object = sys.modules.get(".".join(parts[:count]))
        for part in parts[count:]:
            # Not getattr, with which a lazy module would import.
            found = vars(found).get(part) if isinstance(found, types.ModuleType | type) else None
        if isinstance(found, type):
            return found
    return None


def enum_member(cls: type[enum.Enum], value: object) -> enum.Enum:
    """Raises ValueError if the class has no member of this value."""
    if issubclass(cls, enum.Flag) and type(value) is int:
        return cls(value)
    for member in cls:
        if type(member.value) is type(value) and member.value == value:
            return member
    raise ValueError(f"it has no member of the value {value!r}")


def blank_instance(cls: type, args: tuple[object, ...]) -> object:
    """An instance that neither `__new__` nor `__init__` has seen. Raises TypeError if the class needs them."""
    if runs_code_when_rebuilt(cls):
        raise TypeError("it has a __setstate__ or a __del__ of its own")
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        if len(args) != len(cls._fields):
            raise TypeError("its fields differ from the saved ones")
        return tuple.__new__(cls, args)
    if args or issubclass(cls, tuple):
        raise TypeError("it is made from arguments")
    base: type = next((container for container in _CONTAINERS if issubclass(cls, container)), object)
    return base.__new__(cls)  # type: ignore[call-overload]


def runs_code_when_rebuilt(cls: type) -> bool:
    """Whether the class would act on saved attributes by itself, as it is unpickled or deleted."""
    if hasattr(cls, "__del__"):
        return True
    setstate = getattr(cls, "__setstate__", None)
    # Frozen dataclasses with slots get one from Python, which only assigns the fields.
    return setstate is not None and getattr(setstate, "__module__", None) != "dataclasses"


def fill_instance(instance: object, contents: Placeholder) -> None:
    """Raises TypeError if the saved contents do not suit the class."""
    cls = type(instance)
    if isinstance(instance, list):
        list.extend(instance, contents.elements)
    elif isinstance(instance, dict):
        mapping: type[dict[object, object]] = OrderedDict if isinstance(instance, OrderedDict) else dict
        for key, value in contents.entries.items():
            mapping.__setitem__(instance, key, value)
    elif contents.elements or contents.entries:
        raise TypeError("it is no list or dict")

    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    saved = attributes(contents)
    if fields and isinstance(contents.state, list) and len(contents.state) == len(fields):
        saved = dict(zip(fields, contents.state, strict=True))
    elif contents.state and not saved:
        raise TypeError("its saved state is not its attributes")
    slots = _slots(cls)
    for name, value in saved.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            vars(instance)[name] = value
    _fill_new_fields(instance, saved)


def _fill_new_fields(instance: object, saved: dict[str, object]) -> None:
    """A dataclass may have gained fields since it was saved. They get their defaults."""
    if not dataclasses.is_dataclass(instance):
        return
    for field in dataclasses.fields(instance):
        if field.name in saved or not field.init:
            continue
        if field.default is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default_factory())
        else:
            raise TypeError(f"the file lacks its field {field.name}")
