"""A run's training state at each moment that was recorded, under names by which two runs can be compared."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..checkpoints.keys import WRAPPER_PARTS
from ..recording import state_events as events
from ..recording.reader import Process, Recording
from ..recording.state_events import MODULE, OBJECT, VARIABLE, Holder, Inventory, Save, Stretch, Update, Value
from .values import differs

_ITEMS = re.compile(r"(\[[^\[\]]*\])+$")
_WRAPPERS = re.compile(rf"\.({'|'.join(sorted(WRAPPER_PARTS))})(?=[.\[]|$)")
_LAST_WORD = re.compile(r"([A-Za-z_]\w*)\W*$")

# The holder's name in the reference inventory, and the path without wrappers.
Key = tuple[str, str]


@dataclass
class NamedValue:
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

    @property
    def is_private(self) -> bool:
        """To a library."""
        return not self.holder.is_users and self.path.startswith("._")

    @property
    def is_count(self) -> bool:
        return self.value.digest.isdecimal()

    @property
    def is_list(self) -> bool:
        """Of numbers or texts. A short one is its own digest, and a long one has a checksum."""
        return self.value.shape is None and self.value.digest.startswith(("[", "#"))


State = dict[Key, NamedValue]


@dataclass
class TrackedRun:
    """One process, over the steps after a save or a load, in which its state was recorded."""

    process: Process
    # None for a run that failed before its first pass.
    stretch: Stretch | None
    # The inventory whose names are used: the fresh run's, as the step after its save begins.
    reference: list[Holder]

    def _inventories(self, point: str) -> list[Inventory]:
        return inventories(self.process, self.stretch, point)

    def _last_state(self, found: list[Inventory]) -> State:
        return state_of(found[-1].holders, self.reference) if found else {}

    @functools.cached_property
    def at_start(self) -> State:
        return self._last_state([item for item in self.process.all(Inventory) if item.point == events.START])

    @functools.cached_property
    def at_save(self) -> State:
        return self._last_state(self._inventories(events.SAVE))

    @functools.cached_property
    def at_failure(self) -> State:
        return self._last_state([item for item in self.process.all(Inventory) if item.point == events.FAILURE])

    @functools.cached_property
    def at_update(self) -> State:
        """Other frames are running then, so an object may have been found by a roundabout name."""
        holders = {holder.name: holder for holder in self.reference}
        state = self._last_state(self._inventories(events.UPDATE))
        for (name, _), entry in state.items():
            if name in holders and name != entry.holder.name:
                entry.holder = dataclasses.replace(entry.holder, name=name)
        return state

    @functools.cached_property
    def after(self) -> dict[int, State]:
        """The state as a pass begins, by the number of updates before it."""
        latest = {item.updates: item for item in self._inventories(events.FORWARD)}
        return {updates: state_of(item.holders, self.reference) for updates, item in latest.items()}

    @property
    def steps_done(self) -> int:
        """Before the first of these steps."""
        return self.stretch.steps_done if self.stretch else 0

    @property
    def first(self) -> State:
        return self.after.get(0, {})

    @property
    def last(self) -> State:
        return self.after.get(max(self.after, default=0), {})

    @property
    def steps(self) -> int:
        """Of the optimizer that took most."""
        return max((update.step for update in self.updates), default=0)

    @functools.cached_property
    def updates(self) -> list[Update]:
        return [item for item in self.process.all(Update) if self.stretch and item.stretch == self.stretch.number]

    @property
    def save(self) -> Save | None:
        return next(
            (item for item in self.process.all(Save) if self.stretch and item.stretch == self.stretch.number), None
        )

    @property
    def is_complete(self) -> bool:
        return all(item.complete for item in self._inventories(events.FORWARD))

    def digests_of(self, key: Key) -> list[str | None]:
        """Through the stretch."""
        return [state[key].value.digest if key in state else None for state in self.after.values()]

    def changes_in_stretch(self, key: Key) -> bool:
        return len(set(self.digests_of(key))) > 1

    def changes_every_step(self, key: Key) -> bool:
        return len(set(self.digests_of(key))) > self.steps

    def changes_in_training(self, key: Key) -> bool:
        states = [state for state in (self.at_start, *self.after.values()) if state]
        return len({state[key].value.digest if key in state else None for state in states}) > 1

    def is_constant(self, key: Key) -> bool:
        return key in self.at_start and not self.changes_in_training(key)


def inventories(process: Process, stretch: Stretch | None, point: str) -> list[Inventory]:
    return [
        item for item in process.all(Inventory) if stretch and (item.stretch, item.point) == (stretch.number, point)
    ]


def track(process: Process, stretch: Stretch) -> TrackedRun:
    """Under its own names."""
    found = [item for item in inventories(process, stretch, events.FORWARD) if not item.updates]
    found = found or inventories(process, stretch, events.SAVE)
    return TrackedRun(process, stretch, found[-1].holders if found else [])


def first_steps(process: Process) -> Stretch | None:
    """A load begins the first steps anew, so the last such stretch is the one that counts."""
    return next((item for item in reversed(process.all(Stretch)) if not item.after_save), None)


def tracked_ranks(recording: Recording) -> dict[int, Process]:
    """Where two processes claim a rank, the one that trained."""
    processes = [process for process in recording.processes if process.all(Inventory)]
    return {process.rank: process for process in sorted(processes, key=lambda process: bool(process.all(Update)))}


def last_shared_states(a: TrackedRun, b: TrackedRun) -> tuple[State, State]:
    """After the last step that both runs took."""
    last = max(a.after.keys() & b.after.keys(), default=0)
    return a.after.get(last, {}), b.after.get(last, {})


def differs_in(key: Key, fresh: State, resumed: State) -> bool:
    return key in fresh and (key not in resumed or differs(fresh[key].value, resumed[key].value))


def shadow_keys(run: TrackedRun) -> set[Key]:
    """Loose tensors that are shaped like the weights and change as they train, such as an average kept in a dict."""
    shapes = {tuple(entry.value.shape or ()) for entry in run.first.values() if entry.value.stepped}
    states = (run.at_start, run.at_save, *run.after.values())
    copies = {entry.value.digest for state in states for entry in state.values() if not entry.value.incidental}
    groups: dict[Key, list[Key]] = {}
    for key, entry in run.first.items():
        value = entry.value
        is_like_weights = value.incidental and value.shape and tuple(value.shape) in shapes and key[1].endswith("]")
        if is_like_weights and value.digest not in copies and run.changes_in_training(key):
            groups.setdefault((key[0], without_items(key[1])), []).append(key)

    def covers_the_weights(keys: list[Key]) -> bool:
        return 2 * len({tuple(run.first[key].value.shape or ()) for key in keys}) > len(shapes)

    return {key for keys in groups.values() if covers_the_weights(keys) for key in keys}


def without_items(path: str) -> str:
    """`ema.shadow` for `ema.shadow['w'][0]`."""
    return _ITEMS.sub("", path)


def _without_wrappers(path: str) -> str:
    return _WRAPPERS.sub("", path)


def state_of(holders: list[Holder], reference: list[Holder]) -> State:
    """Under the names that `reference` has for the same objects."""
    names = _pair_names(holders, reference)
    renamed = _renamed_modules(holders, names)
    return {key: entry for holder in holders for key, entry in _state_in(holder, names[holder.name], renamed).items()}


def changes_of(
    changes: list[Inventory], reference: list[Holder]
) -> Iterator[tuple[Inventory, dict[Key, Value | None]]]:
    """Each inventory of a resume's changes, with the values that it may have changed. One that is gone is None."""
    latest: dict[str, dict[str, Value] | None] = {}
    # By each paired name: the values that its state was made from, the renamed modules, and that state.
    before: dict[str, tuple[object, object, State]] = {}
    for change in changes:
        latest |= {holder.name: holder.values for holder in change.holders if holder.values is not None}
        holders = [dataclasses.replace(holder, values=latest.get(holder.name)) for holder in change.holders]
        names = _pair_names(holders, reference)
        renamed = _renamed_modules(holders, names)
        now, changed = {}, dict[Key, Value | None]()
        for holder in holders:
            name = names[holder.name]
            values, were_renamed, state = before.pop(name, (None, None, {}))
            if values is not holder.values or were_renamed != renamed:
                changed |= dict.fromkeys(state)
                state = _state_in(holder, name, renamed)
                changed |= {key: entry.value for key, entry in state.items()}
            now[name] = holder.values, renamed, state
        yield change, dict.fromkeys(key for _, _, state in before.values() for key in state) | changed
        before = dict(now)


