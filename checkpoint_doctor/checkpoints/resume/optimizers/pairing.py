"""Pairing a live optimizer's parameters with the saved ones, and saying how the two differ."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ....base.text import counted, listing

Shape = tuple[int, ...]
Key = TypeVar("Key", bound=Hashable)


@dataclass(eq=False)
class Slot:
    """A place in an optimizer's groups, saved or live."""

    group: int
    # Counted through all groups.
    position: int
    # Without the parts that wrappers add. A saved shape is known only from the parameter's state.
    name: str | None
    shape: Shape | None


Pairs = dict[Slot, Slot]


def by_name(live: list[Slot], saved: list[Slot]) -> Pairs:
    """Two modules can each have a `weight`. Such a name identifies nothing."""
    ours, theirs = (_only_ones((slot.name, slot) for slot in side if slot.name) for side in (live, saved))
    return {slot: theirs[name] for name, slot in ours.items() if name in theirs}


def name_from_weights(saved: list[Slot], live: list[Slot], weights: dict[str, Shape]) -> bool:
    """Names saved slots after the file's `weights`, which are in the model's order. True if it went by that order."""
    in_file, in_optimizer = Counter(weights.values()), Counter(slot.shape for slot in saved)
    alone = {shape: name for name, shape in weights.items() if in_file[shape] == 1}
    for slot in saved:
        if slot.shape in alone and in_optimizer[slot.shape] == 1:
            slot.name = alone[slot.shape]
    if not _lists_in_model_order(live, weights):
        return False
    groups: dict[int, list[Slot]] = defaultdict(list)
    for slot in saved:
        groups[slot.group].append(slot)
    used_order = False
    for group in groups.values():
        for slot, name in _in_model_order(group, weights, in_file, in_optimizer).items():
            used_order |= slot.name is None
            slot.name = name
    return used_order


def _in_model_order(
    group: list[Slot], weights: dict[str, Shape], in_file: Counter[Shape], in_optimizer: Counter[Shape | None]
) -> dict[Slot, str]:
    """Where a group has every weight of several shapes, and those shapes come in just the model's sequence."""
    slots, names = group, list(weights)
    if len(group) != len(weights):
        counts = Counter(slot.shape for slot in group)
        whole = {shape for shape in in_file if counts[shape] == in_file[shape] == in_optimizer[shape]}
        slots = [slot for slot in group if slot.shape in whole]
        names = [name for name, shape in weights.items() if shape in whole]

    def fits(order: list[str]) -> bool:
        return all(slot.shape in (None, weights[name]) for slot, name in zip(slots, order, strict=True))

    # A run of one shape fits any order, and some scripts sort their parameters by name.
    has_sequence = len({slot.shape for slot in slots} - {None}) > 1
    if not has_sequence or not fits(names) or (sorted(names) != names and fits(sorted(names))):
        return {}
    return dict(zip(slots, names, strict=True))


def _lists_in_model_order(live: list[Slot], weights: dict[str, Shape]) -> bool:
    """A script that now lists parameters of one shape in an order of its own may have done so when it saved."""
    places = {name: place for place, name in enumerate(weights)}
    last: dict[tuple[int, Shape], int] = {}
    for slot in live:
        if slot.name in places:
            kind = slot.group, weights[slot.name]
            if last.get(kind, -1) > places[slot.name]:
                return False
            last[kind] = places[slot.name]
    return True


def by_lone_shape(live: list[Slot], saved: list[Slot], rivals: set[Shape | None]) -> Pairs:
    """For those left over. `rivals` are the shapes of other weights, saved or live, that either one could be."""
    ours, theirs = (_only_ones((slot.shape, slot) for slot in side) for side in (live, saved))
    return {
        slot: theirs[shape]
        for shape, slot in ours.items()
        if shape is not None and shape in theirs and shape not in rivals and not (slot.name and theirs[shape].name)
    }


def _only_ones(keyed: Iterable[tuple[Key, Slot]]) -> dict[Key, Slot]:
    found: dict[Key, list[Slot]] = defaultdict(list)
    for key, slot in keyed:
        found[key].append(slot)
    return {key: slots[0] for key, slots in found.items() if len(slots) == 1}


@dataclass
class Pairing:
    live: list[Slot]
    saved: list[Slot]
    pairs: Pairs
    # Whether every group has the parameters that it had when saved.
    is_unchanged: bool
    # Whether some were told apart by the order of the file's model.
    used_order: bool = False

    @property
    def gained(self) -> list[Slot]:
        return [slot for slot in self.live if slot not in self.pairs]

    @property
    def lost(self) -> list[Slot]:
        paired = set(self.pairs.values())
        return [slot for slot in self.saved if slot not in paired]

    def origins(self, count: int) -> list[int | None]:
        """For each live group, the saved group that it still is. None for one that is new, split off or merged."""
        if self.is_unchanged:
            return list(range(count))
        links = {(ours.group, theirs.group) for ours, theirs in self.pairs.items()}
        gained, lost = self.gained, self.lost
        links |= _possible_links(gained, lost) | {(ours, theirs) for theirs, ours in _possible_links(lost, gained)}
        sources, targets = Counter(ours for ours, _ in links), Counter(theirs for _, theirs in links)
        same = {ours: theirs for ours, theirs in links if sources[ours] == targets[theirs] == 1}
        return [same.get(number) for number in range(count)]

    def describe(self) -> list[str]:
        parts = []
        if moved := [(ours, theirs) for ours, theirs in self.pairs.items() if ours.group != theirs.group]:
            texts = (f"{label(ours)} from group {theirs.group} to {ours.group}" for ours, theirs in moved)
            parts.append(f"moved: {listing(texts, 3)}")
        for side, slots in (("here", self.gained), ("in the file", self.lost)):
            if slots:
                texts = (f"{label(slot)} in group {slot.group}" for slot in slots)
                parts.append(f"{counted(len(slots), 'parameter')} with no match {side}: {listing(texts, 3)}")
        return parts


def _possible_links(slots: list[Slot], others: list[Slot]) -> set[tuple[int, int]]:
    """Unpaired parameters of one shape may be the same ones, unless both have names. Two groups show a doubt."""
    groups: dict[tuple[Shape | None, bool], set[int]] = defaultdict(set)
    for other in others:
        if len(found := groups[other.shape, bool(other.name)]) < 2:
            found.add(other.group)
    return {
        (slot.group, group)
        for slot in slots
        for is_named in ((False,) if slot.name else (False, True))
        for group in groups[slot.shape, is_named]
    }


def label(slot: Slot) -> str:
    return slot.name or f"parameter {slot.position}"


@dataclass
class StateMatch:
    pairing: Pairing = field(default_factory=lambda: Pairing([], [], {}, is_unchanged=True))
    # For each live group, the saved one whose settings it gets, if any.
    origins: list[int | None] = field(default_factory=list)
    # Where each live parameter was in the saved groups, counted through all of them.
    saved_positions: dict[torch.Tensor, int] = field(default_factory=dict)
    # The saved groups, with `params` and `param_names` in the live order.
    groups: list[dict[str, Any]] = field(default_factory=list)
    # In the live order: each parameter's name, group and saved state.
    entries: dict[torch.Tensor, tuple[str, dict[str, Any], Any]] = field(default_factory=dict)
    # State that belongs to no parameter.
    loose: dict[object, object] = field(default_factory=dict)
    # The keys of those entries of `loose` that once were a parameter's.
    orphans: list[object] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    # The names of the parameters with saved state, and of those without.
    restored: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
