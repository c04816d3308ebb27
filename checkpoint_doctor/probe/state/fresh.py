"""The fresh run of check-resume. It waits for a save, keeps the files, and records the steps that follow."""

import dataclasses
import threading
import time

import torch

from ...recording import state_events as events
from ...recording.check_events import PassedSave
from ...recording.events import Event
from ...recording.places import rank_of_process
from ...recording.plan import STOPPED, ResumePlan
from ...recording.state_events import EarlierWeights
from .. import budgets
from ..objects.models import parameters_of
from ..recorder import ending
from ..recorder.recorder import Recorder
from . import transplants
from .loops import running_loops
from .saves import PendingSave
from .shared_folder import SharedFolder
from .sooner import Loaders, SaveWait
from .tracker import OpenStretch, StateTracker

# The first steps after the save are always taken, and further ones until this long after it.
_QUICK_SECONDS = 15


class FreshTracker(StateTracker):
    def __init__(self, recorder: Recorder, check: ResumePlan, shared: SharedFolder) -> None:
        super().__init__(recorder, check.most_steps or check.steps)
        self.check, self.shared = check, shared
        self._loaders = Loaders(recorder, check)
        self._wait = SaveWait(recorder, check, shared, self._loaders)
        self._has_begun = False
        self._saved_at = 0.0
        self._timer: threading.Timer | None = None
        self._writing = threading.Lock()
        # The values at the start of the stretch, for resumed runs to try.
        self._copies: transplants.Copies = {}
        # A small trained tensor, and each value that it has had. They tell which step's weights a save holds.
        self._marker: torch.Tensor | None = None
        self._marker_values: dict[str, EarlierWeights] = {}

    @property
    def awaits_save(self) -> bool:
        return self.clock.updates > 0 and (self.stretch is None or self.stretch.held is not None)

    def loader_made(self, loader: object) -> None:
        self._loaders.made(loader)

    def _pass_begins(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._wait.training_begins()
            for loop in running_loops():
                self.recorder.write(loop)
            self._take_inventory(events.START)
        if self._marker is not None and self.awaits_save and not self.passes.begun:
            digest, clock = self._describer().digest_of(self._marker), self.clock
            self._marker_values[digest] = EarlierWeights(
                digest=digest, updates=clock.updates, steps_done=clock.script_steps
            )
        self._follow(self._take_save())

    def _follow(self, save: PendingSave | None) -> None:
        if save:
            # A rank that does not know of the save may lower an interval now, and then all must.
            if rank_of_process().world_size > 1:
                self._wait.goes_on()
            self._open_stretch(after_save=True)
            self._write_save(save, self._stretches)
            self._announce_save()
            self._stretch_begins()
        elif self.awaits_save and not self.passes.begun:
            if not self._wait.goes_on():
                self._give_up()
            # Another rank may be saving right now, and this one will know only after the backward pass.
            if rank_of_process().world_size > 1:
                self._open_stretch(after_save=True, is_held=True)
                self._stretch_begins()
        else:
            self._continue_stretch()

    def _give_up(self) -> None:
        # Another rank may be saving right now, and would wait for this one.
        if rank_of_process().world_size > 1:
            self.recorder.plan.signal(STOPPED)
        else:
            self._stop()

    def _continue_stretch(self) -> None:
        super()._continue_stretch()
        if self._timer or self.awaits_save or self.passes.begun or not (self.stretch and self.check.most_steps):
            return
        if min(self.stretch.calls.values(), default=0) >= self.check.steps:
            # By a thread, since the next step may be a long evaluation away.
            self._timer = threading.Timer(self._saved_at + _QUICK_SECONDS - time.monotonic(), self._time_is_up)
            self._timer.daemon = True
            self._timer.start()

    def _time_is_up(self) -> None:
        # It is never released, so that the launcher cannot cut a long event short.
        self._writing.acquire()
        ending.stop(self.recorder.plan)

    def _write(self, event: Event) -> None:
        with self._writing:
            super()._write(event)

    def _write_save(self, save: PendingSave, stretch: int) -> None:
        super()._write_save(save, stretch)
        if checkpoint := save.checkpoint():
            self._write(checkpoint)

    def _take_save(self) -> PendingSave | None:
        if self.awaits_save:
            self.pending_save.wait_for_background()
        save = super()._take_save()
        wanted = self.check.wanted_paths
        if save and wanted and not any(f"{file}/".startswith(f"{path}/") for file in save.files for path in wanted):
            if self._saves > budgets.OTHER_SAVES:
                self._stop()
            return None
        if save and not wanted and self._saves <= budgets.OTHER_SAVES and self._wait.passes_over(save):
            self.recorder.write(PassedSave())
            return None
        return save

    def _earlier_weights(self, save: PendingSave) -> list[EarlierWeights]:
        earlier = [item for item in self._marker_values.values() if item.updates < self.clock.updates]
        return [item for item in earlier if item.digest in save.contents]

    def _announce_save(self) -> None:
        self.shared.note_save(self.clock.updates)
        # Several ranks wait until the update, by when all have written their files.
        if rank_of_process().world_size == 1:
            self._keep_files()

    def _keep_files(self) -> bool:
        """Keeps them if any rank has saved since the last update."""
        if was_saved := self.shared.was_saved(self.clock.updates):
            self.shared.keep_files()
        return was_saved

    def _stretch_begins(self) -> None:
        self._saved_at = time.monotonic()
        self._copies = transplants.copy_values(self._take_inventory(events.FORWARD))

    def _update(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        if self._marker is None:
            trained = (param for param in parameters_of(optimizer) if param.grad is not None and param.numel() > 1)
            self._marker = min(trained, key=torch.Tensor.numel, default=None)
        self._wait.stepped(len(self.passes.inputs))
        super()._update(optimizer, skipped)

    def _confirm(self, stretch: OpenStretch) -> bool:
        if has_files := self._keep_files():
            self._commit(stretch)
        self._copies = {}
        return has_files

    def _commit(self, stretch: OpenStretch) -> None:
        held, stretch.held = stretch.held or [], None
        for event in held:
            self.recorder.write(event)
        transplants.store(self._copies, self.shared.folder, rank_of_process().rank)

    def _stretch_ended(self) -> None:
        self._stop()


class LateSaveTracker(FreshTracker):
    """For a run that copies its state after one step, and writes the copy after a later one.

    Its one stretch begins at the copy, and the files are kept when they come.
    """

    _has_files = False

    @property
    def awaits_save(self) -> bool:
        return self.clock.updates > 0 and not self._has_files

    def _follow(self, save: PendingSave | None) -> None:
        if save:
            self._write_final_save(save)
            self._announce_save()
        elif self.awaits_save and not self.passes.begun and not self._wait.goes_on():
            self._give_up()
        if self.stretch is None:
            if self.clock.updates == self.check.copied_after:
                self._open_stretch(after_save=True, is_held=True)
                self._stretch_begins()
        elif self.stretch.is_over:
            self._stretch_ended()
        else:
            self._continue_stretch()

    def _write_final_save(self, save: PendingSave) -> None:
        # The state and the inputs around the write say nothing of the copy.
        self._last_inputs = []
        self._write_save(dataclasses.replace(save, holders=None), stretch=1)

    def _keep_files(self) -> bool:
        self._has_files = super()._keep_files()
        return self._has_files

    def _update(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        if self.awaits_save and rank_of_process().world_size > 1:
            self._digest_gradients(optimizer)
            self._keep_files()
        super()._update(optimizer, skipped)

    def _confirm(self, stretch: OpenStretch) -> bool:
        self._commit(stretch)
        self._copies = {}
        return True

    def _stretch_ended(self) -> None:
        if self._has_files:
            self._stop()
