"""Records the state and the updates of the first steps after a save, or after a load."""

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import torch

from ...base.text import clip
from ...checkpoints.live.torch_internals import local_part
from ...recording import state_events as events
from ...recording.events import Event, Place
from ...recording.places import here, is_installed, rank_of_process
from ...recording.plan import ProbePlan
from ...recording.state_events import EarlierWeights, FileUse, Holder, Inventory, Raised, Save, Stretch, Update
from ..objects.models import parameters_of
from ..recorder import ending
from ..recorder.observer import Observer
from ..recorder.recorder import Recorder
from ..tensors import tensors_in
from . import transplants
from .history import History
from .saves import PendingSave
from .shared_folder import SharedFolder
from .snapshot import StateSnapshot
from .values import Describer

# For diff: the steps in a stretch, and the saves that get one.
_STEPS_FOR_DIFF, _SAVES_FOR_DIFF = 3, 20
# How many other saves the fresh run may make while a certain file is awaited.
_MOST_OTHER_SAVES = 10
# How many steps a resumed run may take before it reads its checkpoint, as a warm-up does.
_MOST_WARM_UP_STEPS = 30
_OVERDUE_SECONDS = 20
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".bin", ".pkl", ".metadata")
_MOST_FILE_USES = 200


@dataclass
class _Passes:
    """The forward and backward passes since the last update."""

    begun: bool = False
    awaits_backward: bool = False
    in_train_mode: bool = True
    inputs: list[str] = field(default_factory=list)
    batch_size: int | None = None
    losses: list[float] = field(default_factory=list)


@dataclass
class OpenStretch:
    number: int
    # Events that wait until it is known whether another rank saved. None once they are written straight away.
    held: list[Event] | None = None
    copies: transplants.Copies | None = None
    # By each optimizer.
    calls: collections.Counter[int] = field(default_factory=collections.Counter)
    ran: set[int] = field(default_factory=set)
    with_gradients: set[int] | None = None
    is_over: bool = False

    @property
    def updates(self) -> int:
        return self.calls.total()


