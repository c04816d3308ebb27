"""A tree's tensors and values. A shared node is listed under each of its names."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..core.index import KeyPath, SavedTensor, dotted
from ..core.tree import named_children
from ..formats import limits

# A node that is shared at many levels has exponentially many names.
_MOST_NAMES = 4 * limits.TENSORS


def leaves(root: object) -> dict[str, Any]:
    """By their dotted names. Keys such as 0 and "0" are spelled alike, so later ones are numbered."""
    found: dict[str, Any] = {}
    uses: Counter[str] = Counter()
    for path, leaf in leaves_by_path(root):
        name = spelled = dotted(tuple(f"({dotted(key)})" if isinstance(key, tuple) else key for key in path))
        while name in found:
            uses[spelled] += 1
            name = f"{spelled} #{uses[spelled] + 1}"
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
