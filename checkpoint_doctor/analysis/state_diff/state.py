"""Compares the resumed run's state with the fresh run's, as the first step after the save begins.

A value that differs is lost if it is training state by its nature. Any other is a suspect, until a trial shows whether
training depends on it.
"""

import re
from dataclasses import dataclass, field

from ...recording import state_events as events
from ...recording.state_events import Value
from ..names import shared_start
from ..training_state import (
    Key,
    NamedValue,
    State,
    TrackedRun,
    differs_in,
    last_shared_states,
    shadow_keys,
    without_items,
)

# First causes first: what is wrong with the set-up, then the state in the order in which a step uses it.
KINDS = (
    "structure",
    "weights",
    "buffers",
    "scaler",
    "optimizer-state",
    "scheduler",
    "optimizer-settings",
    "attribute",
    "rng",
    "data",
)
# How the set-up can differ.
DETACHED, TIES, TRAINABLE, DTYPE, SHAPE = "detached", "ties", "trainable", "dtype", "shape"
OTHER_OPTIMIZER, REWRAPPED, STALE, NOT_STEPPED = "other-optimizer", "wrapped-differently", "stale", "not-stepped"
# Torch's schedulers work these out again, or only warn with them.
_SCHEDULER_SCRATCH = ("_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial", "verbose")
_NUMBER = re.compile(r"-?\d[\d.e+-]*")


@dataclass
class ValuePair:
    key: Key
    fresh: NamedValue
    resumed: NamedValue | None

    @property
    def resumed_value(self) -> Value | None:
        return self.resumed.value if self.resumed else None


@dataclass
class Mismatch:
    """Values of one holder that differ, and that have one fix."""

    kind: str
    pairs: list[ValuePair] = field(default_factory=list)
    # For the kind "structure".
    change: str = ""

    @property
    def holder(self) -> str:
        return self.pairs[0].key[0]

    @property
    def name(self) -> str:
        """The value's own path if it is alone, or else what all the paths have in common."""
        first = self.pairs[0].fresh
        if len(self.pairs) == 1 and self.kind != "scaler":
            return first.name
        if self.kind == "optimizer-state":
            return f"{first.holder.name}.state"
        if self.kind == "optimizer-settings" and len({pair.fresh.last_word for pair in self.pairs}) == 1:
            return first.name
        if self.kind == "attribute" and first.last_word == "training":
            return first.name
        paths = [re.findall(r"\[[^\[\]]*\]|\.?[^.\[]+", pair.fresh.name) for pair in self.pairs]
        # Tensors that are trained outside any module have names of their own, which need share nothing.
        fallback = without_items(first.name) if first.value.known_as else first.holder.name
        return ("" if self.kind == "scaler" else "".join(shared_start(paths))) or fallback


@dataclass
class StateDiff:
    lost: list[Mismatch]
    suspects: list[Mismatch]
    # Numbers that differ, but that training never changes. Most come from the command line.
    constants: list[Mismatch]
    # Of samplers, data sets and loaders.
    positions: list[Mismatch]
    # Those that differ and that the fresh run draws from.
    generators: list[Mismatch]
    # The other generators that differ.
    idle_generators: list[Mismatch]
    # Modules that differ, but that neither run nor change.
    unused: list[Mismatch]


