"""One process under `run --exact`. The hooks tell it what the script does, and it tells those whom that concerns."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ...base.errors import CheckpointError
from ...base.frames import frames, module_of
from ...base.host import rank_and_world_size
from ...checkpoints.live.loaders.following import Cursor
from ...checkpoints.live.torch_internals import optimized_parameters
from .loads import Loads, record_of
from .optimizer_states import optimizer_state_in
from .recorder import Recorder
from .resume import Resume
from .saves import path_of
from .scalers import Scalers
from .timeline import Timeline


class Session:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.timeline, self.scalers, self._loads = Timeline(), Scalers(), Loads()
        self.recorder = Recorder(self.timeline, self.scalers, say)
        self._say_line = say
        self._has_backward = self._has_loaded_optimizer = self._is_copy_newer_than_load = False

    def _say(self, text: str, is_alike_on_all_ranks: bool = True) -> None:
        rank, world_size = rank_and_world_size()
        if rank == 0 or not is_alike_on_all_ranks:
            self._say_line(text if is_alike_on_all_ranks or world_size == 1 else f"rank {rank}: {text}")

    @property
    def _resuming(self) -> Resume | None:
        """From the load to the first backward pass."""
        resume = self.recorder.resume
        return resume if resume and resume.gap is self.timeline.gap else None

    @property
    def _waiting(self) -> Resume | None:
        """From the load to the first forward pass."""
        resume = self.recorder.resume
        return resume if resume and resume.is_waiting else None

    # Loaders.

    def iterated(self, cursor: Cursor) -> None:
        """While a resume waits, it begins at its first batch. Lightning, for one, calls `set_epoch` only after this."""
        if not self.timeline.is_training_thread:
            cursor.begin()
        elif not self._waiting and not (self.recorder.resume and self.recorder.resume.starts_again(cursor)):
            self.recorder.loader_used(cursor)
            self.timeline.feed_of(cursor.followed)
            if self.recorder.resume:
                self.recorder.resume.iterated(cursor)
            else:
                cursor.begin()

    def asked(self, cursor: Cursor) -> None:
        if not self.timeline.is_training_thread:
            return
        if resume := self._waiting:
            resume.asked(cursor)
        elif cursor.progress is None:
            self.iterated(cursor)
        if cursor.progress is None:
            cursor.begin()
        self.recorder.loader_used(cursor)
        self.timeline.asked(cursor)
        self.recorder.fetching(cursor)

    # Steps.

    @property
    def awaits_step(self) -> bool:
        return self.timeline.awaits_step or self._resuming is not None

    def training_begins(self, inputs: object) -> None:
        """`inputs` is None for a step that is first seen at its backward pass."""
        if resume := self._resuming:
            if not resume.training_begins(inputs):
                return
            self.scalers.restore(resume.record.scalers)
            self.timeline.gap.step = None
        if self.timeline.training_begins():
            self.recorder.step_began(inputs)

    def forward_ended(self, is_training: bool) -> None:
        self.timeline.forward_ended(is_training)
        if not is_training and (resume := self._waiting):
            resume.evaluated()

    def backward_begins(self) -> None:
        self.timeline.thread = threading.get_ident()
        if self.awaits_step:
            self.training_begins(None)

    def backward_ended(self) -> None:
        self._has_backward = True
        self.timeline.backward_ended()
        if (resume := self.recorder.resume) and not resume.is_over:
            if resume.is_waiting:
                # It has had no batch yet, so that was a warm-up, unless an update follows.
                resume.gap = self.timeline.gap
            # A compiled optimizer's updates are not seen.
            if not self.timeline.is_warming_up:
                resume.report(self.recorder.saves.other_files.mismatch)
        elif (load := self._loads.with_optimizer) and not self._has_loaded_optimizer and load.has_side_file:
            self._say(f"{load.shown}: no optimizer was loaded, so this is not taken for a resume.")
        self._loads.clear()

    def updated(self) -> None:
        # The gradients came from torch.autograd.grad, or from a compiled step.
        if not self._has_backward and self.timeline.gap.step:
            self.backward_ended()
        if self._has_backward and (resume := self.recorder.resume) and not resume.is_over:
            resume.report(self.recorder.saves.other_files.mismatch)
        self._has_backward = False
        self.timeline.updated()

    # Files. Compiled code opens those of torch.save and safetensors, and Python does not report that.

    def writing(self, destination: object) -> None:
        if path := path_of(destination):
            self.recorder.saves.other_files.written(path)

    def copied(self, state_dict: Any) -> None:
        self._is_copy_newer_than_load = True
        self.recorder.copied(state_dict)

    @property
    def _may_resume(self) -> bool:
        has_trained_on = self.recorder.resume is not None and self._resuming is None
        return self.timeline.is_warming_up and not has_trained_on

    def loading(self, source: object, loaded: object = None) -> None:
        if self._may_resume:
            states = optimizer_state_in(loaded)
            self._loads.add(source, has_optimizer=bool(states))
            if path := path_of(source):
                self.recorder.saves.other_files.read(path)
            self._is_copy_newer_than_load = False
            if states and isinstance(states[0], torch.optim.Optimizer):
                self.optimizer_loaded(states[0])

    def optimizer_loaded(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._may_resume:
            return
        load = self._loads.of_the_resume()
        # accelerate, for one, loads a new optimizer with its own state dict.
        if self._is_copy_newer_than_load and (load is None or not optimizer.state):
            return
        self._has_loaded_optimizer = True
        # safe_resume restores all this itself.
        if any(".checkpoints.resume." in module_of(frame) for frame in frames()):
            return
        self.timeline.thread = threading.get_ident()
        self.timeline.note_gpu(next(iter(optimized_parameters(optimizer)), None))
        if not (self._resuming and load and self._resuming.name == load.shown):
            self.recorder.resume = None
            try:
                record, own = record_of(load)
            except (CheckpointError, OSError) as error:
                self.timeline.doubts_leads = True
                if not (load and self.recorder.saves.has_written(load.side_name)):
                    self._say(f"{load.shown + ': ' if load else ''}the resume is not exact, because {error}.")
                return
            assert load and load.path
            self.recorder.saves.folders.add(load.folder)
            # A run that goes back to its own save must stay as it would be without us.
            if own.process != self.recorder.process:
                self.recorder.saves.other_files.resumed(load.path, record.other_files)
                self.recorder.resume = Resume(load.shown, record, own, self.timeline, self._say)
        if resume := self._waiting:
            self.timeline.doubts_leads = False
            resume.loaded()
            self.scalers.restore(resume.record.scalers)
