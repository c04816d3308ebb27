"""Records what a checkpoint held, and what the live objects have as training begins and a few steps later.

watch and compare-resume do this in passing, from a sample of each tensor. check-resume with the resume command alone
reads all of each, follows the lines after the load, and stops the run.
"""

import sys
import time
from collections.abc import Callable

import torch

from ...recording.events import Event, Place
from ...recording.places import here, rank_of_process
from ...recording.resume_events import FIRST_PASS, FIRST_UPDATE, LATER, LOADED, FileState, LiveState, StateChange
from .. import budgets
from ..objects.checkpoints import LoadedFile
from ..objects.models import has_gradient, parameters_of
from ..recorder import ending
from ..recorder.observer import Observer, Target
from ..recorder.phases import BACKWARD
from ..recorder.recorder import Recorder
from .count_calls import count_calls
from .history import History
from .load_targets import LoadTargets
from .loaded_values import add_unread, add_values, note_surroundings
from .samples import Sampler
from .snapshot import StateSnapshot

# What follows the first step, such as an EMA's update, has happened by the end of the second.
_STEPS_IN_PASSING = 2
# A script may run a module after each of many loads.
_FIRST_PASSES = 8
# How long a run may go on, while the steps so far may be a warm-up before its load.
_WARM_UP_SECONDS = 10


class LoadCheck(Observer):
    with_digests = False

    def __init__(self, recorder: Recorder, steps: int = _STEPS_IN_PASSING) -> None:
        self.recorder, self._steps = recorder, steps
        self._files: dict[int, tuple[LoadedFile, FileState]] = {}
        self._written: set[int] = set()
        self._targets = LoadTargets()
        self._waiting: list[Event] = []
        # The points at which the live objects are still to be described.
        self._due: set[str] = set()
        # The ids of the modules that have run since the load, and the clock's steps at the load.
        self._ran: set[int] = set()
        self._steps_before = self._updates_before = self._first_passes = self._calls = 0
        self._has_checkpoint = self._has_optimizer = False
        # Inside load_state_dict, whose changes are noted when it returns.
        self._is_in_call = False

    # Loads.

    @property
    def _has_trained(self) -> bool:
        return self.recorder.clock.updates > self._updates_before

    @property
    def _may_resume(self) -> bool:
        """A script may take steps before it loads, as in a search for the batch size."""
        return not self._has_trained or (not self._has_optimizer and self.recorder.steps <= budgets.WARM_UP_STEPS)

    def file_read(self, file: LoadedFile, loaded: object, unread: list[list[str]]) -> None:
        if not self._may_resume or (self._has_trained and not file.is_checkpoint):
            return
        if file.number not in self._files:
            state = FileState(load=file.number, kind=file.kind, path=file.path, **vars(file.place))
            self._files[file.number] = file, state
        state = self._files[file.number][1]
        add_values(state, loaded, file.is_checkpoint, self.with_digests)
        add_unread(state, unread)
        # These restore an optimizer by no call that is seen.
        if file.kind in ("safe_resume", "dcp.load") and _has_optimizer(state) and self._is_resume(is_optimizer=True):
            self._has_optimizer = True
            self._start_again()
        elif file.is_checkpoint and self._is_resume(is_optimizer=False):
            self._start_again()

    def _is_resume(self, is_optimizer: bool) -> bool:
        """Weights are also loaded during training, as for a target network or an evaluation."""
        return not self._has_trained or (is_optimizer and self._may_resume)

    def state_loading(self, target: Target) -> None:
        self._calls += 1
        if self._is_resume(isinstance(target, torch.optim.Optimizer)) and self._calls <= budgets.STATE_LOADS:
            self._note_changes(Place(), only=target)
            self._targets.add(target)
            self._is_in_call = True

    def state_loaded(self, target: Target, state: object) -> None:
        is_optimizer = isinstance(target, torch.optim.Optimizer)
        if self._is_resume(is_optimizer):
            self._note_changes(here(), is_load=True, only=target)
            self._has_optimizer |= is_optimizer
            self._start_again()

    def state_load_ended(self, target: Target, state: object, outcome: object) -> None:
        self._is_in_call = False

    def _start_again(self) -> None:
        clock = self.recorder.clock
        self._has_checkpoint, self._steps_before, self._updates_before = True, clock.steps, clock.updates
        self._due = {FIRST_PASS, FIRST_UPDATE, LATER}
        self._ran.clear()

    def _note_changes(
        self, place: Place, is_load: bool = False, only: Target | None = None, anew: bool = False
    ) -> None:
        came, went = self._targets.changes(only, anew or is_load)
        if came or went or is_load:
            loads = len(self.recorder.loads.files.all)
            self._waiting.append(StateChange(is_load=is_load, loads=loads, came=came, went=went, **vars(place)))

    # Training.

    def _is_worth_checking(self) -> bool:
        """A real run that loads weights alone begins from pretrained ones, for all that can be known."""
        states = [state for file, state in self._files.values() if file.is_checkpoint]
        for state in states:
            if state.load not in self._written:
                note_surroundings(state)
        has_more = any(state.files_beside or _has_optimizer(state) for state in states)
        return has_more or self._has_optimizer or (bool(states) and self.recorder.plan.steps is not None)

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        if not self._due:
            return
        self._ran.add(id(module))
        if FIRST_PASS in self._due:
            self._due.remove(FIRST_PASS)
            self._first_passes += 1
            self._waiting = [event for event in self._waiting if not isinstance(event, LiveState)]
            if self._first_passes <= _FIRST_PASSES and self._is_worth_checking():
                self._waiting.append(self._live_state(FIRST_PASS))

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if FIRST_UPDATE not in self._due:
            return
        if not self._is_worth_checking():
            self._due.clear()
            return
        self._due = {LATER}
        self._note_changes(Place(), anew=True)
        state = self._live_state(FIRST_UPDATE)
        state.count_calls = count_calls(state.holders) or None
        if not any(map(has_gradient, parameters_of(optimizer))):
            state.is_detached = any(map(has_gradient, self.recorder.training.tensors()[0]))
        self._write(state)

    def stepped(self, steps: int) -> None:
        if self._due == {LATER} and (steps - self._steps_before >= self._steps or steps == self.recorder.plan.steps):
            self._describe_last()

    def finish(self) -> None:
        if self._due == {LATER} and self.recorder.clock.steps > self._steps_before:
            self._describe_last()

    def _describe_last(self) -> None:
        self._due.clear()
        self._write(self._live_state(LATER))

    # Events.

    def _live_state(self, point: str) -> LiveState:
        sampler = Sampler(self.with_digests and point == FIRST_UPDATE)
        snapshot = StateSnapshot(sampler, self._ran | self.recorder.training.stepping_groups())
        files = [file for file, _ in self._files.values()]
        for name, holder in snapshot.holders.items():
            for path, value in (holder.values or {}).items():
                reference = snapshot.references.get((name, path))
                if reference and any(file.gave(reference.owner) for file in files):
                    value.kind = LOADED
                # A loose tensor may be the user's data. Elsewhere the digest is all that is needed.
                if value.is_partial and (value.incidental or point != FIRST_UPDATE):
                    value.sample = None
        steps = self.recorder.clock.steps - self._steps_before
        return LiveState(point=point, holders=list(snapshot.holders.values()), steps=steps)

    def _write(self, *events: Event) -> None:
        for number, (file, state) in self._files.items():
            if number not in self._written:
                self._written.add(number)
                state.is_checkpoint = file.is_checkpoint
                for saved in () if file.is_checkpoint else state.values:
                    saved.value.sample = None
                self.recorder.write(state)
        waiting, self._waiting = [*self._waiting, *events], []
        for event in waiting:
            self.recorder.write(event)


