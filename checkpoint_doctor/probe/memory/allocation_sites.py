"""The lines of the user's code that made tensors, arrays and other objects, or that add to a holder.

A search is dozens of times slower while tracemalloc runs, and stopping it forgets every trace. So the traces of the
newest objects are copied out first, and the search comes afterwards.
"""

import contextlib
import ctypes
import gc
import linecache
import re
import sys
import tracemalloc
import types
from collections import Counter
from collections.abc import Iterable

from ...base.frames import frames
from ...recording.places import Line, first_users, is_users, label, users_label
from .. import budgets
from ..objects.edges import is_tensor
from ..objects.search import Slot
from .cpu_meter import Allocation

# A class, or the code of a frame or a function.
Kind = type | types.CodeType


def allocated_at(allocations: Iterable[Allocation]) -> str | None:
    """The line that made most of these bytes."""
    sizes: Counter[Line] = Counter()
    for allocation in sorted(allocations, key=lambda allocation: -allocation.nbytes)[: budgets.LOOKED_UP_ALLOCATIONS]:
        if place := first_users(allocation.stack):
            sizes[place] += allocation.nbytes
    return label(*sizes.most_common(1)[0][0]) if sizes else None


def stored_at(holder: Slot) -> str | None:
    """The line that adds to the holder, where the user's source has exactly one that could."""
    # A cache around a function fills itself.
    if callable(holder.value):
        return None
    name = re.escape(str(holder.key).rpartition(".")[2])
    adds = re.compile(
        rf"^[^#]*\b{name}\b\s*(\+=|(\[.*\])?\.(append|appendleft|extend|insert|add|update|put)\(|\[.*\]\s*\+?=[^=]|=[^=].*\b{name}\b(?!\.\w+\s*$))"
    )
    files = {frame.f_code.co_filename for frame in frames()}
    with contextlib.suppress(AttributeError, KeyError):
        files.add(sys.modules[type(holder.parent.value).__module__].__file__ or "")  # type: ignore[union-attr]
    found = [
        label(file, number)
        for file in filter(is_users, files)
        for number, line in enumerate(linecache.getlines(file), 1)
        if adds.match(line)
    ]
    return found[0] if len(found) == 1 else None


def newest_objects(with_oldest_generation: bool = True) -> list[object]:
    """Oldest first. The youngest are listed first of all, or the result would hold itself and outlive its use."""
    young = gc.get_objects(0)[-budgets.NEWEST_OBJECTS :]
    old = gc.get_objects(2)[-budgets.NEWEST_OBJECTS :] if with_oldest_generation else []
    return old + gc.get_objects(1)[-budgets.NEWEST_OBJECTS :] + young


def promotions() -> int:
    """How many collections have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def kind_of(item: object) -> Kind:
    if type(item) is types.FrameType:
        return item.f_code
    return item.__code__ if type(item) is types.FunctionType else type(item)


def start_tracing() -> bool:
    """False if the script uses tracemalloc itself."""
    if tracemalloc.is_tracing():
        return False
    tracemalloc.start(budgets.TRACED_FRAMES)
    return True


class AllocationSites:
    """Those of one step, by tracemalloc. Making one stops the tracing.

    It goes by ids, so it is good only until the script runs on.
    """

    def __init__(self, kind: Kind | None, promotions_before: int) -> None:
        """Beside tensors and arrays, it looks up the objects of this kind. The count is from before the step."""
        # Listing the oldest generation walks the whole heap, and a step's objects seldom get there.
        newest = newest_objects(with_oldest_generation=promotions() != promotions_before)
        tensors = [item for item in newest if is_tensor(item)][-budgets.TRACES :]
        others = [item for item in newest if kind_of(item) is kind][-budgets.TRACES :] if kind else []
        self._tensors = {id(tensor): _traceback_of(tensor) for tensor in tensors}
        self._others = list(map(_traceback_of, others))
        self._snapshot = tracemalloc.take_snapshot() if tracemalloc.is_tracing() else None
        tracemalloc.stop()

    def line_of_kind(self) -> str | None:
        return _commonest_line(self._others)

    def line_of(self, values: list[object]) -> str | None:
        """For the tensors and arrays that one variable holds."""
        tensors = [value for value in values if is_tensor(value)]
        line = _commonest_line(self._tensors.get(id(tensor)) for tensor in tensors)
        return line or self._line_of_arrays({getattr(value, "nbytes", 0) for value in values if not is_tensor(value)})

    def _line_of_arrays(self, sizes: set[int]) -> str | None:
        """The collector does not list arrays, so they go by their size. None if several lines made such arrays."""
        if not sizes or self._snapshot is None:
            return None
        of_numpy = tracemalloc.DomainFilter(True, sys.modules["numpy"].lib.tracemalloc_domain)
        traces = [trace for trace in self._snapshot.filter_traces([of_numpy]).traces if trace.size in sizes]
        lines = {_users_line(trace.traceback) for trace in traces[: budgets.TRACES]}
        return lines.pop() if len(lines) == 1 else None


def _users_line(trace: tracemalloc.Traceback) -> str | None:
    return users_label((frame.filename, frame.lineno) for frame in reversed(trace))


def _commonest_line(traces: Iterable[tracemalloc.Traceback | None]) -> str | None:
    lines: Counter[str | None] = Counter()
    for trace, count in Counter(filter(None, traces)).items():
        lines[_users_line(trace)] += count
    return next((line for line, _ in lines.most_common() if line), None)


def _traceback_of(value: object) -> tracemalloc.Traceback | None:
    trace = tracemalloc.get_object_traceback(value)
    if trace is None and sys.version_info[:2] == (3, 11):
        # Python 3.11 looks in the wrong place for an object that has a __dict__: its block starts four words earlier.
        look_up = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)(
            ("_PyTraceMalloc_GetTraceback", ctypes.pythonapi)
        )
        found = look_up(0, id(value) - 4 * ctypes.sizeof(ctypes.c_void_p))
        return tracemalloc.Traceback(found) if found else None
    return trace
