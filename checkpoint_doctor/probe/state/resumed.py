"""A resumed run of check-resume. It follows the load line by line, and records the steps after it."""

import os
import sys
import threading
from collections.abc import Callable

import torch

from ...recording import state_events as events
from ...recording.events import Event, Place
from ...recording.places import here, is_installed, rank_of_process
from ...recording.plan import ResumePlan
from ...recording.saved_paths import CHECKPOINT_SUFFIXES, with_slashes
from ...recording.state_events import FileUse, Inventory, Update
from .. import budgets
from ..recorder.observer import Target
from ..recorder.recorder import Recorder
from . import transplants
from .changes import ChangeLog
from .history import History
from .shared_folder import SharedFolder
from .sooner import Loaders, lower_as_in_the_fresh_run
from .tracker import StateTracker, identity_of

# A zip is as often a data set. A distributed checkpoint is first read by its metadata.
_LOOKED_FOR = (*(suffix for suffix in CHECKPOINT_SUFFIXES if suffix != ".zip"), ".metadata")


class ResumedTracker(StateTracker):
    def __init__(
        self, recorder: Recorder, check: ResumePlan, shared: SharedFolder, notify: Callable[..., None]
    ) -> None:
        """`notify` is the probe's. The script's lines call back from outside any hook."""
        super().__init__(recorder, check.most_steps or check.steps)
        self.check, self.shared = check, shared
        self._loaders = Loaders(recorder, check)
        self._history = History(lambda place: notify(self._record_changes, place))
        self._changes = ChangeLog()
        self._files_used: set[str] = set()
        self._has_loaded = self._has_lowered = False

    def loader_made(self, loader: object) -> None:
        self._loaders.made(loader)

    def file_used(self, path: str, is_saved: bool) -> None:
        # What follows the load may read the interval, as Lightning does to find a callback's state.
        if is_saved and not self._has_lowered:
            self._has_lowered = True
            lower_as_in_the_fresh_run(self.check)
        if path in self._files_used or not self._is_worth_noting(path, is_saved):
            return
        self._files_used.add(path)
        self.recorder.write(FileUse(path=path, is_saved=is_saved, **vars(here())))
        if is_saved and threading.current_thread() is threading.main_thread():
            self.shared.note_load()
            # What came before the first load was a warm-up. A later read may be of a log or of a pool of old models.
            if not self._has_loaded or not self.clock.updates:
                self._start_again()
                self._follow_lines()
            self._has_loaded = True

    def _is_worth_noting(self, path: str, is_saved: bool) -> bool:
        if is_saved:
            return any(f"{path}/".startswith(f"{file}/") for file in self.check.saved_files)
        return not self.clock.updates and len(self._files_used) <= budgets.FILE_USES and _may_be_a_checkpoint(path)

    def state_loaded(self, target: Target, state: object) -> None:
        if self._is_resume(target):
            self._start_again()
            if not self._history.is_following:
                self._follow_lines()

    def generator_set(self) -> None:
        if self._has_loaded and self.stretch is None:
            self._follow_lines()

    def _follow_lines(self) -> None:
        if not self.check.transplants:
            self._record_changes(here())
            self._history.follow_lines()

    def _record_changes(self, place: Place) -> None:
        missed = self._history.take_missed() or None
        if holders := self._changes.look():
            self.recorder.write(
                Inventory(point=events.CHANGE, stretch=0, updates=0, holders=holders, missed=missed, **vars(place))
            )

    def _pass_begins(self) -> None:
        if self.stretch is None:
            lower_as_in_the_fresh_run(self.check)
        elif self.shared.has_diverged():
            self._steps = self.check.steps
        if running := self._history.stop():
            self._record_changes(running)
        if self.stretch is None:
            called_from = running.location if running and self._history.is_complete else None
            self._open_stretch(after_save=False, called_from=called_from)
            self._stretch_begins()
        else:
            self._continue_stretch()

    def _stretch_begins(self) -> None:
        snapshot, rank = self._take_inventory(events.FORWARD), rank_of_process().rank
        if places := self.check.transplants.get(str(rank)):
            transplants.transplant(snapshot, places, self.check.folder, rank)
            # It shows which values could be replaced.
            self._take_inventory(events.FORWARD)

    def _stretch_ended(self) -> None:
        if self.shared.was_loaded():
            self._stop()

    def _write(self, event: Event) -> None:
        """The run goes past its first steps only with the fresh run's gradients. Every rank must know by their end."""
        if isinstance(event, Update) and event.step < self.check.steps and self.shared.was_loaded():
            expected = self.check.gradients.get(str(rank_of_process().rank))
            if expected and event.gradients not in expected:
                self.shared.note_divergence()
        super()._write(event)

    def _update(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        super()._update(optimizer, skipped)
        # It has not read the save yet, and may never do so.
        if self.stretch and self.stretch.is_over:
            self.stretch.calls[identity_of(optimizer)] += 1
            if max(self.stretch.calls.values()) > self._steps + budgets.WARM_UP_STEPS:
                self._stop()

    def finish(self) -> None:
        self._history.stop()
        super().finish()


def _may_be_a_checkpoint(path: str) -> bool:
    if is_installed(path):
        return False
    named = [with_slashes(os.path.abspath(word.rpartition("=")[2])) for word in sys.argv[1:]]
    return path.endswith(_LOOKED_FOR) or (path in named and not os.path.lexists(path))
