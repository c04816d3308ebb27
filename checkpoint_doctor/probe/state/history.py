"""Follows a resume line by line, from its first load to its first step, to see which line changed what."""

import dataclasses
import linecache
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ...recording.events import Place
from ...recording.places import frames, is_users, label
from ...recording.state_events import VARIABLE, Holder, Value
from .. import budgets

_CALLBACKS = ("on_", "configure_", "setup")


class History:
    def __init__(self, look: Callable[[Place], None]) -> None:
        # Called after a line has run.
        self._look = look
        self._digests: dict[str, dict[str, Value]] = {}
        self._names: list[tuple[str, list[str]]] = []
        self._lines: dict[int, int] = {}
        self._visits: dict[tuple[str, int, CodeType | None], int] = {}
        self._spent = 0.0
        self._tracing = False
        # The innermost followed line that was running when the following stopped.
        self.stopped_in: str | None = None

    def changes(self, holders: list[Holder]) -> list[Holder] | None:
        """The holders, with digests for those that changed since the last call. None if none did."""
        result = []
        for holder in holders:
            values = holder.values or {}
            # A variable's tensors are mostly the loaded checkpoint itself.
            kept = {path: _brief(value) for path, value in values.items() if holder.role != VARIABLE or not path}
            brief = dataclasses.replace(holder, values=None)
            if kept != self._digests.get(holder.name):
                self._digests[holder.name] = brief.values = kept
            result.append(brief)
        # A module that was unpickled may take another's place, with no value changed.
        names, self._names = self._names, [(item.name, item.aliases) for item in result if item.role != VARIABLE]
        return result if names != self._names or any(holder.values is not None for holder in result) else None

    def follow_lines(self) -> None:
        """Of the user's running functions, and of callbacks. A debugger or a coverage tool keeps its place."""
        if self._spent > budgets.LINE_BY_LINE_SECONDS or sys.gettrace() not in (None, self._called):
            return
        self._tracing = True
        sys.settrace(self._called)
        for frame in frames():
            if is_users(frame.f_code.co_filename):
                self._lines.setdefault(id(frame), frame.f_lineno)
                frame.f_trace = self._trace

    def stop(self) -> None:
        if self._tracing:
            self._tracing = False
            sys.settrace(None)
            followed = [frame for frame in frames() if frame.f_trace is not None]
            saw_every_line = followed and self._spent <= budgets.LINE_BY_LINE_SECONDS
            self.stopped_in = label(followed[0].f_code.co_filename, followed[0].f_lineno) if saw_every_line else None
            for frame in followed:
                frame.f_trace = None

    def _called(self, frame: FrameType, event: str, _: object) -> Any:
        """A framework calls these by convention, and they would all count as the one line that started it."""
        code = frame.f_code
        if not code.co_name.startswith(_CALLBACKS) or not is_users(code.co_filename):
            return None
        users = (item for item in frames(frame) if item is not frame and is_users(item.f_code.co_filename))
        outer = next(users, None)
        # What has changed so far is not this callback's doing.
        if outer is None or not self._after_line(outer.f_code.co_filename, outer.f_lineno, code):
            return None
        self._lines[id(frame)] = frame.f_lineno
        _ = frame.f_locals
        return self._trace

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._tracing or event not in ("line", "return"):
            return self._trace
        finished = self._lines.get(id(frame), frame.f_lineno)
        self._lines[id(frame)] = frame.f_lineno
        if self._after_line(frame.f_code.co_filename, finished):
            # Python writes f_locals back into the frame after this call, and the search has emptied it.
            _ = frame.f_locals
        return self._trace

    def _after_line(self, filename: str, line: int, before: CodeType | None = None) -> bool:
        """Looks, and gives True. But what runs again and again is looked at ever more rarely."""
        visits = self._visits[filename, line, before] = self._visits.get((filename, line, before), 0) + 1
        if self._spent > budgets.LINE_BY_LINE_SECONDS or (visits >= 8 and visits.bit_count() > 1):
            return False
        began = time.process_time()
        self._look(Place(location=label(filename, line), source=linecache.getline(filename, line).strip()[:300]))
        self._spent += time.process_time() - began
        return True


def _brief(value: Value) -> Value:
    return dataclasses.replace(value, text=None, sample=None, incidental=None)
