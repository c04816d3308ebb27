"""Records by which of the user's lines each load, and then training, is reached. Edits are made from these."""

import os
import sys
from types import ModuleType

from ...base.frames import frames
from ...recording.events import CallStack, SourceLine
from ...recording.places import here, is_users
from .. import budgets
from .observer import Observer
from .phases import BACKWARD
from .recorder import Recorder

_EDITABLE_LOADS = ("torch.load", "safetensors")


class CallStacks(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._write = recorder.write
        self._noted: dict[tuple[SourceLine, ...], set[str | None]] = {}
        self._has_trained = False

    def loading(self, kind: str, path: str | None) -> None:
        if kind in _EDITABLE_LOADS and self._note(kind, path):
            # A backward pass before the load, as in a search for a batch size, is not the start of training.
            self._has_trained = False

    def entered(self, phase: str) -> None:
        if phase == BACKWARD and not self._has_trained:
            self._has_trained = True
            self._note("backward", None)

    def _note(self, call: str, path: str | None) -> bool:
        """False if it is left out."""
        lines = _users_lines()
        paths = self._noted.setdefault(tuple(lines), set())
        if path in paths or len(paths) >= budgets.LOADS_FROM_ONE_LINE:
            return False
        paths.add(path)
        place, modules = here(), _users_modules()
        self._write(
            CallStack(call=call, location=place.location, via=place.via, path=path, lines=lines, modules=modules)
        )
        return True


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