def _renamed_modules(holders: list[Holder], names: dict[str, str]) -> list[tuple[str, str]]:
    modules = (holder.name for holder in holders if holder.role == MODULE)
    return [(name, names[name]) for name in modules if name != names[name]]


def _state_in(holder: Holder, name: str, renamed: list[tuple[str, str]]) -> State:
    return {
        (name, _without_wrappers(_with_modules_renamed(path, renamed))): NamedValue(holder, path, value)
        for path, value in (holder.values or {}).items()
    }


def _with_modules_renamed(path: str, renamed: list[tuple[str, str]]) -> str:
    """An optimizer's state is filed under the names of its parameters."""
    for old, new in renamed:
        if path.startswith((f".state[{old}.", f".state[{old}[")):
            return f".state[{new}" + path.removeprefix(f".state[{old}")
    return path


def _pair_names(holders: list[Holder], reference: list[Holder]) -> dict[str, str]:
    """Two inventories need not have found the same object by the same name."""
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
                yield _without_wrappers(owner + holder.name[match.start() :])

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
    return [_without_wrappers(name) for name in (holder.name, *holder.aliases)]


def _names_if_trained(holder: Holder) -> list[str]:
    return _all_names(holder) if any(value.stepped for value in (holder.values or {}).values()) else []


def _class_name(holder: Holder) -> list[str]:
    """The last resort. Variables, and plain objects such as functions, are too much alike for it."""
    return [] if holder.role in (VARIABLE, OBJECT) else [holder.class_name]
