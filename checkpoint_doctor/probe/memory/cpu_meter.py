"""Measures tensor bytes on the CPU, from the operators that run, at a bounded cost.

A TorchDispatchMode would do, but while one is active torch picks other backward formulas, which round differently and
allocate more. The profiler would clash with a script's own. So this takes a dispatch key that torch leaves free, above
autograd and autocast. Its kernel turns the key off and repeats the very same call.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from ...fixes.cure.private_map import is_on_disk
from ...recording.places import is_ours
from .. import budgets
from ..objects.graph import Graphs
from ..tensors import storages_of
from ..torch_internals import FreeDispatchKey, around_compiled_calls

Listener = Callable[[object], None]


class CpuMeter:
    def __init__(self, graphs: Graphs) -> None:
        self.counter, self.graphs = StorageCounter(), graphs
        self.is_on = False
        # Above zero while the probe itself runs: its tensors are not the script's.
        self.in_probe = 0
        # How many operators it has seen in all, which is what it costs.
        self.operators = 0
        # Whether operators have run unseen since `caught_up` was last called.
        self._missed_some = False
        self._stops_at = 0

    @property
    def missed_some(self) -> bool:
        return self._missed_some or OPERATORS.ran_compiled

    def caught_up(self) -> None:
        """What was made unseen has now been found in another way."""
        self._missed_some, OPERATORS.ran_compiled = not self.is_on, False

    def start(self) -> None:
        """Calling it again renews the allowance of operators."""
        self.is_on, self._stops_at = True, self.operators + budgets.OPERATORS_A_PHASE
        OPERATORS.listen(self._saw)

    def stop(self) -> None:
        self.is_on, self._missed_some = False, True
        OPERATORS.listen(None)

    def _saw(self, result: object) -> None:
        if self.in_probe:
            return
        self.operators += 1
        # A loader's worker imports torch, and never trains.
        if self.operators > self._stops_at or torch.utils.data.get_worker_info():
            self.stop()
            return
        try:
            self.counter.add(result, made_here=True)
            # Autocast makes its copies inside the operator, and the graph keeps them.
            if torch.is_autocast_enabled("cpu") and type(result) is torch.Tensor and result.grad_fn:
                self.counter.add_storages(self.graphs.saved(result.grad_fn), made_here=True)
        except Exception:
            # This runs inside the script's own call, which must not fail. Its tensors are found by a search instead.
            self.stop()


class _Operators:
    """There is one in a process, since kernels are registered for good."""

    def __init__(self) -> None:
        self.listener: Listener | None = None
        # Set whenever compiled code runs, whose allocations are not seen. Whoever asks clears it.
        self.ran_compiled = False
        self._pauses = 0
        self._key: FreeDispatchKey | None = None

    def listen(self, listener: Listener | None) -> None:
        """To this thread's operators, and those of the backward passes that it starts. None stops listening."""
        self.listener = listener
        if listener and self._key is None:
            self._key = FreeDispatchKey()
            self._key.register(self._kernel)
        if self._key:
            self._key.switch(on=listener is not None and not self._pauses)

    def _kernel(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        assert self._key is not None
        # Any __torch_function__ has already had its turn.
        with self._key.excluded(), torch._C.DisableTorchFunction():
            result = call(*args, **kwargs)
            if listener := self.listener:
                listener(result)
        return result

    def pause(self) -> Callable[[], None]:
        """Gives the function that ends the pause."""
        self._pauses += 1
        self.listen(self.listener)
        return self._resume

    def _resume(self) -> None:
        self._pauses -= 1
        self.listen(self.listener)

    def stay_out_of_compiled_code(self) -> None:
        """Dynamo guards on the dispatch keys, and would compile again each time that ours changed."""
        around_compiled_calls(_enter_compiled_code)


def _enter_compiled_code() -> Callable[[], None]:
    OPERATORS.ran_compiled = OPERATORS.listener is not None
    return OPERATORS.pause()


OPERATORS = _Operators()


class Frame(NamedTuple):
    filename: str
    line: int


# Each frame's code, and the offset of the instruction that it was running. Lines are slow to look up.
RawStack = list[tuple[CodeType, int]]


@dataclass(slots=True, eq=False)
class Allocation:
    """One storage. This outlives it, and does not keep it alive."""

    nbytes: int
    # Gives the storage, or None once it is freed.
    storage: "weakref.ref[torch.UntypedStorage]"
    # Allocations are numbered in order of time.
    number: int
    phase: str
    raw_stack: RawStack

    @property
    def stack(self) -> list[Frame]:
        """Innermost first, without the probe's frames. Empty for a storage that was found, and not seen being made."""
        frames = (Frame(code.co_filename, _line_at(code, offset)) for code, offset in self.raw_stack)
        return [frame for frame in frames if not is_ours(frame.filename)]


# Each lookup goes through the function's whole table, and thousands of stacks share the same few frames.
@functools.lru_cache(maxsize=4096)
def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def _raw_stack() -> RawStack:
    stack = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


class HighestPoint:
    """The moment at which most bytes were alive, since this was made or reset. See `StorageCounter.follow_peak`."""

    def __init__(self, counter: "StorageCounter") -> None:
        self._counter = counter
        self._freed_since: list[Allocation] = []
        self.reset()

    def reset(self) -> None:
        """Makes the present the highest point."""
        self.nbytes, self._newest = self._counter.allocated, self._counter.made
        self._freed_since.clear()

    def note_freed(self, allocation: Allocation) -> None:
        if allocation.number <= self._newest:
            self._freed_since.append(allocation)

    def allocations(self) -> list[Allocation]:
        """Those that were alive then, whether or not they still are."""
        alive = [allocation for allocation in self._counter.live() if allocation.number <= self._newest]
        return list(dict.fromkeys(alive + self._freed_since))


class StorageCounter:
    """Counts the CPU storages that it is shown, until they are freed."""

    def __init__(self) -> None:
        self.allocated = self.made = self._peak = 0
        # What new allocations are marked with.
        self.phase = ""
        self._live: dict[int, Allocation] = {}
        self._points: list[HighestPoint] = []

    def live(self) -> list[Allocation]:
        return list(self._live.copy().values())

    def allocation_of(self, storage: torch.UntypedStorage) -> Allocation | None:
        return self._live.get(id(storage))

    def allocations_of(self, storages: Iterable[torch.UntypedStorage]) -> list[Allocation]:
        """Of those that it has been shown."""
        return list(filter(None, map(self.allocation_of, storages)))

    def follow_peak(self) -> HighestPoint:
        """What it gives is kept up to date from now on."""
        self._points.append(HighestPoint(self))
        return self._points[-1]

    def add(self, value: object, made_here: bool = False) -> None:
        """A tensor, or the tensors in a list or tuple."""
        if isinstance(value, torch.Tensor):
            self.add_storages(storages_of(value), made_here)
        elif isinstance(value, list | tuple):
            for item in value:
                self.add(item, made_here)

    def add_storages(self, storages: Iterable[torch.UntypedStorage], made_here: bool = False) -> None:
        """With `made_here`, those that are new get the present stack."""
        for storage in storages:
            if known := self._live.get(id(storage)):
                # It may have been resized.
                self.allocated += storage.nbytes() - known.nbytes
                known.nbytes = storage.nbytes()
            elif storage.device.type == "cpu" and not is_on_disk(storage):
                self._add_new(storage, _raw_stack() if made_here else [])
        self._peak = max(self._peak, self.allocated)
        for point in self._points:
            if self.allocated > point.nbytes:
                point.reset()

    def _add_new(self, storage: torch.UntypedStorage, stack: RawStack) -> None:
        key, nbytes = id(storage), storage.nbytes()
        self.made += 1
        self.allocated += nbytes
        reference = weakref.ref(storage, lambda _: self._freed(key))
        self._live[key] = Allocation(nbytes, reference, self.made, self.phase, stack)

    def _freed(self, key: int) -> None:
        if allocation := self._live.pop(key, None):
            self.allocated -= allocation.nbytes
            for point in self._points:
                point.note_freed(allocation)

    def take_peak(self) -> int:
        """The most that was alive since the last call."""
        peak, self._peak = self._peak, self.allocated
        return peak
