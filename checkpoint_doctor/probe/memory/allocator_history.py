"""CUDA's allocation history for start-up and the first steps, with marks for what the script was doing."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ...analysis import allocator
from ...analysis.allocator.settings import SMALL_REQUEST, SMALL_SEGMENT
from ...base.errors import CheckpointError
from ...base.text import first_sentences
from ...recording.memory_events import AllocatorTrace
from ...recording.places import users_label
from ...recording.plan import FIRST_STEPS, ProbePlan
from .. import budgets
from ..meters import memory_limit
from ..tensors import storages_of, tensors_in
from ..torch_internals import allocation_snapshot, when_a_request_fails

_record = torch.cuda.memory._record_memory_history


def last_step_with_history(plan: ProbePlan) -> int:
    return plan.steps if plan.steps and plan.steps <= budgets.STEPS_WITH_HISTORY else FIRST_STEPS


def event_counts() -> list[int]:
    if not torch.cuda.is_initialized():
        return []
    return [allocator.event_count(torch.cuda.memory_stats(number)) for number in range(torch.cuda.device_count())]


class Snapshots:
    def __init__(self) -> None:
        self.at_failure: Any = None
        self._latest: Any = None
        self._latest_at: list[int] | None = None

    def now(self) -> Any:
        """The ledger and the trace read the same one, since taking it is slow."""
        counts = event_counts()
        if counts != self._latest_at:
            self._latest, self._latest_at = allocation_snapshot(), counts
        return self._latest

    def forget(self) -> None:
        self.at_failure = self._latest = self._latest_at = None

    def follow_failures(self) -> None:
        """This costs nothing until a request fails, while even the shortest history slows every allocation."""
        when_a_request_fails(self._note_failure)

    def _note_failure(self, device: int, segment_bytes: int, _allowed_bytes: int, free_bytes: int) -> None:
        # An error here would replace the one that the script is about to get.
        with contextlib.suppress(Exception):
            self.at_failure = with_failure(allocation_snapshot(), device, segment_bytes, free_bytes)


def with_failure(snapshot: Any, device: int, segment_bytes: int, free_bytes: int) -> Any:
    """Torch tells only which segment it lacked. The request is taken to be the largest that asks for such a one."""
    request_bytes = SMALL_REQUEST if segment_bytes == SMALL_SEGMENT else segment_bytes
    failure = {"action": "oom", "size": request_bytes, "device_free": free_bytes}
    return snapshot | {"device_traces": [*([] for _ in range(device)), [failure]]}


class History:
    def __init__(self, keep_for_viewer: bool = False) -> None:
        """With `keep_for_viewer` the full history goes on after the first steps, for a snapshot."""
        self.is_full = False
        self._ends_early = not keep_for_viewer
        self.has_ended = False
        self._most_entries: int | None = budgets.HISTORY_ENTRIES
        self._problem: str | None = None
        # Each mark's name, and each GPU's count of events at that moment.
        self._marks: list[tuple[str, list[int]]] = []
        self._state_at: list[int] = []
        self._weights: list[int] = []
        self._optimizer_state: list[int] = []
        self._host_state_bytes: list[int] = []

    def start(self) -> None:
        """Call it as CUDA starts."""
        try:
            _record(
                context="alloc" if self._ends_early else "all", stacks="python", max_entries=budgets.HISTORY_ENTRIES
            )
            self.is_full = True
        except RuntimeError as error:
            # cudaMallocAsync and pluggable allocators keep no history.
            self._problem = f"this allocator keeps no history ({first_sentences(str(error))})"

    def yield_to_script(self) -> None:
        """From now on, a script that records history itself gets the settings that it asks for."""

        @functools.wraps(_record)
        def record(*args: object, **kwargs: object) -> None:
            self._ends_early, self._most_entries = False, None
            _record(*args, **kwargs)  # type: ignore[arg-type]

        torch.cuda.memory._record_memory_history = record

    def end(self) -> None:
        """A history slows training, and grows in host memory."""
        if self.is_full and self._ends_early:
            _record(enabled=None)
            self.has_ended = True
        self.is_full, self._marks, self._state_at = False, [], []

    def mark(self, name: str) -> None:
        # A load can come before CUDA starts, and be what starts it.
        if (self.is_full or not torch.cuda.is_initialized()) and len(self._marks) < budgets.HISTORY_MARKS:
            self._marks.append((name, event_counts()))

    def note_state(self, weights: Iterable[torch.Tensor], optimizer_state: object) -> None:
        """Call it after the first step, with what a checkpoint would hold."""
        if self.is_full:
            state = list(tensors_in(optimizer_state))
            self._state_at = event_counts()
            self._weights, self._optimizer_state = _addresses(weights), _addresses(state)
            self._host_state_bytes = [tensor.nbytes for tensor in state if tensor.is_cpu and not tensor.is_sparse]

    def event(self, snapshots: Snapshots, device: torch.device, steps: int, limit_bytes: int | None) -> AllocatorTrace:
        if self._problem:
            return AllocatorTrace(trace=None, problem=self._problem, steps=steps)
        snapshot = snapshots.at_failure if self.has_ended else snapshots.now()
        if snapshot is None:
            return AllocatorTrace(trace=None, problem="no request of the CUDA allocator failed", steps=steps)
        limit_bytes = limit_bytes or memory_limit(device)
        stats = torch.cuda.memory_stats(device)
        marks = [*self._marks, ("state", self._state_at)]
        try:
            trace = allocator.from_snapshot(
                snapshot,
                device.index,
                marks=[(name, counts[device.index] if counts else 0) for name, counts in marks],
                count=allocator.event_count(stats),
                max_entries=1 if self.has_ended else self._most_entries,
                limit_bytes=limit_bytes,
                retries=stats["num_alloc_retries"],
                locate=_users_line,
            )
            encoded = allocator.encode(trace)
        except CheckpointError as error:
            return AllocatorTrace(trace=None, problem=str(error), steps=steps)
        on_card = torch.cuda.mem_get_info(device)[0] + stats["reserved_bytes.all.current"]
        event = AllocatorTrace(trace=encoded, steps=steps, capacity_bytes=min(on_card, limit_bytes or on_card))
        if self._state_at:
            event.weights = trace.allocations_at(trace.position("state"), self._weights)
            event.optimizer_state = trace.allocations_at(trace.position("state"), self._optimizer_state)
            event.host_state_bytes = self._host_state_bytes
        return event


def _addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [storage.data_ptr() for tensor in tensors if tensor.is_cuda for storage in storages_of(tensor)]


def _users_line(frames: list[allocator.Record]) -> str | None:
    return users_label((str(frame["filename"]), int(str(frame["line"]))) for frame in frames)
