"""Copies of an index's tree with parts replaced or left out. The index itself is never changed."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..core.index import Index, KeyPath, Placeholder, Section
from ..core.tree import as_mapping, named_children

# In the place of a value that is left out.
ABSENT: Any = object()


def rebuilt(like: object, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict of the same kind, with the versions that a state dict keeps in an attribute."""
    if not isinstance(like, OrderedDict):
        return dict(items)
    mapping = OrderedDict(items)
    vars(mapping).update(vars(like))
    return mapping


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