class ResumeAlone(LoadCheck):
    with_digests = True

    def __init__(self, recorder: Recorder, steps: int, notify: Callable[..., None]) -> None:
        """`notify` is the probe's. The script's lines call back from outside any hook."""
        super().__init__(recorder, steps)
        recorder.phases.may_meter = False
        self._history = History(lambda place: None if self._is_in_call else notify(self._note_changes, place))
        self._due = {FIRST_UPDATE, LATER}
        self._began_at = 0.0

    def _is_resume(self, is_optimizer: bool) -> bool:
        return super()._is_resume(is_optimizer) or not self._has_checkpoint

    def state_loaded(self, target: Target, state: object) -> None:
        if self._is_resume(isinstance(target, torch.optim.Optimizer)):
            super().state_loaded(target, state)
            self._history.follow_lines()

    def _is_worth_checking(self) -> bool:
        super()._is_worth_checking()
        return True

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():
            self._history.stop()
        super().forward(module, inputs)

    def entered(self, phase: str) -> None:
        if phase == BACKWARD:
            self._history.stop()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._history.stop()
        self._began_at = self._began_at or time.monotonic()
        super().before_step(optimizer)

    def stepped(self, steps: int) -> None:
        super().stepped(steps)
        # Ranks must all stop at the same step.
        waits = self._may_resume and rank_of_process().world_size == 1
        if not self._due and (not waits or time.monotonic() - self._began_at > _WARM_UP_SECONDS):
            self.recorder.finish()
            ending.stop(self.recorder.plan)

    def finish(self) -> None:
        self._history.stop()
        super().finish()
        self._write()
        # A launcher raises too, when a rank has.
        if (error := getattr(sys, "last_value", None)) is not None and self.recorder.loads.files.all:
            self.recorder.write(ending.raised(error))
        elif error is None and self._files and not self.recorder.clock.updates:
            # Its counts may show why it had nothing to do.
            self._write(self._live_state(LATER))


def _has_optimizer(state: FileState) -> bool:
    return any("param_groups" in key for saved in state.values for key in saved.path)
