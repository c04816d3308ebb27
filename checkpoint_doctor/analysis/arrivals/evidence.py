"""One rank's files and live objects, and which values they share."""

import collections
import functools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ...checkpoints.formats.sections.roles import EMA_NAME
from ...recording.events import Place, Setup
from ...recording.reader import Process
from ...recording.resume_events import (
    FIRST_PASS,
    FIRST_UPDATE,
    LATER,
    LOADED,
    FileState,
    LiveState,
    StateChange,
    mark_of,
)
from ...recording.state_events import GENERATOR, OPTIMIZER, SCALER, SCHEDULER, Holder, Value
from ..names import shared_ending
from ..training_state import Key, NamedValue, State, state_of
from ..values import is_telling
from .saved import TENSORS, Part, Saved, Words, parts_of, words_of

Label = TypeVar("Label")
STATE = "optimizer-state"


@dataclass(eq=False)
class Live(NamedValue):
    """A value before the first update, with what it was as the first module ran, and some steps later."""

    early: Value | None = None
    later: Value | None = None

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @functools.cached_property
    def mark(self) -> str:
        return mark_of(self.value)

    @property
    def first(self) -> Value:
        """A pass moves statistics and counts. Only the update moves what an optimizer has."""
        return self.value if self.value.stepped or self.early is None else self.early

    @functools.cached_property
    def changes(self) -> bool:
        return len({mark_of(value) for value in (self.early, self.value, self.later) if value}) > 1

    @functools.cached_property
    def words(self) -> Words:
        return words_of(self.name)

    @property
    def is_average(self) -> bool:
        return bool(EMA_NAME.search(self.name) or EMA_NAME.search(self.holder.class_name))


