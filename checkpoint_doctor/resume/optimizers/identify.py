"""Which saved parameter each live one is, where position cannot tell. In doubt a parameter stays unpaired."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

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
