"""Pairs the objects of two inventories, which need not have found them by the same names."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...recording.state_events import MODULE, OBJECT, VARIABLE, Holder, Value

_WRAPPERS = re.compile(r"\.(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=[.\[]|$)")
_LAST_WORD = re.compile(r"([A-Za-z_]\w*)\W*$")

# The holder's name in the reference inventory, and the path without wrappers.
Key = tuple[str, str]


@dataclass
class Entry:
    holder: Holder
    path: str
    value: Value

    @property
    def name(self) -> str:
        return self.value.known_as or self.holder.name + self.path

    @property
    def last_word(self) -> str:
        """`exp_avg` for `opt.state[w]['exp_avg']`."""
        match = _LAST_WORD.search(self.name)
        return match[1] if match else ""


State = dict[Key, Entry]


def without_wrappers(path: str) -> str:
    return _WRAPPERS.sub("", path)


def state_of(holders: list[Holder], reference: list[Holder]) -> State:
    """Under the names that `reference` has for the same objects."""
    names = pair_names(holders, reference)
    renamed = [(holder.name, names[holder.name]) for holder in holders if holder.role == MODULE]
    renamed = [(old, new) for old, new in renamed if old != new]
    state = {}
    for holder in holders:
        for path, value in (holder.values or {}).items():
            state[names[holder.name], without_wrappers(_with_modules_renamed(path, renamed))] = Entry(
                holder, path, value
            )
    return state


def _with_modules_renamed(path: str, renamed: list[tuple[str, str]]) -> str:
    """An optimizer's state is filed under the names of its parameters."""
    for old, new in renamed:
        if path.startswith((f".state[{old}.", f".state[{old}[")):
            return f".state[{new}" + path.removeprefix(f".state[{old}")
    return path


def pair_names(holders: list[Holder], reference: list[Holder]) -> dict[str, str]:
    names: dict[str, str] = {}
    free = {holder.name: holder for holder in reference}

    def pair_by(marks: Callable[[Holder], Iterable[str]], own_marks: Callable[[Holder], Iterable[str]]) -> None:
        index: dict[tuple[str, str], list[str]] = {}
        for other in free.values():
            for mark in marks(other):
                index.setdefault((_sort_of(other), mark), []).append(other.name)
        for holder in holders:
            if holder.name not in names:
                found = (name for mark in own_marks(holder) for name in index.get((_sort_of(holder), mark), ()))
                if name := next((name for name in found if name in free), None):
                    names[holder.name] = free.pop(name).name

    def through_owner(holder: Holder) -> Iterable[str]:
        for match in re.finditer(r"[.\[]", holder.name):
            if owner := names.get(holder.name[: match.start()]):
                yield without_wrappers(owner + holder.name[match.start() :])

    # The model comes first: a resume may have given it another object's name as well.
    pair_by(_names_if_trained, _names_if_trained)
    pair_by(_own_name, _own_name)
    pair_by(_all_names, _all_names)
    pair_by(_all_names, through_owner)
    pair_by(_class_name, _class_name)
    # The mark keeps an object with no partner from taking the name of another.
    return {holder.name: names.get(holder.name, f"{holder.name} (unpaired)") for holder in holders}


def _sort_of(holder: Holder) -> str:
    return holder.class_name if holder.role == OBJECT else holder.role


def _own_name(holder: Holder) -> list[str]:
    return [holder.name]


def _all_names(holder: Holder) -> list[str]:
    return [without_wrappers(name) for name in (holder.name, *holder.aliases)]


def _names_if_trained(holder: Holder) -> list[str]:
    return _all_names(holder) if any(value.stepped for value in (holder.values or {}).values()) else []


def _class_name(holder: Holder) -> list[str]:
    """The last resort. Variables, and plain objects such as functions, are too much alike for it."""
    return [] if holder.role in (VARIABLE, OBJECT) else [holder.class_name]
