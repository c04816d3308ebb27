"""Records a stretch: the state and the updates of the first steps after a save, or after a load.

When a stretch begins, and what follows it, depends on the run: see fresh.py, resumed.py and watched.py.
"""

import collections
import sys
import threading
from dataclasses import dataclass, field
from types import CodeType
from typing import NoReturn

import torch

from ...base.frames import frames
from ...checkpoints.live.torch_internals import local_part
from ...recording import state_events as events
from ...recording.events import Event, Place
from ...recording.places import here
from ...recording.state_events import Batch, EarlierWeights, Inventory, Save, Stretch, Update
from ..objects.models import parameters_of
from ..recorder import ending
from ..recorder.clock import has_nonzero_gradient, is_skipped
from ..recorder.observer import Observer, Target
from ..recorder.recorder import Recorder
from ..tensors import tensors_in
from .batches import Batches
from .saves import PendingSave, place_of_save
from .snapshot import StateSnapshot
from .values import Describer


@dataclass
class Passes:
    """The forward and backward passes since the last update."""

    begun: bool = False
    awaits_backward: bool = False
    in_train_mode: bool = True
    inputs: list[str] = field(default_factory=list)
    batch_size: int | None = None
    losses: list[float] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)


@dataclass
class OpenStretch:
    number: int
    # Events that wait until it is known whether another rank saved. None once they are written straight away.
    held: list[Event] | None = None
    # How often each optimizer has stepped.
    calls: collections.Counter[int] = field(default_factory=collections.Counter)
    # The ids of the modules that have run, and of the parameters that had a gradient before the first backward pass.
    ran: set[int] = field(default_factory=set)
    with_gradients: set[int] | None = None
    is_over: bool = False

    @property
    def updates(self) -> int:
        return self.calls.total()