class _StateDiffer:
    def __init__(self, fresh: TrackedRun, resumed: TrackedRun) -> None:
        self.fresh, self.resumed = fresh, resumed
        self.has_updates = bool(fresh.at_update and resumed.at_update)
        self.last = last_shared_states(fresh, resumed)
        self.shadows = shadow_keys(fresh)
        self.resumed_holders = {holder for holder, _ in resumed.first}
        self.in_use = {key[0] for key, entry in (fresh.at_update or fresh.first).items() if _is_in_use(entry)}
        self.rates_differ = any(a.rates != b.rates for a, b in zip(fresh.updates, resumed.updates, strict=False))
        self.groups: dict[tuple[str, ...], Mismatch] = {}

    def diff(self) -> StateDiff:
        for key, entry in self.fresh.first.items():
            if entry.value.kind == "optimizer-settings":
                self._setting(key)
            elif differs_in(key, self.fresh.first, self.resumed.first):
                self._value(ValuePair(key, entry, self.resumed.first.get(key)))
            elif entry.value.kind == "optimizer-state":
                self._state_dtype(key)
        at_update = self.fresh.at_update, self.resumed.at_update
        lost = structure_changes(*(at_update if self.has_updates else (self.fresh.first, self.resumed.first)))
        lost = [item for item in lost if item.holder in self.in_use] + _idle_schedulers(*self.last)
        lost = _without_consequences(lost + self._of("lost"))
        others = ("suspect", "constant", "position", "generator", "idle generator", "unused")
        return StateDiff(lost, *map(self._of, others))

    def _of(self, verdict: str) -> list[Mismatch]:
        found = [group for name, group in self.groups.items() if name[0] == verdict]
        return sorted(found, key=lambda group: KINDS.index(group.kind))

    def _add(self, verdict: str, kind: str, pair: ValuePair, part: str = "") -> None:
        self.groups.setdefault((verdict, kind, pair.key[0], part), Mismatch(kind)).pairs.append(pair)

    def _setting(self, key: Key) -> None:
        """Many scripts set the learning rate just before the update, so that is where settings count."""
        fresh, resumed = self.fresh.first, self.resumed.first
        if self.has_updates:
            fresh, resumed = self.fresh.at_update, self.resumed.at_update
        if key not in resumed or not differs_in(key, fresh, resumed):
            return
        # Only schedulers read this one, and they are compared themselves. Another optimizer's turn may come later.
        is_set_later = self.has_updates and fresh[key].last_word == "lr" and not self.rates_differ
        # The rates that a step shows may be a wrapper's, which no scheduler sets.
        is_set_later &= not differs_in(key, *self.last)
        if fresh[key].last_word != "initial_lr" and not (is_set_later and len(self.fresh.updates) > 1):
            self._add("lost", "optimizer-settings", ValuePair(key, fresh[key], resumed[key]))

    def _state_dtype(self, key: Key) -> None:
        """State may be converted or moved as late as the first update, so the next pass shows what it became."""
        fresh, resumed = self.fresh.after.get(1, {}).get(key), self.resumed.after.get(1, {}).get(key)
        failed = resumed is None and bool(self.resumed.at_failure)
        if failed:
            fresh, resumed = self.fresh.first[key], self.resumed.at_failure.get(key)
        if fresh and resumed and fresh.value.shape:
            is_moved = failed and fresh.value.device != resumed.value.device
            if is_moved or fresh.value.dtype != resumed.value.dtype:
                self._add("lost", "optimizer-state", ValuePair(key, fresh, resumed))

    def _value(self, pair: ValuePair) -> None:
        key, entry = pair.key, pair.fresh
        if entry.value.kind == "rng":
            was_drawn_from = self.fresh.changes_in_stretch(key) or differs_in(key, self.fresh.at_save, self.fresh.first)
            if pair.resumed:
                self._add("generator" if was_drawn_from else "idle generator", "rng", pair)
        elif entry.value.incidental:
            self._incidental(pair)
        elif entry.value.kind == "structure" or not self._lasts_to_update(key):
            return
        elif key[0] not in self.resumed_holders:
            if self.fresh.changes_in_stretch(key):
                self._add("lost", entry.value.kind, pair)
        elif entry.holder.role == events.MODULE and not (key[0] in self.in_use or self.fresh.changes_in_training(key)):
            self._add("unused", "weights", pair)
        else:
            self._add("lost", entry.value.kind, pair)

    def _lasts_to_update(self, key: Key) -> bool:
        """What the step itself puts right before it updates anything was never lost."""
        return not self.has_updates or differs_in(key, self.fresh.at_update, self.resumed.at_update)

    def _incidental(self, pair: ValuePair) -> None:
        key, entry, role = pair.key, pair.fresh, pair.fresh.holder.role
        lasts = differs_in(key, *self.last) and key in self.last[1]
        changes = self.fresh.changes_in_training(key)
        part = "training" if entry.last_word == "training" else without_items(key[1])
        if key in self.shadows and lasts and (pair.resumed or role != events.VARIABLE):
            self._add("lost", "weights", pair, part)
        elif pair.resumed is None:
            return
        elif is_schedule(entry) and self._lasts_to_update(key) and (lasts or self.rates_differ):
            self._add("lost", "scheduler", pair)
        elif entry.holder.class_name.endswith("Scaler") and changes and lasts:
            self._add("lost", "scaler", pair)
        elif entry.value.kind == "buffers" and lasts and len(set(self.fresh.digests_of(key))) > 2:
            self._add("lost", "buffers", pair)
        elif role == events.DATA:
            # A library's private value that the steps leave alone, such as an evaluation's length, is no position.
            if changes and not (entry.is_private and not self.fresh.changes_in_stretch(key)):
                self._add("position", "data", pair, part)
        # A tensor may have been drawn at random.
        elif changes or entry.value.shape or role == events.MODULE:
            self._add("suspect", "buffers" if entry.value.kind == "buffers" else "attribute", pair, part)
        elif _NUMBER.fullmatch(entry.value.digest):
            self._add("constant", "attribute", pair, key[1])


def diff_states(fresh: TrackedRun, resumed: TrackedRun) -> StateDiff:
    return _StateDiffer(fresh, resumed).diff()


