"""Wraps the calls that only the tracker needs to see: saves, backward passes, a scaler's steps and file accesses."""

import concurrent.futures
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...base.imports import after_import
from ...recording.events import Fault, Place
from ...recording.plan import ProbePlan
from .. import torch_internals as internals
from ..guard import accesses
from ..hooks.probe import ObserverMaker
from ..recorder.recorder import Recorder
from .history import History
from .late_save import LateSaveTracker
from .tracker import StateTracker

Function = Callable[..., Any]
# The module and name of each function that writes tensors, and the position and name of the argument that has them.
_WRITERS = (
    ("torch", "save", 0, "obj"),
    ("torch.serialization", "save", 0, "obj"),
    ("safetensors.torch", "save_file", 0, "tensors"),
    ("safetensors.torch", "save", 0, "tensors"),
)
_OUR_SAVE = "checkpoint_doctor.checkpoints.save.collect"


class _Hooks:
    def __init__(self, plan: ProbePlan) -> None:
        self.plan = plan
        self.tracker: StateTracker | None = None
        self.in_backward = False
        # The threads that are inside `call`. Its own file accesses must not come back to it.
        self.calling: set[int] = set()

    def follow(self, recorder: Recorder) -> StateTracker:
        """Called again in a forked process."""
        saves_late = self.plan.check_resume and self.plan.check_resume.copied_after
        self.tracker = (LateSaveTracker if saves_late else StateTracker)(recorder, self.plan, History(self._look))
        return self.tracker

    def _look(self, place: Place) -> None:
        self.call(StateTracker.look, place)

    def call(self, action: Callable[..., None], *args: object) -> None:
        """The tracker's fault must never be the script's."""
        tracker, thread = self.tracker, threading.get_ident()
        if tracker is None or thread == tracker.working_thread or thread in self.calling:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        self.calling.add(thread)
        try:
            with internals.plain_tensor_calls():
                action(tracker, *args)
        except Exception as error:
            self.tracker = None
            print(
                f"ckpt-doctor: the probe can no longer follow the state. Training goes on. {error!r}", file=sys.stderr
            )
            with contextlib.suppress(Exception):
                tracker.recorder.write(Fault(message=repr(error)))
        finally:
            self.calling.discard(thread)

    @property
    def awaits_save(self) -> bool:
        return self.tracker is not None and self.tracker.awaits_save

    def writer(self, original: Function, position: int, name: str) -> Function:
        @functools.wraps(original)
        def write(*args: object, **options: object) -> object:
            if self.tracker is None or not self.awaits_save:
                return original(*args, **options)
            with self.tracker.gap.writing():
                self.call(StateTracker.saving, args[position] if len(args) > position else options.get(name))
                return original(*args, **options)

        return write

    def collector(self, original: Function) -> Function:
        @functools.wraps(original)
        def collect(*args: object, **options: object) -> object:
            state = original(*args, **options)
            if self.awaits_save:
                self.call(StateTracker.saving, state)
            return state

        return collect

    def generator_setter(self, original: Function) -> Function:
        """A library sets the state and draws from it again, all within one line of the user's."""

        @functools.wraps(original)
        def set_state(*args: object, **options: object) -> None:
            original(*args, **options)
            self.call(StateTracker.generator_set)

        return set_state

    def backward(self, original: Function) -> Function:
        @functools.wraps(original)
        def backward(tensors: object, *args: object, **options: object) -> object:
            # Activation checkpointing runs passes of its own inside the script's.
            if self.in_backward:
                return original(tensors, *args, **options)
            self.call(StateTracker.backward_begins)
            self.in_backward = True
            try:
                result = original(tensors, *args, **options)
            finally:
                self.in_backward = False
            self.call(StateTracker.backward_ended, tensors)
            return result

        return backward

    def scaler_step(self, original: Function) -> Function:
        @functools.wraps(original)
        def step(scaler: object, optimizer: object, *args: object, **options: object) -> object:
            calls = self.tracker and self.tracker.optimizer_calls
            result = original(scaler, optimizer, *args, **options)
            if self.tracker and self.tracker.optimizer_calls == calls:
                self.call(type(self.tracker).update, optimizer, True)
            return result

        return step

    def in_background(self, original: Function) -> Function:
        """For Thread.start, and for Executor.submit, which gives a future."""

        @functools.wraps(original)
        def start(owner: Any, /, *args: object, **options: object) -> object:
            future = original(owner, *args, **options)
            # A pool's own threads never end, and a loader's feeders are daemons.
            is_task = future is not None or not (owner.daemon or "ThreadPoolExecutor" in owner.name)
            if self.tracker and self.awaits_save and is_task:
                self.tracker.gap.background.append(future or owner)
            return future

        return start

    def written(self, path: str) -> None:
        if self.tracker and self.awaits_save:
            self.tracker.gap.files[path] = None

    def deleted(self, url: str) -> None:
        if self.tracker:
            self.tracker.gap.files.pop(url, None)

    def stay_out_of_compiled_code(self, _: object) -> None:
        vars(self)["call"] = torch.compiler.disable(self.call)


def install(plan: ProbePlan) -> ObserverMaker:
    hooks = _Hooks(plan)

    def wrap_writer(name: str, position: int, argument: str, module: object) -> None:
        setattr(module, name, hooks.writer(getattr(module, name), position, argument))

    for module, name, position, argument in _WRITERS:
        after_import(module, functools.partial(wrap_writer, name, position, argument))
    # save_checkpoint writes its zip itself.
    after_import(_OUR_SAVE, lambda module: vars(module).update(collect=hooks.collector(module.collect)))
    internals.untyped.autograd.backward = hooks.backward(torch.autograd.backward)
    internals.untyped.amp.GradScaler.step = hooks.scaler_step(torch.amp.GradScaler.step)
    after_import("torch._dynamo", hooks.stay_out_of_compiled_code)
    if plan.check_resume and not plan.check_resume.is_fresh:
        for package in (torch, torch.random, torch.cuda, torch.cuda.random):
            vars(package).update(set_rng_state=hooks.generator_setter(package.set_rng_state))
    if plan.check_resume:
        for owner, name in ((threading.Thread, "start"), (concurrent.futures.ThreadPoolExecutor, "submit")):
            setattr(owner, name, hooks.in_background(getattr(owner, name)))
        accesses.on_write.append(hooks.written)
        accesses.on_delete.append(hooks.deleted)
        accesses.on_read.append(lambda path: hooks.call(StateTracker.file_used, path, True))
        accesses.on_miss.append(lambda path: hooks.call(StateTracker.file_used, path, False))
    return hooks.follow