class StateTracker(Observer):
    # Whether the run is the user's real one, which must not be held up for long.
    for_watch = False

    def __init__(self, recorder: Recorder, steps: int) -> None:
        """`steps` is the length of a stretch."""
        self.recorder, self.clock, self._steps = recorder, recorder.clock, steps
        self.pending_save, self.passes = PendingSave(), Passes()
        self.batches = Batches()
        self.stretch: OpenStretch | None = None
        self._stretches = self._saves = 0
        # The inputs of the run's first update, and of its latest.
        self._first_inputs: list[str] = []
        self._last_inputs: list[str] = []
        self._is_stopping = False
        # The functions that were running at an update. Any other that saves may be a mere helper.
        self._training_code: set[CodeType] = set()

    # What each kind of run decides for itself.

    @property
    def awaits_save(self) -> bool:
        return False

    def _pass_begins(self) -> None:
        """Begins a stretch, or continues the open one."""
        raise NotImplementedError

    def _stretch_begins(self) -> None:
        """Called again if the passes so far turn out to be a warm-up."""
        self._take_inventory(events.FORWARD)

    def _confirm(self, stretch: OpenStretch) -> bool:
        """Whether to record the stretch. It is asked at the first update, when every rank has passed its save."""
        return True

    def _stretch_ended(self) -> None:
        pass

    def file_used(self, path: str, is_saved: bool) -> None:
        """The script reads a file of its trial's, or else looks for one that the trial does not hold."""

    def generator_set(self) -> None:
        """The script has set the state of one of torch's generators."""

    def loader_made(self, loader: object) -> None:
        """The script has made a DataLoader."""

    # Snapshots and events.

    def _describer(self) -> Describer:
        return Describer(for_watch=self.for_watch)

    def _snapshot(self, error: BaseException | None = None) -> StateSnapshot:
        groups = self.recorder.training.stepping_groups()
        return StateSnapshot(self._describer(), groups | (self.stretch.ran if self.stretch else set()), error)

    def _write(self, event: Event) -> None:
        if self.stretch and self.stretch.held is not None:
            self.stretch.held.append(event)
        else:
            self.recorder.write(event)

    def _take_inventory(self, point: str, error: BaseException | None = None) -> StateSnapshot:
        snapshot = self._snapshot(error)
        self._write(
            Inventory(
                point=point,
                stretch=self.stretch.number if self.stretch else 0,
                updates=self.stretch.updates if self.stretch else 0,
                holders=list(snapshot.holders.values()),
                complete=snapshot.complete,
                **vars(here()),
            )
        )
        return snapshot

    # Saves.

    def saving(self, saved: object) -> None:
        save = self.pending_save
        if save.place is None:
            save.place = place_of_save(saved, self._training_code)
            parameters = self.recorder.training.tensors()[0]
            save.trained_shapes = [tuple(param.shape) for param in parameters if _is_trained(param)]
            if threading.current_thread() is threading.main_thread():
                save.holders = list(self._snapshot().holders.values())
        save.add(saved, self._describer())

    def _take_save(self) -> PendingSave | None:
        """The save that was made since the last pass began, if it is one to resume from."""
        if not self.awaits_save:
            return None
        save, self.pending_save = self.pending_save, PendingSave()
        if not save.holds_weights:
            return None
        save.add_files_of_other_programs()
        # Only a trial's guard tells which files are written.
        if not save.files and not self.for_watch:
            return None
        self._saves += 1
        save.add_side_files(self._describer())
        return save

    def _write_save(self, save: PendingSave, stretch: int) -> None:
        if save.holders:
            self._write(Inventory(point=events.SAVE, stretch=stretch, updates=0, holders=save.holders))
        self._write(
            Save(
                stretch=stretch,
                files=save.remaining_files(),
                contents=save.contents,
                narrow=save.narrow,
                first_inputs=self._first_inputs,
                last_inputs=self._last_inputs,
                earlier_weights=self._earlier_weights(save) or None,
                **vars(save.place or Place()),
            )
        )

    def _earlier_weights(self, save: PendingSave) -> list[EarlierWeights]:
        return []

    def _write_final_save(self, save: PendingSave) -> None:
        """The script ended with it."""
        self.stretch = None
        self._write_stretch(self._stretches + 1, after_save=True)
        self._write_save(save, self._stretches + 1)

    # Stretches.

    @property
    def _is_following(self) -> bool:
        return self.stretch is not None and not self.stretch.is_over

    def _open_stretch(self, after_save: bool, is_held: bool = False, called_from: str | None = None) -> None:
        self._stretches += 1
        self.stretch, self.passes = OpenStretch(self._stretches, held=[] if is_held else None), Passes()
        self.recorder.training.stepping.clear()
        self._write_stretch(self._stretches, after_save, called_from)

    def _write_stretch(self, number: int, after_save: bool, called_from: str | None = None) -> None:
        self._write(
            Stretch(
                number=number,
                steps_done=self.clock.script_steps,
                recorded_steps=self.clock.steps,
                after_save=after_save,
                called_from=called_from,
            )
        )

    def _continue_stretch(self) -> None:
        stretch = self.stretch
        if stretch is None or stretch.is_over:
            return
        if stretch.updates and not self.passes.begun:
            self._take_inventory(events.FORWARD)
            stretch.is_over = min(stretch.calls.values()) >= self._steps or max(stretch.calls.values()) > self._steps
            if stretch.is_over:
                self._stretch_ended()
        elif not stretch.updates and (not self.passes.begun or not self._parameters_with_gradients()):
            # The passes so far left no gradient, so they were a warm-up.
            self.passes, stretch.with_gradients = Passes(), None
            self._stretch_begins()

    def _is_resume(self, target: Target) -> bool:
        """Of a load_state_dict call. Modules also load state as they train, as a target network does."""
        return isinstance(target, torch.optim.Optimizer) or self.stretch is None or not self.stretch.updates

    def _start_again(self) -> None:
        """The script resumes here, so what came before was a warm-up."""
        self.stretch, self.passes = None, Passes()

    # Passes.

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():
            passes = self.passes
            # That was an evaluation with gradients on.
            if passes.awaits_backward and module.training and not passes.in_train_mode and not passes.losses:
                self.passes = Passes()
            if not self.passes.awaits_backward:
                self._begin_pass()
                self.passes.in_train_mode = module.training
                self._note_inputs(inputs)
        if self.stretch:
            self.stretch.ran.add(id(module))

    def _begin_pass(self) -> None:
        self._pass_begins()
        self.passes.begun = self.passes.awaits_backward = True

    def _note_inputs(self, inputs: object) -> None:
        if self.for_watch and self.clock.updates and not self._is_following:
            return
        if tensors := [tensor for tensor in tensors_in(inputs) if not tensor.requires_grad]:
            describer = self._describer()
            self.passes.inputs.append(":".join(describer.digest_of(tensor) for tensor in tensors))
            self.passes.batch_size = next((len(item) for item in tensors if item.dim() and not item.is_nested), None)

    def backward_begins(self) -> None:
        # Compiled code and plain functions call no module.
        if not self.passes.begun or self.pending_save.contents:
            self._begin_pass()
        if self.stretch and self.stretch.with_gradients is None:
            self.stretch.with_gradients = self._parameters_with_gradients()

    def backward_ended(self, tensors: object) -> None:
        self.passes.awaits_backward = False
        loss = next(tensors_in(tensors), None)
        if self._is_following and loss is not None and loss.numel() == 1 and not loss.is_complex():
            self.passes.losses.append(float(local_part(loss).item()))

    def _parameters_with_gradients(self) -> set[int]:
        return {id(param) for param in self.recorder.training.tensors()[0] if has_nonzero_gradient(param)}

    # Updates.

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._update(optimizer, is_skipped(optimizer))

    def step_skipped(self, optimizer: torch.optim.Optimizer) -> None:
        self._update(optimizer, skipped=True)

    def _update(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        self._training_code.update(frame.f_code for frame in frames())
        self.passes.batches = self.batches.take()
        if self.stretch and not self.stretch.is_over:
            self._record_update(self.stretch, optimizer, skipped)
        self._first_inputs = self._first_inputs or self.passes.inputs
        self._last_inputs = self.passes.inputs or self._last_inputs
        self.passes = Passes()

    def _digest_gradients(self, optimizer: torch.optim.Optimizer) -> tuple[str, list[float]]:
        """Gives a sample of them too. This waits for DDP's all-reduce, so every rank has saved by then."""
        return self._describer().of_tensors(param.grad for param in parameters_of(optimizer) if param.grad is not None)

    def _record_update(self, stretch: OpenStretch, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        gradients, sample = self._digest_gradients(optimizer)
        if not stretch.updates:
            if not self._confirm(stretch):
                self.stretch = None
                return
            self._take_inventory(events.UPDATE)
        parameters, identity = list(parameters_of(optimizer)), identity_of(optimizer)
        stretch.calls[identity] += 1
        self._write(
            Update(
                stretch=stretch.number,
                step=stretch.calls[identity],
                inputs=self.passes.inputs,
                batch_size=self.passes.batch_size,
                losses=self.passes.losses,
                rates=[float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None],
                gradients=gradients,
                gradient_sample=sample,
                had_gradients=any(id(param) in (stretch.with_gradients or ()) for param in parameters),
                skipped=skipped,
                on_gpu=any(param.device.type != "cpu" for param in parameters),
                batches=self.passes.batches or None,
            )
        )

    # The end.

    def _stop(self) -> NoReturn:
        self._is_stopping = True
        self.recorder.finish()
        ending.stop(self.recorder.plan)

    def finish(self) -> None:
        if self._is_stopping:
            return
        if save := self._take_save():
            self._write_final_save(save)
        error = getattr(sys, "last_value", None)
        if error is not None and not self.for_watch:
            self._write(ending.raised(error))
            self._take_inventory(events.FAILURE, error)


def identity_of(optimizer: torch.optim.Optimizer) -> int:
    """It is the same for a wrapper and the optimizer inside it."""
    return id(next(parameters_of(optimizer), None))


def _is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)
