"""Gives a plain DataLoader the two methods by which any object is saved and restored."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from ....base.errors import MismatchError, TooNewError, UsageError
from ....base.warn import warn
from ..generator_states import States, StateTable, capture, is_global, restore
from . import iterator_internals as internals
from . import position as positions
from .following import Cursor, can_follow, follow_loaders, followed
from .position import Position
from .script_epoch import script_epoch

VERSION = 1


@dataclass
class LoaderState:
    shape: Mapping[str, object]
    # None for a loader that had not been iterated.
    position: Position | None
    # Of the loader's, its sampler's and its data set's own generators.
    generators: States
    script_epoch: int | None

    def state_dict(self) -> dict[str, object]:
        table = StateTable()
        return {
            "loader_version": VERSION,
            "shape": dict(self.shape),
            "position": self.position and positions.pack(self.position, table),
            "generators": table.pack(self.generators),
            "script_epoch": self.script_epoch,
            "states": table.texts,
        }


class StatefulLoader:
    def __init__(self, name: str, loader: DataLoader[Any]) -> None:
        if not can_follow(loader):
            raise UsageError(
                f"{name} is a {type(loader).__name__} with an iterator of its own, or over a data pipe, so its "
                "position cannot be followed. Give it state_dict and load_state_dict."
            )
        follow_loaders()
        self._name, self._loader, self._followed = name, loader, followed(loader)
        self._followed.generators = self._followed.generators_of(loader)

    def now(self) -> LoaderState:
        """It is cheap, and stays as it is while the loader goes on."""
        known, progress = self._followed, self._followed.progress
        own = {name: state for name, state in capture(known.generators).items() if not is_global(name)}
        if isinstance(known.redirect, functools.partial):
            # It has been restored, and not used since.
            return LoaderState(known.shape, known.redirect.args[1].position, own, known.redirect.args[1].script_epoch)
        position = progress.position if progress else None
        if progress:
            progress.has_trained = True
        if progress and known.is_between_epochs(progress):
            position = known.coming_epoch(progress.position)
        return LoaderState(known.shape, position, own, script_epoch())

    def state_dict(self) -> dict[str, object]:
        known = self._followed
        if known.progress is None and known.redirect is None and internals.has_iterator(self._loader):
            warn(
                f"{self._name} was iterated before save_checkpoint was imported, so its position in this epoch is not "
                "known. Import save_checkpoint at the top of the script."
            )
        return self.now().state_dict()

    def check(self, stored: Any) -> LoaderState:
        """Raises if it is not the state of a loader like this one."""
        try:
            if stored["loader_version"] > VERSION:
                raise TooNewError(f"A later release saved {self._name}. Upgrade checkpoint-doctor.")
            table = StateTable(stored["states"])
            position = stored["position"] and positions.unpack(stored["position"], table)
            epoch = None if stored["script_epoch"] is None else int(stored["script_epoch"])
            saved = LoaderState(dict(stored["shape"]), position, table.unpack(stored["generators"]), epoch)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
            raise MismatchError(
                f"What was saved as {self._name} is not the state of a plain DataLoader. Pass the kind of loader that "
                "was saved, or leave it out."
            ) from None
        if saved.position and (change := change_in(saved.shape, self._followed.shape)):
            raise MismatchError(f"{self._name} cannot go on where it was, since {change}. Leave it out of others.")
        return saved

    def load_state_dict(self, stored: object) -> None:
        saved = self.check(stored)
        restore(saved.generators, self._followed.generators)
        self._followed.iterations.clear()
        if saved.position is None:
            internals.stop_workers(self._loader, None)
        self._followed.redirect = saved.position and functools.partial(_go_on, self._name, saved)


def change_in(saved: Mapping[str, object], live: Mapping[str, object]) -> str | None:
    changed = (
        f"its {key} was {saved.get(key)}, and is now {value}" for key, value in live.items() if saved.get(key) != value
    )
    return next(changed, None)


def obstacle_in(cursor: Cursor, position: Position) -> str | None:
    """Why a loader that is at this position will still give other batches."""
    if not cursor.followed.is_in_order:
        return "with in_order=False, the order depends on timing"
    if any(position.workers) and len(position.workers) != cursor.followed.workers:
        return f"its workers draw random numbers, and there were {len(position.workers)} of them"
    return None


def _go_on(name: str, saved: LoaderState, cursor: Cursor) -> None:
    """Not before the script iterates, since it may first call `set_epoch`."""
    position, epoch = saved.position, script_epoch()
    assert position is not None
    if position.epoch.start and epoch is not None and saved.script_epoch is not None and epoch > saved.script_epoch:
        position = position.next_epoch(cursor.followed.is_persistent)
    arrival = cursor.begin_at(position, warn)
    if position.epoch.start:
        restore(saved.generators, cursor.followed.generators)
    problem = obstacle_in(cursor, position)
    if arrival.skipped < position.batches:
        problem = "it begins with another batch than the saved epoch did, so none were skipped"
    elif not arrival.is_same_order:
        problem = "its order could not be repeated"
    if problem:
        warn(f"{name} does not go on exactly as in the saved run: {problem}.")
