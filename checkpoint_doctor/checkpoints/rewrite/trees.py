"""Listing an index's leaves, and copying its tree with parts replaced or left out. The index is never changed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..formats import limits
from ..index import Index, KeyPath, Placeholder, SavedTensor, Section, dotted
from ..tree import as_mapping, leaves_by_path, named_children, rebuilt

# A node that is shared at many levels has exponentially many names.
_MOST_NAMES = 4 * limits.TENSORS
# In the place of a value that is left out.
ABSENT: Any = object()


def leaves(root: object) -> dict[str, Any]:
    """By their dotted names. Keys such as 0 and "0" are spelled alike, so later ones are numbered."""
    found: dict[str, Any] = {}
    uses: Counter[str] = Counter()
    for path, leaf in values_by_path(root):
        name = spelled = dotted(tuple(f"({dotted(key)})" if isinstance(key, tuple) else key for key in path))
        while name in found:
            uses[spelled] += 1
            name = f"{spelled} #{uses[spelled] + 1}"
        found[name] = leaf
    return found


def values_by_path(root: object) -> Iterator[tuple[KeyPath, Any]]:
    """A list of plain values, such as Adam's betas, is one value."""

    def goes_into(node: object) -> bool:
        if not isinstance(node, list | tuple):
            return True
        return any(isinstance(item, dict | list | tuple | SavedTensor) for item in node)

    return leaves_by_path(root, goes_into, most=_MOST_NAMES)


def edited(node: Any, edits: dict[KeyPath, Any]) -> Any:
    """With a new value, or ABSENT, at each of these paths. A container that loses all that it had goes too."""
    if () in edits or not edits:
        return edits.get((), node)
    inside: dict[Any, dict[KeyPath, Any]] = {}
    for (key, *rest), value in edits.items():
        inside.setdefault(key, {})[tuple(rest)] = value
    children = {key: edited(value, inside.get(key, {})) for key, value in named_children(node).items()}
    kept = {key: value for key, value in children.items() if value is not ABSENT}
    if not kept:
        return ABSENT
    if isinstance(node, list | tuple):
        # The rest keep their positions: a second optimizer must not become the first.
        return type(node)(kept.get(key) for key in children)
    if isinstance(node, Placeholder):
        return replace(node, entries=kept) if node.entries else replace(node, state=kept)
    return rebuilt(node, kept.items())


def with_sections(index: Index, states: dict[Section, Any], more: dict[KeyPath, Any] | None = None) -> Any:
    """The tree with a new state, or ABSENT, for each of these sections, and `more` edits by path."""
    root, edits = index.root, dict(more or {})
    for section, state in states.items():
        if section.path or section.node is root:
            edits[section.path] = state
        else:
            # The weights lie among the other entries at the top.
            rest = [item for item in (as_mapping(root) or {}).items() if item[0] not in section.node]
            root = dict(rest) if state is ABSENT else rebuilt(state, [*state.items(), *rest])
    return edited(root, edits)
