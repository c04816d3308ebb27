"""A tree's tensors and values. A shared node is listed under each of its names."""

from collections.abc import Iterator
from typing import Any

from ..core.errors import UnreadableError
from ..core.index import KeyPath, SavedTensor, dotted
from ..core.tree import named_children
from ..formats import limits

# A node that is shared at many levels has exponentially many names.
_MOST_NAMES = 4 * limits.TENSORS


def leaves(root: object) -> dict[str, Any]:
    """By their dotted names."""
    found: dict[str, Any] = {}
    for path, leaf in leaves_by_path(root):
        if (name := dotted(path)) in found:
            raise UnreadableError(f"two of its entries have the name {name!r}")
        found[name] = leaf
    return found


def leaves_by_path(root: object) -> Iterator[tuple[KeyPath, Any]]:
    """A list of plain values, such as Adam's betas, is one leaf."""
    pending: list[tuple[KeyPath, object, tuple[int, ...]]] = [((), root, ())]
    for _ in range(_MOST_NAMES):
        if not pending:
            return
        path, node, parents = pending.pop()
        children = named_children(node)
        if isinstance(node, list | tuple) and not any(map(_holds_more, node)):
            children = {}
        if not children:
            yield path, node
        elif id(node) not in parents:
            inside = (*parents, id(node))
            pending += [((*path, key), value, inside) for key, value in reversed(children.items())]
    raise limits.past_limit("named values", _MOST_NAMES)


def _holds_more(node: object) -> bool:
    return isinstance(node, dict | list | tuple | SavedTensor)
