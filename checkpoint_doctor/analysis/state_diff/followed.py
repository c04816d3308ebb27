"""One process's stretch of closely followed steps, with every inventory under the same names."""

import dataclasses
import functools
from dataclasses import dataclass

from ...recording import state_events as events
from ...recording.reader import Process, Recording
from ...recording.state_events import Holder, Inventory, Save, Stretch, Update
from .naming import Key, State, state_of


@dataclass
class Followed:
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
    def first(self) -> State:
        return self.after.get(0, {})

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
        return len(set(self.digests_of(key))) > max(self.updates, key=lambda update: update.step).step

    def changes_in_training(self, key: Key) -> bool:
        states = [state for state in (self.at_start, *self.after.values()) if state]
        return len({state[key].value.digest if key in state else None for state in states}) > 1

    def is_constant(self, key: Key) -> bool:
        return key in self.at_start and not self.changes_in_training(key)


def inventories(process: Process, stretch: Stretch | None, point: str) -> list[Inventory]:
    return [
        item for item in process.all(Inventory) if stretch and (item.stretch, item.point) == (stretch.number, point)
    ]


def follow(process: Process, stretch: Stretch) -> Followed:
    """Under its own names."""
    found = [item for item in inventories(process, stretch, events.FORWARD) if not item.updates]
    found = found or inventories(process, stretch, events.SAVE)
    return Followed(process, stretch, found[-1].holders if found else [])


def first_steps(process: Process) -> Stretch | None:
    """A load begins the first steps anew, so the last such stretch is the one that counts."""
    return next((item for item in reversed(process.all(Stretch)) if not item.after_save), None)


def followed_ranks(recording: Recording) -> dict[int, Process]:
    """Where two processes claim a rank, the one that trained."""
    processes = [process for process in recording.processes if process.all(Inventory)]
    return {process.rank: process for process in sorted(processes, key=lambda process: bool(process.all(Update)))}
