"""The calls that `run --exact` follows. A fault of ours turns it off, and never ends the script's training."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...base.host import rank_and_world_size
from ...base.patches import Function, Layer, Patches
from ...checkpoints.live.loaders import following
from ...checkpoints.live.torch_internals import not_compiled
from .forward_passes import ForwardPasses
from .session import Session

_FILE_EVENTS = frozenset({"open", "os.rename", "os.link", "os.rmdir", "shutil.copyfile"})
_DCP = "torch.distributed.checkpoint"
_active: list["Exact"] = []


class Exact:
    """It is on from when it is made."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._is_on = say, True
        self.session = session = Session(say)
        self._patches = patches = Patches(Layer.EXACT, self._fail)
        self._forward_passes = ForwardPasses(session, self.call)
        self._step_hook = register_optimizer_step_post_hook(self._stepped())
        patches.add("torch:autograd.backward", self._backward)
        patches.add("torch:save", functools.partial(self._writer, ("obj", "f"), False))
        patches.add("safetensors.torch:save_file", functools.partial(self._writer, ("tensors", "filename"), True))
        patches.add(f"{_DCP}.state_dict_saver:save", self._folder_writer)
        patches.add(f"{_DCP}.state_dict_saver:async_save", self._folder_writer)
        patches.add("torch:load", self._after(lambda loaded, source: session.loading(source, loaded)))
        patches.add(f"{_DCP}.state_dict_loader:load", self._folder_reader)
        patches.add("torch.optim:Optimizer.state_dict", self._after(lambda state, _: session.copied(state)))
        patches.add("torch.optim:Optimizer.load_state_dict", self._after(lambda _, own: session.optimizer_loaded(own)))
        patches.add("torch.amp:GradScaler.__init__", self._after(lambda _, own: session.scalers.made(own)))
        patches.add("torch.amp:GradScaler.load_state_dict", self._after(lambda _, own: session.scalers.loaded(own)))
        patches.add("torch.distributed:destroy_process_group", self._leaving, optional=True)
        following.follow_loaders()
        following.listeners.append(session)
        _active.append(self)
        _watch_process()

    def disable(self) -> None:
        self.call(self.session.recorder.close)
        self._turn_off()

    def _turn_off(self) -> None:
        if self._is_on:
            self._is_on = False
            _active.remove(self)
            following.listeners.remove(self.session)
            self._step_hook.remove()
            self._forward_passes.undo()
            self._patches.undo()

    def _fail(self, error: Exception) -> None:
        self._say(f"--exact is off from here on, because it failed: {error!r}")
        self._turn_off()

    def call(self, function: Function, *args: object) -> Any:
        if not self._is_on:
            return None
        try:
            return function(*args)
        except Exception as error:
            self._fail(error)
            return None

    def opened(self, path: object) -> None:
        """safetensors is about to read this file."""
        self.call(self.session.loading, path)

    def _after(self, note: Function) -> Callable[[Function], Function]:
        """`note` gets the call's result, and its first argument."""

        def wrap(plain: Function) -> Function:
            @functools.wraps(plain)
            def noted(*args: object, **options: object) -> object:
                result = plain(*args, **options)
                self.call(note, result, args[0] if args else options.get("f"))
                return result

            return noted

        return wrap

    def _stepped(self) -> Function:
        @not_compiled
        def note() -> None:
            if not self._forward_passes.is_inside:
                self.call(self.session.updated)

        return lambda *_: None if torch.compiler.is_compiling() else note()

    def _backward(self, plain: Function) -> Function:
        passes, session = self._forward_passes, self.session

        @not_compiled
        def begin() -> bool:
            # Activation checkpointing runs passes of its own inside the script's.
            if passes.is_inside or not self._is_on:
                return False
            self.call(session.backward_begins)
            passes.is_inside = True
            return True

        @not_compiled
        def end() -> None:
            passes.is_inside = False
            self.call(session.backward_ended)
            self.call(passes.narrow)

        @functools.wraps(plain)
        def backward(*args: object, **options: object) -> object:
            if not begin():
                return plain(*args, **options)
            try:
                return plain(*args, **options)
            finally:
                end()

        return backward

    def _writer(self, names: tuple[str, str], may_hide_optimizer: bool, plain: Function) -> Function:
        @functools.wraps(plain)
        def write(*args: object, **options: object) -> object:
            given = options | dict(zip(names, args, strict=False))
            saved, destination = given.get(names[0]), given.get(names[1])
            self.call(self.session.writing, destination)
            if (save := self.call(self.session.recorder.saving, saved, may_hide_optimizer)) is None:
                return plain(*args, **options)
            with self.session.recorder.saves.writing(save, destination):
                result = plain(*args, **options)
            self.call(self.session.recorder.saves.written, save, destination)
            return result

        return write

    def _folder_writer(self, plain: Function) -> Function:
        """An object that gives its own state dict does so inside the call. Only the first rank writes `.metadata`."""

        @functools.wraps(plain)
        def write(state_dict: object, *args: object, **options: Any) -> object:
            result, session = plain(state_dict, *args, **options), self.session
            metadata = _metadata_path(options, "storage_writer")
            if (
                rank_and_world_size()[0] == 0
                and session.timeline.is_training_thread
                and (save := self.call(session.recorder.saving, state_dict, True))
            ):
                written = functools.partial(self.call, session.recorder.saves.written, save, metadata)
                future = getattr(result, "upload_completion", result)
                if isinstance(future, Future):
                    future.add_done_callback(lambda done: done.exception() or written())
                else:
                    written()
            return result

        return write

    def _folder_reader(self, plain: Function) -> Function:
        @functools.wraps(plain)
        def read(*args: object, **options: Any) -> object:
            self.call(self.session.loading, _metadata_path(options, "storage_reader"))
            return plain(*args, **options)

        return read

    def _leaving(self, plain: Function) -> Function:
        @functools.wraps(plain)
        def destroy_process_group(group: object = None) -> object:
            if group is None or group is torch.distributed.group.WORLD:
                self.call(self.session.recorder.leave_ranks)
            return plain(group)

        return destroy_process_group


def _metadata_path(options: dict[str, Any], storage: str) -> str | None:
    folder = options.get("checkpoint_id") or getattr(options.get(storage), "path", None)
    return os.path.join(folder, ".metadata") if isinstance(folder, str | os.PathLike) else None


@functools.cache
def _watch_process() -> None:
    """None of these can be taken back."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _FILE_EVENTS and _active:
            _active[-1].call(_active[-1].session.recorder.saves.audited, event, arguments)

    def at_exit() -> None:
        for exact in list(_active):
            exact.call(exact.session.recorder.close)

    def in_fork() -> None:
        for exact in _active:
            exact.session.recorder.start_afresh()

    sys.addaudithook(audit)
    atexit.register(at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_fork)