def _is_in_use(entry: NamedValue) -> bool:
    return entry.holder.ran or bool(entry.value.stepped) or entry.holder.role == events.OPTIMIZER


def is_schedule(entry: NamedValue) -> bool:
    # A scheduler's count is lost without a trial, since a milestone may come after any step that is compared.
    return entry.value.kind == "scheduler" and not entry.path.removeprefix(".").startswith(_SCHEDULER_SCRATCH)


def structure_changes(fresh: State, resumed: State) -> list[Mismatch]:
    groups: dict[tuple[str, str], Mismatch] = {}
    holders = {holder for holder, _ in resumed}
    added: dict[object, list[NamedValue]] = {}
    for key, entry in resumed.items():
        if entry.value.trainable is not None and key not in fresh:
            added.setdefault(_kept_by_a_wrapper(key, entry), []).append(entry)
    for key, entry in fresh.items():
        if entry.value.trainable is not None and key[0] in holders:
            other = resumed.get(key)
            change = _structure_change(entry.value, other.value if other else None)
            moved = (item for item in added.get(_kept_by_a_wrapper(key, entry), ()) if _is_rewrapped(entry, item))
            if other is None and (other := next(moved, None)):
                change = REWRAPPED
            if change:
                group = groups.setdefault((key[0], change), Mismatch("structure", change=change))
                group.pairs.append(ValuePair(key, entry, other))
    return list(groups.values())


def _kept_by_a_wrapper(key: Key, parameter: NamedValue) -> object:
    """Its holder, its own name, its shape, and the numbers of the layers that it is in."""
    return key[0], parameter.last_word, str(parameter.value.shape), tuple(re.findall(r"\[\d+\]", key[1]))


def _is_rewrapped(one: NamedValue, other: NamedValue) -> bool:
    """Whether one's path is the other's with further names in it."""
    shorter, longer = sorted((re.findall(r"\w+", entry.path) for entry in (one, other)), key=len)
    names = iter(longer)
    return all(name in names for name in shorter)


def _idle_schedulers(fresh: State, resumed: State) -> list[Mismatch]:
    """Those that set the rates of an optimizer which does not step, such as one that was unpickled with them."""
    pairs = [ValuePair(key, entry, resumed.get(key)) for key, entry in fresh.items() if entry.value.drives]
    idle = [pair for pair in pairs if pair.resumed and not pair.resumed.value.drives]
    # The same optimizer may be idle for another reason, as when a scaler skips its steps.
    return [Mismatch("structure", [pair], OTHER_OPTIMIZER) for pair in idle if differs_in(pair.key, fresh, resumed)]


def _structure_change(fresh: Value, resumed: Value | None) -> str | None:
    if resumed is None or fresh.shape != resumed.shape:
        return SHAPE
    if (fresh.tied_to is None) != (resumed.tied_to is None):
        return TIES
    if fresh.trainable != resumed.trainable:
        return TRAINABLE
    if fresh.stepped and fresh.trainable and not resumed.stepped:
        return DETACHED
    return DTYPE if fresh.dtype != resumed.dtype else None


def _without_aliases(lost: list[Mismatch]) -> list[Mismatch]:
    """Several names may lead to one container of tensors."""
    first: dict[object, Mismatch] = {}
    for item in lost:
        is_loose = item.kind == "weights" and item.pairs[0].fresh.value.incidental
        first.setdefault(tuple(pair.fresh.value.digest for pair in item.pairs) if is_loose else id(item), item)
    return list(first.values())


def _without_consequences(lost: list[Mismatch]) -> list[Mismatch]:
    """Leaves out what one fix of another loss would also put right."""
    changed = [pair for item in lost if item.change in (DETACHED, SHAPE, REWRAPPED) for pair in item.pairs]
    changed_keys = {pair.key for item in lost if item.change in (SHAPE, REWRAPPED) for pair in item.pairs}
    their_state = tuple(f".state[{holder}{path}]" for holder, path in (pair.key for pair in changed))
    for item in lost:
        if item.kind != "structure":
            item.pairs = [
                pair for pair in item.pairs if pair.key not in changed_keys and not pair.key[1].startswith(their_state)
            ]
    lost = _without_aliases([item for item in lost if item.pairs])
    empty = {
        item.holder for item in lost if item.kind == "optimizer-state" and not any(pair.resumed for pair in item.pairs)
    }
    schedulers = [item.pairs[0].fresh.holder.name for item in lost if item.kind == "scheduler"]

    def follows(item: Mismatch) -> bool:
        if item.kind == "scheduler":
            return any(item.pairs[0].fresh.holder.name.startswith(f"{outer}.") for outer in schedulers)
        return item.kind == "optimizer-settings" and item.holder in empty

    return [item for item in lost if not follows(item)]
