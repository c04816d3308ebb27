"""Pairing a live optimizer's parameters with the saved ones, and saying how the two differ."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ....base.dtypes import is_floating
from ....base.text import counted, listing
from ...formats.sections.pairing import distinct_weights
from ...index import SavedTensor, Section
from ...keys import is_running_statistic, unwrapped
from ...live.outside_parameters import OUTSIDE_PARAMETERS_KEY, key_of
from ...optimizer_kinds import PARAMETER_SHAPED_KEYS, saved_names
from ...tree import named_children
from ..job import Job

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


def pair_parameters(job: Job, optimizer: Any, saved: dict[str, Any], section: Section) -> Pairing:
    live, theirs = _live_slots(job, optimizer), _saved_slots(job, saved, section)
    same_sizes = [len(group["params"]) for group in optimizer.param_groups] == [
        len(group["params"]) for group in saved["param_groups"]
    ]
    in_place = dict(zip(live, theirs, strict=False))
    pairs = by_name(live, theirs)
    known = {slot.name for slot in live if slot.name}
    if known:
        known |= set(map(unwrapped, job.parameter_names.values()))
    if known.isdisjoint(slot.name for slot in theirs):
        # With no name in common the model was renamed as a whole, or one side has none.
        for slot in theirs:
            slot.name = None
    has_names = any(slot.name for slot in theirs)
    stayed = same_sizes and all(in_place[ours] is other for ours, other in pairs.items())
    if stayed and not _has_shifted(job, in_place, known):
        return Pairing(live, theirs, in_place, is_unchanged=True)
    weights, used_order = _saved_weights(job), False
    if not has_names and any(slot.name in weights for slot in live):
        used_order = name_from_weights(theirs, live, weights)
        pairs = by_name(live, theirs)
    pairing = Pairing(live, theirs, pairs, False, used_order)
    pairs |= by_lone_shape(pairing.gained, pairing.lost, _rivals(job, pairing, weights))
    # Within a group only saved names may change the order. Without them, that is a misfit as it is to torch.
    pairing.is_unchanged = (
        has_names and same_sizes and len(pairs) == len(live) and all(a.group == b.group for a, b in pairs.items())
    )
    return pairing


def _has_shifted(job: Job, in_place: Pairs, live_names: set[str]) -> bool:
    """Whether groups of unchanged sizes hold other parameters than they did. A layer that was only resized does not."""
    for ours, theirs in in_place.items():
        # A strict load takes a name that the model no longer has for an old name of the same parameter.
        is_another = theirs.name in live_names or not job.strict
        if ours.name and theirs.name and ours.name != theirs.name and is_another:
            return True
    if job.strict:
        return False
    misfits = {ours: theirs for ours, theirs in in_place.items() if theirs.shape not in (None, ours.shape)}
    misfits = {ours: theirs for ours, theirs in misfits.items() if ours.shape is not None and not theirs.name}
    if not misfits:
        return False
    weights = _saved_weights(job)
    if any(ours.name in weights for ours in in_place):
        return any(weights.get(ours.name or "") != theirs.shape for ours, theirs in misfits.items())
    return not {ours.shape for ours in misfits}.isdisjoint(theirs.shape for theirs in misfits.values())


def _rivals(job: Job, pairing: Pairing, weights: dict[str, Shape]) -> set[Shape | None]:
    claimed = {slot.name for pair in pairing.pairs.items() for slot in pair}
    live_weights = {unwrapped(name): _shape_of(job, param) for param, name in job.parameter_names.items()}
    rivals: set[Shape | None] = set()
    for side in (weights, live_weights):
        counts = Counter(shape for name, shape in side.items() if name not in claimed)
        rivals |= {shape for shape, count in counts.items() if count > 1}
    if any(slot.name in weights for slot in pairing.live):
        # A weight that the file's model lacks is new.
        rivals |= {slot.shape for slot in pairing.gained if slot.name and slot.name not in weights}
    return rivals


def _live_slots(job: Job, optimizer: Any) -> list[Slot]:
    slots: list[Slot] = []
    for number, group in enumerate(optimizer.param_groups):
        names = group.get("param_names") or [job.parameter_names.get(param) for param in group["params"]]
        for param, name in zip(group["params"], names, strict=True):
            slots.append(Slot(number, len(slots), _bare(name), _shape_of(job, param)))
    return slots


def _saved_slots(job: Job, saved: dict[str, Any], section: Section) -> list[Slot]:
    recorded = job.index.parameter_names(section)
    outside = named_children(named_children(job.index.root).get(OUTSIDE_PARAMETERS_KEY))
    slots: list[Slot] = []
    for number, group in enumerate(saved["param_groups"]):
        for saved_id, name in zip(group["params"], saved_names(group, number, recorded), strict=True):
            entry = saved["state"].get(saved_id)
            like = [value for key, value in named_children(entry).items() if key in PARAMETER_SHAPED_KEYS]
            like.insert(0, outside.get(key_of(section.key, len(slots))))
            shapes = [tuple(value.shape) for value in like if isinstance(value, SavedTensor | torch.Tensor)]
            slots.append(Slot(number, len(slots), _bare(name), next(iter(shapes), None)))
    return slots


def _saved_weights(job: Job) -> dict[str, Shape]:
    """What may be a parameter in the file's model. Empty where it has several, and this call restores none of them."""
    models = job.index.with_role("model")
    if len(models) > 1:
        models = [section for section in models if section.key == job.result.restored.get("model")]
    weights = {unwrapped(key): value for section in models for key, value in distinct_weights(section).items()}
    return {
        name: value.shape
        for name, value in weights.items()
        if name not in job.buffer_names and not is_running_statistic(name)
        if is_floating(value.dtype) or value.dtype.startswith("complex")
    }


def _bare(name: object) -> str | None:
    return unwrapped(name) if isinstance(name, str) else None


def _shape_of(job: Job, param: torch.Tensor) -> Shape | None:
    """None for a lazy parameter whose weights this call does not restore."""
    return job.lazy_shapes.get(param) if torch.nn.parameter.is_lazy(param) else tuple(param.shape)
