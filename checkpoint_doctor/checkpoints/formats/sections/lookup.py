"""Finding a part of a checkpoint by the key that a caller gave."""

from collections import OrderedDict
from typing import Any

from ...index import Index, KeyPath, Placeholder, Role, Section, key_text
from ...keys import unwrapped
from ...tree import named_children
from .state_dicts import is_module, module_state


def section_at(index: Index, key: str, role: Role) -> Section | None:
    """A key is a dotted path. It may go on into a state dict: `state_dict.encoder` is the keys under `encoder.`."""
    for section in index.sections:
        if section.key == key:
            if section.role != "other":
                return section
            return Section(role, section.path, section.node, _state(section.node))
    for section in index.with_role("model", "ema"):
        inside = f"{section.key}.".lstrip(".")
        if key.startswith(inside) and (part := _under_prefix(section.state, f"{key.removeprefix(inside)}.")):
            return Section(section.role, (*section.path, key.removeprefix(inside)), section.node, part)
    found = _descend(index.root, key, ())
    return Section(role, found[0], found[1], _state(found[1])) if found else None


def _state(node: object) -> Any:
    if is_module(node):
        return module_state(node)
    if isinstance(node, Placeholder):
        return named_children(node)
    return node


def _under_prefix(state: dict[Any, Any], prefix: str) -> OrderedDict[str, Any]:
    bare = {unwrapped(key): value for key, value in state.items() if isinstance(key, str)}
    part = OrderedDict((key.removeprefix(prefix), value) for key, value in bare.items() if key.startswith(prefix))
    if isinstance(metadata := getattr(state, "_metadata", None), dict):
        names = {unwrapped(f"{name}."): value for name, value in metadata.items()}
        vars(part)["_metadata"] = {
            name.removeprefix(prefix).rstrip("."): value for name, value in names.items() if name.startswith(prefix)
        }
    return part


def _descend(node: object, key: str, path: KeyPath) -> tuple[KeyPath, Any] | None:
    # A name may hold dots of its own, so each child is tried as a prefix.
    for name, value in named_children(node).items():
        text = key_text(name)
        if text == key:
            return (*path, name), value
        if key.startswith(f"{text}.") and (found := _descend(value, key[len(text) + 1 :], (*path, name))):
            return found
    return None
