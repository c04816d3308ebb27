"""The sections that --only names."""

from collections.abc import Sequence
from typing import Any

from ...base.errors import UsageError
from ...base.text import listing
from .. import keys as rank_layout
from ..formats.sections.roles import section_at
from ..index import HEADER_KEY, Index, Section
from ..tree import named_children


def as_names(only: str | Sequence[str] | None) -> list[str]:
    return [only] if isinstance(only, str) else list(only or ())


def chosen_sections(index: Index, names: list[str]) -> list[Section]:
    """A name is a key where the checkpoint has one like it, and otherwise a role."""
    chosen: dict[str, Section] = {}
    for name in names:
        by_key = section_at(index, name, "other") if name else None
        found = [by_key] if by_key else [section for section in index.sections if section.role == name]
        if not found:
            raise UsageError(
                f"it has no section {name!r}. It has: {listing(map(_shown, index.sections), 12) or 'none'}"
            )
        chosen.update({section.key: section for section in found})
    return [section for section in chosen.values() if not any(is_inside(section, other) for other in chosen.values())]


def _shown(section: Section) -> str:
    key = section.key or "the whole file"
    return key if section.role in (key, "other") else f"{key} ({section.role})"


def refuse_own_states(index: Index) -> None:
    """In one file, such state would give every rank of a resume rank 0's."""
    if index.has_own_states:
        keys = [key for key in named_children(index.root[rank_layout.OTHER_RANKS_KEY].get("1")) if key != HEADER_KEY]
        key = listing(keys[:1])
        raise UsageError(
            f"each rank saved its own {listing(keys)}, which cannot be merged into one file. Take one section of one "
            f"rank, with convert --only {key} for rank 0, or --only {rank_layout.OTHER_RANKS_KEY}.1.{key} for rank 1"
        )


def is_inside(inner: Section, outer: Section) -> bool:
    return bool(outer.path) and len(inner.path) > len(outer.path) and inner.path[: len(outer.path)] == outer.path


def content(section: Section) -> Any:
    """A section that is part of a state dict has only its `state`. Any other is taken as it was saved."""
    return section.state if section.role in ("model", "ema") else section.node


def tree_of(index: Index, states: dict[Section, Any]) -> Any:
    """One section is the whole tree. Several keep their keys, and save_checkpoint's header, which describes them."""
    if len(states) == 1:
        return next(iter(states.values()))
    root: dict[Any, Any] = {}
    for section, state in states.items():
        *parents, last = section.path or (section.role,)
        holder = root
        for key in parents:
            holder = holder.setdefault(key, {})
        holder[last] = state
    if index.header:
        root[HEADER_KEY] = header_for(index.header, set(root))
    return root


def header_for(header: dict[str, Any], keys: set[Any]) -> dict[str, Any]:
    """save_checkpoint's header, without what it says of the entries that are gone."""

    def kept(table: Any) -> Any:
        return {key: value for key, value in table.items() if key in keys} if isinstance(table, dict) else table

    trimmed = dict(header)
    for name in ("sections", "parameter_names", rank_layout.WHOLE_STATES, rank_layout.ENTRIES):
        if name in header:
            trimmed[name] = kept(header[name])
    if isinstance(by_rank := header.get(rank_layout.EXTRAS), list):
        trimmed[rank_layout.EXTRAS] = [kept(extras) for extras in by_rank]
    return trimmed
