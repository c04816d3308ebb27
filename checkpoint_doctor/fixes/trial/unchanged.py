"""The run with no fix. It records by which of the user's lines each load, and then training, is reached."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from ...base.imports import after_import, replace_everywhere
from ...recording.events import CallStack, SourceLine
from ...recording.places import frames, here, is_users
from ...recording.plan import ProbePlan
from ...recording.writer import Writer
from ..fix import Fix

Function = Callable[..., object]
# A data set may call torch.load for every sample.
_MOST_FILES_FROM_ONE_STACK = 8


class Unchanged(Fix):
    name = "unchanged"
    summary = "no change"
    needs_cuda = False

    def install(self, plan: ProbePlan) -> None:
        import torch

        stacks = _Stacks(plan.recording)

        def watch_safetensors(module: ModuleType) -> None:
            replace_everywhere(module.safe_open, stacks.noting("safetensors", module.safe_open, "filename"))

        torch.load = torch.serialization.load = stacks.noting("torch.load", torch.load, "f")
        vars(torch.autograd)["backward"] = stacks.noting("backward", torch.autograd.backward)
        after_import("safetensors", watch_safetensors)


class _Stacks:
    def __init__(self, recording: str) -> None:
        self._recording = recording
        self._noted: dict[tuple[SourceLine, ...], set[str | None]] = {}
        self._has_trained = False

    def noting(self, call: str, original: Function, file_argument: str = "") -> Function:
        @functools.wraps(original, updated=())
        def noted(*args: object, **kwargs: object) -> object:
            if file_argument or not self._has_trained:
                # Without the stack there is no edit, which must not cost the script its run.
                with contextlib.suppress(Exception):
                    self._note(call, args[0] if args and file_argument else kwargs.get(file_argument))
            return original(*args, **kwargs)

        return noted

    def _note(self, call: str, file: object) -> None:
        if call == "backward":
            self._has_trained = True
        lines = _users_lines()
        paths = self._noted.setdefault(tuple(lines), set())
        if not isinstance(file, str | os.PathLike):
            file = getattr(file, "name", None)
        path = os.path.abspath(file) if isinstance(file, str | os.PathLike) else None
        if path in paths or len(paths) >= _MOST_FILES_FROM_ONE_STACK:
            return
        paths.add(path)
        # A backward pass before the load, as in a search for a batch size, is not the start of training.
        self._has_trained = call == "backward"
        place = here()
        event = CallStack(
            call=call, location=place.location, via=place.via, path=path, lines=lines, modules=_users_modules()
        )
        with contextlib.closing(Writer(self._recording)) as writer:
            writer.write(event)


def _users_lines() -> list[SourceLine]:
    lines = [
        SourceLine(path=os.path.realpath(frame.f_code.co_filename), line=frame.f_lineno, function=frame.f_code.co_name)
        for frame in frames()
        if is_users(frame.f_code.co_filename)
    ]
    return lines[::-1]


def _users_modules() -> dict[str, str]:
    files = {
        name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if type(module) is ModuleType
    }
    return {
        name: os.path.realpath(file)
        for name, file in files.items()
        if isinstance(file, str) and is_users(file) and file.endswith(".py")
    }