class StateTracker(Observer):
    def __init__(self, recorder: Recorder, plan: ProbePlan, history: History) -> None:
        self.recorder, self.plan, self.check, self.history = recorder, plan, plan.check_resume, history
        self.shared = SharedFolder(self.check.folder, plan.overlay) if self.check and plan.overlay else None
        self.is_fresh = self.check is not None and self.check.is_fresh
        self.gap, self.passes = PendingSave(), _Passes()
        self.stretch: OpenStretch | None = None
        # While set, torch.save and file accesses on that thread are the probe's own.
        self.working_thread: int | None = None
        self.optimizer_calls = 0
        self._stretches = self._updates = self._saves = self._uncounted_steps = 0
        self._first_optimizer: int | None = None
        self._needs_stretch = not self.is_fresh
        self._first_inputs: list[str] = []
        self._last_inputs: list[str] = []
        # A small trained tensor, and each value that it has had. It tells of which step a save is.
        self._witness: torch.Tensor | None = None
        self._witnessed: dict[str, EarlierWeights] = {}
        self._files_used: set[str] = set()
        self._began_training = 0.0
        self._has_loaded = self._stopping = False

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        before, self.working_thread = self.working_thread, threading.get_ident()
        try:
            yield
        finally:
            self.working_thread = before

    def _describer(self) -> Describer:
        return Describer(for_watch=self.check is None)

    def _stock(self, error: BaseException | None = None) -> StateSnapshot:
        groups = {id(group) for item in self.recorder.training.stepping.values() for group in item.param_groups}
        with self._working():
            return StateSnapshot(self.check is None, groups | (self.stretch.ran if self.stretch else set()), error)

    def _write(self, event: Event) -> None:
        if self.stretch and self.stretch.held is not None:
            self.stretch.held.append(event)
        else:
            self.recorder.write(event)

    def _write_inventory(self, point: str, holders: list[Holder], complete: bool = True) -> None:
        number, updates = (self.stretch.number, self.stretch.updates) if self.stretch else (0, 0)
        place = vars(here())
        self._write(
            Inventory(point=point, stretch=number, updates=updates, holders=holders, complete=complete, **place)
        )

    def _take_inventory(self, point: str, error: BaseException | None = None) -> StateSnapshot:
        stock = self._stock(error)
        self._write_inventory(point, list(stock.holders.values()), stock.complete)
        return stock

    # Saves.

    @property
    def awaits_save(self) -> bool:
        if self.check is None:
            return self._updates > 0 and self._saves < _SAVES_FOR_DIFF
        return self.is_fresh and self._updates > 0 and (self.stretch is None or self.stretch.held is not None)

    def saving(self, saved: object) -> None:
        gap = self.gap
        if gap.place is None:
            gap.place = here()
            parameters = self.recorder.training.tensors()[0]
            gap.trained_shapes = [tuple(param.shape) for param in parameters if _is_trained(param)]
            if threading.current_thread() is threading.main_thread():
                gap.holders = list(self._stock().holders.values())
        gap.add(saved, self._describer())

    def _take_save(self) -> PendingSave | None:
        """The save that was made since the last pass began, if it is one to resume from."""
        if self.check:
            self.gap.wait_for_background()
        gap, self.gap = self.gap, PendingSave()
        if not gap.holds_weights:
            return None
        gap.add_files_of_other_programs()
        if self.check and not gap.files:
            return None
        self._saves += 1
        gap.add_side_files(self._describer())
        wanted = self.check.wanted_paths if self.check else []
        if wanted and not any(f"{file}/".startswith(f"{path}/") for file in gap.files for path in wanted):
            if self._saves > _MOST_OTHER_SAVES:
                self._stop()
            return None
        return gap

    def _write_save(self, gap: PendingSave, number: int) -> None:
        if gap.holders:
            self._write(Inventory(point=events.SAVE, stretch=number, updates=0, holders=gap.holders))
        earlier = [item for item in self._witnessed.values() if item.updates < self._updates]
        self._write(
            Save(
                stretch=number,
                # A temporary name is gone by now.
                files=[file for file in gap.files if os.path.lexists(file) or "://" in file],
                contents=gap.contents,
                narrow=gap.narrow,
                first_inputs=self._first_inputs,
                last_inputs=self._last_inputs,
                earlier_weights=[item for item in earlier if item.digest in gap.contents] or None,
                **vars(gap.place or Place()),
            )
        )

    # Loads.

    def file_used(self, path: str, is_saved: bool) -> None:
        if self.check is None or self.is_fresh or path in self._files_used:
            return
        if is_saved:
            is_saved = any(f"{path}/".startswith(f"{file}/") for file in self.check.saved_files)
            if not is_saved:
                return
        elif self._updates or len(self._files_used) > _MOST_FILE_USES or not _may_be_a_checkpoint(path):
            return
        self._files_used.add(path)
        self.recorder.write(FileUse(path=path, is_saved=is_saved, **vars(here())))
        if is_saved and self.shared and threading.current_thread() is threading.main_thread():
            self.shared.note_load()
            # What came before the first load was a warm-up. A later read may be of a log or of a pool of old models.
            if not self._has_loaded or not self._updates:
                self._restart()
                self._look_and_follow()
            self._has_loaded = True

    def state_loaded(self, target: torch.nn.Module | torch.optim.Optimizer, state: object) -> None:
        if self.is_fresh or (self.check is None and self._stretches > 1):
            return
        # Modules also load state as they train, as a target network does.
        if isinstance(target, torch.optim.Optimizer) or self.stretch is None or not self.stretch.updates:
            if self.check or self.stretch is None or not self.stretch.is_over:
                self._restart()
            if self.check:
                self._look_and_follow()

    def generator_set(self) -> None:
        if self._has_loaded and self.stretch is None:
            self._look_and_follow()

    def _restart(self) -> None:
        self.stretch, self._needs_stretch, self.passes = None, True, _Passes()

    def _look_and_follow(self) -> None:
        if self.check and not self.check.transplants:
            self.look(here())
            self.history.follow_lines()

    def look(self, place: Place) -> None:
        if holders := self.history.changes(list(self._stock().holders.values())):
            self.recorder.write(Inventory(point=events.CHANGE, stretch=0, updates=0, holders=holders, **vars(place)))

    # Steps.

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():
            passes = self.passes
            # That was an evaluation with gradients on.
            if passes.awaits_backward and module.training and not passes.in_train_mode and not passes.losses:
                self.passes = _Passes()
            if not self.passes.awaits_backward:
                self._begin_pass()
                self.passes.in_train_mode = module.training
                self._note_inputs(inputs)
        if self.stretch:
            self.stretch.ran.add(id(module))

    def _note_inputs(self, inputs: object) -> None:
        if self.check is None and self._updates and not self._is_following:
            return
        tensors = [tensor for tensor in tensors_in(inputs) if not tensor.requires_grad]
        if tensors:
            describer = self._describer()
            self.passes.inputs.append(":".join(describer.digest_of(tensor) for tensor in tensors))
            self.passes.batch_size = next((len(item) for item in tensors if item.dim() and not item.is_nested), None)

    @property
    def _is_following(self) -> bool:
        return self.stretch is not None and not self.stretch.is_over

    def _begin_pass(self) -> None:
        self.history.stop()
        if self.is_fresh and not self._began_training:
            self._began_training = time.monotonic()
            self._take_inventory(events.START)
        if self._witness is not None and self.awaits_save and not self.passes.begun:
            digest = self._describer().digest_of(self._witness)
            self._witnessed[digest] = EarlierWeights(digest=digest, updates=self._updates, steps_done=self._steps_done)
        self._follow_pass()
        self.passes.begun = self.passes.awaits_backward = True

    def _follow_pass(self) -> None:
        if gap := self._take_save() if self.awaits_save else None:
            self._begin_stretch(gap)
        elif self._needs_stretch:
            self._begin_stretch(None)
        elif self.awaits_save and self.shared and not self.passes.begun:
            self._go_on_waiting(self.shared)
        elif self.stretch and not self.stretch.is_over:
            self._continue_stretch(self.stretch)

    def _go_on_waiting(self, shared: SharedFolder) -> None:
        if time.monotonic() - self._began_training > _OVERDUE_SECONDS:
            shared.note_overdue()
        # Another rank may be saving right now, and this one will know only after the backward pass.
        if rank_of_process().world_size > 1:
            self._begin_stretch(None, tentative=True)

    def _begin_stretch(self, gap: PendingSave | None, tentative: bool = False) -> None:
        self._stretches += 1
        self._needs_stretch, self.passes = False, _Passes()
        self.recorder.training.stepping.clear()
        stretch = self.stretch = OpenStretch(self._stretches, held=[] if tentative else None)
        self._write(self._stretch_event(stretch.number, after_save=gap is not None or tentative))
        if gap:
            self._write_save(gap, stretch.number)
        if gap and self.shared:
            self.shared.note_save(self._updates)
            # Several ranks wait until the update, by when all have written their files.
            if rank_of_process().world_size == 1:
                self.shared.keep_files()
        self._take_first_inventory(stretch)

    @property
    def _steps_done(self) -> int:
        return self.recorder.steps + self._uncounted_steps

    def _stretch_event(self, number: int, after_save: bool) -> Stretch:
        done, recorded, line = self._steps_done, self.recorder.steps, self.history.stopped_in
        return Stretch(number=number, steps_done=done, recorded_steps=recorded, after_save=after_save, called_from=line)

    def _take_first_inventory(self, stretch: OpenStretch) -> None:
        stock = self._take_inventory(events.FORWARD)
        rank = rank_of_process().rank
        with self._working():
            if self.is_fresh:
                stretch.copies = transplants.copy_values(stock)
            elif self.check and (places := self.check.transplants.get(str(rank))):
                transplants.transplant(stock, places, self.check.folder, rank)
                # It shows which values could be replaced.
                self._take_inventory(events.FORWARD)

    def _continue_stretch(self, stretch: OpenStretch) -> None:
        if stretch.updates and not self.passes.begun:
            self._take_inventory(events.FORWARD)
            wanted = self.check.steps if self.check else _STEPS_FOR_DIFF
            most, least = max(stretch.calls.values()), min(stretch.calls.values())
            stretch.is_over = least >= wanted or most > wanted
            self._stop_if_done(stretch)
        elif not stretch.updates and (not self.passes.begun or not self._parameters_with_gradients()):
            # The passes so far left no gradient, so they were a warm-up.
            self.passes, stretch.with_gradients = _Passes(), None
            self._take_first_inventory(stretch)

    def _stop_if_done(self, stretch: OpenStretch) -> None:
        if stretch.is_over and self.shared and (self.is_fresh or self.shared.was_loaded()):
            self._stop()

    def _stop(self) -> NoReturn:
        self._stopping = True
        self.recorder.finish()
        ending.stop(self.plan)

    def _parameters_with_gradients(self) -> set[int]:
        parameters = [param for param in self.recorder.training.tensors()[0] if param.is_leaf]
        return {id(param) for param in parameters if param.grad is not None and _is_nonzero(param.grad)}

    def backward_begins(self) -> None:
        # Compiled code and plain functions call no module.
        if not self.passes.begun or self.gap.contents:
            self._begin_pass()
        if self.stretch and self.stretch.with_gradients is None:
            self.stretch.with_gradients = self._parameters_with_gradients()

    def backward_ended(self, tensors: object) -> None:
        self.passes.awaits_backward = False
        loss = next(tensors_in(tensors), None)
        if self._is_following and loss is not None and loss.numel() == 1 and not loss.is_complex():
            self.passes.losses.append(float(local_part(loss).item()))

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.update(optimizer, skipped=bool(getattr(optimizer, "found_inf", False)))

    def update(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        self.optimizer_calls += 1
        # A wrapper and the optimizer inside it have the same groups.
        identity = id(next(parameters_of(optimizer), None))
        if self._needs_stretch or not (self._updates or self.passes.begun):
            # No pass came before it. Loaders take such a step to make the optimizer create its state.
            self._uncounted_steps -= self._first_optimizer in (None, identity)
            return
        self._first_optimizer = self._first_optimizer or identity
        if self.is_fresh and self._witness is None:
            trained = (param for param in parameters_of(optimizer) if param.grad is not None and param.numel() > 1)
            self._witness = min(trained, key=torch.Tensor.numel, default=None)
        self._uncounted_steps += skipped and identity == self._first_optimizer
        if self.stretch and not self.stretch.is_over:
            self._record_update(self.stretch, optimizer, identity, skipped)
        self._first_inputs = self._first_inputs or self.passes.inputs
        self._last_inputs = self.passes.inputs or self._last_inputs
        self._updates += 1
        self.passes = _Passes()
        if self.check and not self.is_fresh and self.stretch and self.stretch.is_over:
            self.stretch.calls[identity] += 1
            if self.stretch.calls[identity] > self.check.steps + _MOST_WARM_UP_STEPS:
                self._stop()

    def _await_gradients(self, optimizer: torch.optim.Optimizer) -> tuple[str, list[float]]:
        """Their digest and a sample. Once they are here, every rank has passed its save."""
        return self._describer().of_tensors(param.grad for param in parameters_of(optimizer) if param.grad is not None)

    def _record_update(
        self, stretch: OpenStretch, optimizer: torch.optim.Optimizer, identity: int, skipped: bool
    ) -> None:
        parameters = list(parameters_of(optimizer))
        gradients, sample = self._await_gradients(optimizer)
        if not stretch.updates:
            if not self._is_confirmed(stretch):
                self.stretch = None
                return
            self._take_inventory(events.UPDATE)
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
            )
        )

    def _is_confirmed(self, stretch: OpenStretch) -> bool:
        """Whether the stretch is one to record. In the fresh run, this also keeps what the resumed runs will need."""
        if not self.is_fresh or self.shared is None:
            return True
        if not self._has_kept_files(self.shared):
            return False
        self._commit(stretch, self.shared)
        return True

    def _has_kept_files(self, shared: SharedFolder) -> bool:
        """Keeps them if any rank has saved since the last update."""
        if not shared.was_saved(self._updates):
            return False
        with self._working():
            shared.keep_files()
        return True

    def _commit(self, stretch: OpenStretch, shared: SharedFolder) -> None:
        held, stretch.held = stretch.held or [], None
        for event in held:
            self.recorder.write(event)
        with self._working():
            transplants.store(stretch.copies or {}, shared.folder, rank_of_process().rank)
        stretch.copies = None

    def _write_final_save(self, gap: PendingSave) -> None:
        """The script ended with it."""
        self.stretch = None
        self._write(self._stretch_event(self._stretches + 1, after_save=True))
        self._write_save(gap, self._stretches + 1)

    def finish(self) -> None:
        self.history.stop()
        if self._stopping:
            return
        if self.awaits_save and (gap := self._take_save()):
            self._write_final_save(gap)
        error = getattr(sys, "last_value", None)
        if self.check and error is not None:
            message = " ".join(f"{type(error).__name__}: {error}".split())
            self._write(Raised(message=clip(message, 600), **vars(here(error))))
            self._take_inventory(events.FAILURE, error)


def _is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def _is_nonzero(gradient: torch.Tensor) -> bool:
    local = local_part(gradient)
    return local.layout != torch.strided or bool(local.any())


def _may_be_a_checkpoint(path: str) -> bool:
    if is_installed(path):
        return False
    named = [os.path.abspath(word.rpartition("=")[2]) for word in sys.argv[1:]]
    return path.endswith(_CHECKPOINT_SUFFIXES) or (path in named and not os.path.lexists(path))
