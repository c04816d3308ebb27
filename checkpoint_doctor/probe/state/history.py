"""Follows a resume line by line, from its first load to its first step, to see which line changed what."""

import collections
import dis
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ...base.frames import frames
from ...recording.events import Place
from ...recording.places import Line, here, is_ours, is_users, label, place_at
from .. import budgets

# A framework calls these by convention, and they would all count as the one line that started it.
_CALLBACKS = ("on_", "configure_", "setup")
_LOADER = "load_state_dict"
# The instructions that change no object and no variable.
_INERT = re.compile(r"(LOAD|BUILD|BINARY|UNARY|COMPARE|IS|POP|JUMP|RETURN|PUSH|KW|TO|NOT|EXTENDED)_|NOP|CACHE|RESUME")


class History:
    def __init__(self, look: Callable[[Place], None]) -> None:
        """`look` is called after a line has run. Its place is empty where several lines have run unobserved."""
        self._look = look
        # By each followed frame's id, the line that it is running.
        self._lines: dict[int, int] = {}
        self._visits = collections.Counter[tuple[str, int, CodeType | None]]()
        self._missed: dict[Line, None] = {}
        self._spent, self._pid = 0.0, os.getpid()
        self.is_following = False
        # False once time has run out, so that a line may never have been looked at.
        self.is_complete = True

    def take_missed(self) -> list[str]:
        """The lines that have run with no look after them, since this was last asked."""
        missed, self._missed = [label(*line) for line in self._missed], {}
        return missed

    def follow_lines(self) -> None:
        """Of the user's running functions, and of callbacks. A debugger or a coverage tool keeps its place."""
        if sys.gettrace() not in (None, self._called):
            return
        self.is_following = True
        sys.settrace(self._called)
        for frame in frames():
            if is_users(frame.f_code.co_filename) and frame.f_trace is None:
                self._lines[id(frame)] = frame.f_lineno
                frame.f_trace = self._trace

    def stop(self) -> Place | None:
        """Gives the line that is still running, if lines were being followed."""
        if not self.is_following:
            return None
        self.is_following = False
        sys.settrace(None)
        running = self._running_frame()
        for frame in frames():
            frame.f_trace = None
        return place_at(running.f_code.co_filename, running.f_lineno) if running else Place()

    def _running_frame(self) -> FrameType | None:
        return next((frame for frame in frames() if frame.f_trace == self._trace), None)

    def _called(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        is_loader = code.co_name == _LOADER and not is_ours(code.co_filename)
        if not is_loader and not (code.co_name.startswith(_CALLBACKS) and is_users(code.co_filename)):
            return None
        # A loader's worker inherits the trace, and must not touch the GPU.
        if os.getpid() != self._pid:
            return None
        # What has changed so far is not this call's doing.
        outer = self._running_frame()
        if outer is None or not self._after_line(outer.f_code, outer.f_lineno, code):
            return None
        if is_loader:
            self.follow_lines()
        _ = frame.f_locals
        if not is_users(code.co_filename):
            frame.f_trace_lines = False
            return self._loader_ended
        self._lines[id(frame)] = frame.f_lineno
        return self._trace

    def _loader_ended(self, frame: FrameType, event: str, _: object) -> None:
        """A library may load a value and change it again, all within one line of the user's."""
        if self.is_following and event == "return":
            self._timed_look(here())
            _ = frame.f_locals

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if not self.is_following or event not in ("line", "return"):
            return self._trace
        code, coming = frame.f_code, frame.f_lineno
        finished, self._lines[id(frame)] = self._lines[id(frame)], coming
        has_looked = finished in _active_lines(code) and self._after_line(code, finished)
        # What the end of a long loop changed must not pass for the next line's doing.
        if self._missed and coming in _active_lines(code) and self._is_due(code, coming):
            self._timed_look(Place())
            has_looked = True
        if has_looked:
            # Python writes f_locals back into the frame after this call, and the search has emptied it.
            _ = frame.f_locals
        return self._trace

    def _is_due(self, code: CodeType, line: int, before: CodeType | None = None) -> bool:
        return self.is_complete and self._visits[code.co_filename, line, before] < budgets.LOOKS_AT_A_LINE

    def _after_line(self, code: CodeType, line: int, before: CodeType | None = None) -> bool:
        """True if it has looked."""
        if not self._is_due(code, line, before):
            self._missed[code.co_filename, line] = None
            return False
        self._visits[code.co_filename, line, before] += 1
        self._timed_look(place_at(code.co_filename, line))
        return True

    def _timed_look(self, place: Place) -> None:
        began = time.thread_time()
        self._look(place)
        self._spent += time.thread_time() - began
        self.is_complete = self._spent <= budgets.LINE_BY_LINE_SECONDS


@functools.lru_cache(maxsize=256)
def _active_lines(code: CodeType) -> set[int]:
    """Those that call or assign. Most lines of a long call only name its arguments."""
    operations = code.co_code
    return {
        line
        for start, end, line in code.co_lines()
        if line is not None and not all(_INERT.match(dis.opname[operation]) for operation in operations[start:end:2])
    }