class Evidence:
    def __init__(self, process: Process, borrowed: Iterable[FileState] = (), pretrained: Collection[str] = ()) -> None:
        """`borrowed` are files that another rank read. `pretrained` are the paths that a fresh start loads too."""
        self.process, self._pretrained = process, pretrained
        self.files = [*process.all(FileState), *borrowed]
        points = _latest(process.all(LiveState))
        self.at_update, self.steps = points.get(FIRST_UPDATE), points[LATER].steps if LATER in points else 0
        reference = self.at_update.holders if self.at_update else []
        early, first, self.later = (
            state_of(points[point].holders, reference) if point in points else {}
            for point in (FIRST_PASS, FIRST_UPDATE, LATER)
        )
        self.live = [
            Live(entry.holder, entry.path, entry.value, _value(early, key), _value(self.later, key))
            for key, entry in first.items()
        ]
        marks = {live.mark for live in self.live if is_telling(live.value) and not live.value.incidental}
        self.parts = [part for file in self.files for part in parts_of(file, marks)]

    def holders(self, role: str) -> list[tuple[Holder, dict[str, Live]]]:
        """Each with its values by their paths."""
        found: dict[str, tuple[Holder, dict[str, Live]]] = {}
        for live in self.live:
            if live.holder.role == role:
                found.setdefault(live.holder.name, (live.holder, {}))[1][live.path] = live
        return list(found.values())

    # Values that are the same.

    @functools.cached_property
    def _by_mark(self) -> dict[str, list[Saved]]:
        return _grouped((mark_of(saved.value), saved) for part in self.parts for saved in part.values)

    @functools.cached_property
    def sources(self) -> dict[Live, list[Saved]]:
        """For each live tensor, the saved ones with its values, from the earliest file to the latest."""
        return {live: self._sources_of(live) for live in self.live if live.value.shape is not None}

    def _sources_of(self, live: Live) -> list[Saved]:
        for value in (live.value, live.first):
            found = [saved for saved in self._by_mark.get(mark_of(value), ()) if _agree(saved.value, value)]
            if found and not is_telling(value):
                namesakes = set(self.namesakes(live))
                found = [saved for saved in found if saved in namesakes]
            if found or mark_of(live.first) == live.mark:
                return found
        return []

    @functools.cached_property
    def in_use(self) -> list[Live]:
        """A variable or a pickled object may still hold the file's own tensors, and does nothing with them."""
        # An optimizer that never steps may still be given rates, and share its parameters with one that does.
        moving = [live for live in self.sources if live.value.stepped or (live.changes and not live.value.incidental)]
        active = {live.holder.name for live in moving if live.holder.role != OPTIMIZER or live.value.kind == STATE}

        def is_in_use(live: Live) -> bool:
            if live.changes or (live.is_average and live.value.kind != LOADED):
                return True
            return not live.value.incidental and (live.holder.ran or live.holder.name in active)

        return list(filter(is_in_use, self.sources))

    @functools.cached_property
    def claimed(self) -> set[Saved]:
        """The saved tensors that training has."""
        return {saved for live in self.in_use for saved in self.sources[live]}

    def is_saved(self, value: Value) -> bool:
        return mark_of(value) in self._by_mark

    # Values that have the same name.

    @functools.cached_property
    def _tensors(self) -> list[Saved]:
        return [saved for part in self.parts if part.role == TENSORS for saved in part.values]

    @functools.cached_property
    def _by_key(self) -> dict[Words, list[Saved]]:
        return _grouped((saved.key, saved) for saved in self._tensors)

    @functools.cached_property
    def _by_ending(self) -> dict[Words, list[Saved]]:
        return _grouped((ending, saved) for saved in self._tensors for ending in _endings(saved.words))

    def namesakes(self, live: Live) -> list[Saved]:
        """The saved tensors of its shape whose key ends with its path, or the other way round. The likeliest first."""
        found = [saved for ending in _endings(live.words) for saved in self._by_key.get(ending, ())]
        found += self._by_ending.get(words_of(live.path), ())
        found = [saved for saved in dict.fromkeys(found) if saved.is_unread or saved.value.shape == live.value.shape]
        return sorted(found, key=lambda saved: (-shared_ending(saved.words, live.words), -saved.part.file.load))

    # Which files are the checkpoint.

    def is_pretrained(self, file: FileState) -> bool:
        is_other = file.is_download or file.path in self._pretrained or id(file) in self._replaced
        return is_other and not self.restores_optimizer(file)

    @functools.cached_property
    def _replaced(self) -> set[int]:
        """The ids of the files that gave weights which the load of another then took the place of."""
        changes = [change for change in self.process.all(StateChange) if change.is_load]
        went = {mark for change in changes for mark in change.went} - {live.mark for live in self.trained}
        came = {mark for change in changes for mark in change.came}
        latest = max(
            (
                self.sources[live][-1].part.file.load
                for live in self.trained
                if is_telling(live.value) and self.sources[live]
            ),
            default=0,
        )
        return {
            id(saved.part.file)
            for saved in self._tensors
            if saved.part.file.load < latest
            and is_telling(saved.value)
            and mark_of(saved.value) in went
            and (mark_of(saved.value) in came or saved.part.file.kind == "from_pretrained")
        }

    def restores_optimizer(self, file: FileState) -> bool:
        return any(part.role == OPTIMIZER and self.claimed.intersection(part.state) for part in self.parts_in(file))

    def parts_in(self, file: FileState) -> list[Part]:
        return [part for part in self.parts if part.file is file]

    @functools.cached_property
    def trained(self) -> list[Live]:
        if self.at_update and self.at_update.is_detached:
            return [live for live in self.sources if live.value.trainable and live.holder.ran]
        return [live for live in self.sources if live.value.kind == "weights" and is_trained(live)]

    @functools.cached_property
    def checkpoint(self) -> list[FileState]:
        """Without data, pretrained weights, and the files of models that do not train, such as a teacher."""
        certain = {id(file) for file in self.files if self.restores_optimizer(file)}
        learning = {live.holder.name for live in self.trained}
        moving = [
            live
            for live in self.in_use
            if live.changes
            and (
                live.value.kind == "weights"
                or live.is_average
                or (live.holder.name in learning and live.value.kind == "buffers")
            )
        ]
        suppliers, named = set(), set()
        for live in filter(lambda live: is_telling(live.first), dict.fromkeys([*self.trained, *moving])):
            unused = {id(saved.part.file) for saved in self.namesakes(live) if saved not in self.claimed}
            named |= unused
            # Weights that stand where those beside the optimizer's state should are not the checkpoint's.
            if self.sources[live] and not unused & certain:
                suppliers.add(id(self.sources[live][-1].part.file))
        suppliers -= {id(file) for file in self.files if self.is_pretrained(file)}
        found = []
        for file in self.files:
            parts = self.parts_in(file)
            tensors = [saved for part in parts if part.role == TENSORS for saved in part.tensors]
            has_state = any(part.role in (OPTIMIZER, SCHEDULER, SCALER) for part in parts)
            # A shard has neither the shape nor, in a flat parameter, the name of its whole.
            is_in_vain = (
                not suppliers
                and file.is_checkpoint
                and (id(file) in named or has_state or self.world_size > 1)
                and not self.claimed.intersection(tensors)
            )
            if id(file) in suppliers | certain or is_in_vain or (has_state and not tensors):
                found.append(file)
        # The weights, an EMA or the generators may each have a file beside the optimizer's.
        folders = tuple(
            os.path.dirname(file.path) + os.sep for file in found if file.path and self._is_optimizers_own(file)
        )
        beside = [file for file in self.files if (file.path or "").startswith(folders)]
        found += [
            file for file in beside if id(file) in named or any(part.role == GENERATOR for part in self.parts_in(file))
        ]
        return [file for file in self.files if id(file) in map(id, found) and not self.is_pretrained(file)]

    @property
    def world_size(self) -> int:
        setup = self.process.last(Setup)
        return setup.world_size if setup else 1

    def _is_optimizers_own(self, file: FileState) -> bool:
        roles = {part.role for part in self.parts_in(file)}
        return OPTIMIZER in roles and TENSORS not in roles

    @functools.cached_property
    def checkpoint_parts(self) -> list[Part]:
        files = set(map(id, self.checkpoint))
        return [part for part in self.parts if id(part.file) in files]

    def saved(self, role: str) -> list[Part]:
        return [part for part in self.checkpoint_parts if part.role == role]

    # What load_state_dict and the lines after it did.

    @functools.cached_property
    def _changes(self) -> list[StateChange]:
        """A call before the checkpoint is read only copies one new model to another."""
        own = set(map(id, self.process.all(FileState)))
        first = min((file.load for file in self.checkpoint if id(file) in own), default=0)
        return [change for change in self.process.all(StateChange) if change.loads >= first]

    @functools.cached_property
    def loaded_at(self) -> dict[str, StateChange]:
        """By mark, the call of load_state_dict that gave it to an object."""
        return {mark: change for change in self._changes if change.is_load for mark in change.came}

    @functools.cached_property
    def before_load(self) -> set[str]:
        """The marks that such calls replaced."""
        return {mark for change in self._changes if change.is_load for mark in change.went}

    @functools.cached_property
    def made_in_place(self) -> set[str]:
        """The marks that the loaded objects got from later lines."""
        return {mark for change in self._changes if not change.is_load for mark in change.came}

    @functools.cached_property
    def _removed_at(self) -> dict[str, StateChange]:
        return {mark: change for change in self._changes for mark in change.went}

    def removed_at(self, mark: str) -> Place:
        """The line after which the loaded objects no longer had it, if that was seen."""
        return self._removed_at.get(mark) or Place()


def _latest(states: list[LiveState]) -> dict[str, LiveState]:
    """By point. They are recorded in the order of the points, and anew after a later load."""
    order = [FIRST_PASS, FIRST_UPDATE, LATER]
    found: dict[str, LiveState] = {}
    for state in states:
        if not found.keys().isdisjoint(order[order.index(state.point) :]):
            found = {}
        found[state.point] = state
    return found


def _value(state: State, key: Key) -> Value | None:
    return state[key].value if key in state else None


def is_trained(live: Live) -> bool:
    """An optimizer may step tensors that are in no module, such as master copies."""
    return bool(live.value.stepped and live.value.trainable) or (
        live.holder.role == OPTIMIZER and live.value.kind == "weights"
    )


def _agree(a: Value, b: Value) -> bool:
    """Of two with the same mark. A digest says more, but is of the bytes."""
    are_whole = not a.is_partial and not b.is_partial and a.dtype == b.dtype
    return a.digest == b.digest or not are_whole


def _endings(words: Words) -> Iterator[Words]:
    return (words[start:] for start in range(len(words)))


def _grouped(pairs: Iterable[tuple[Label, Saved]]) -> dict[Label, list[Saved]]:
    groups: dict[Label, list[Saved]] = collections.defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return dict(groups)
