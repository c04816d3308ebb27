"""The running functions, and their variables."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From this one outwards, or else from the caller's.

    Leave no function's own frame in its variables: that cycle keeps those of all its callers until a collection.
    """
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps that snapshot, which would outlive the script's own `del`.
    is_kept = type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # A tracer writes it back into the frame. A fourth reference means that the script holds it too, from locals().
    if is_kept and frame.f_trace is None and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables
