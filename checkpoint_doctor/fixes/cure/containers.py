"""Walking the plain containers of a checkpoint."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

_CONTAINERS = (dict, OrderedDict, list, tuple, set, frozenset)


def leaves(root: object, subclasses: bool = False) -> Iterator[Any]:
    """Everything in nested containers that is no container itself, keys included.

    Args:
        root: Where to start. It may contain itself.
        subclasses: Whether to look inside a subclass of a container too, such as a named tuple.
    """
    seen: set[int] = set()
    stack: list[Any] = [root]
    while stack:
        value = stack.pop()
        kind = type(value)
        if not (kind in _CONTAINERS or (subclasses and issubclass(kind, _CONTAINERS))):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            inside = list(value)
            if issubclass(kind, dict):
                inside += value.values()
            if kind is OrderedDict:
                inside += vars(value).values()
            stack += reversed(inside)
