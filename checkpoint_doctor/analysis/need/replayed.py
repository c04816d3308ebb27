"""A process's allocator trace, checked against the model, and what the run needs by it."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...base.errors import CheckpointError
from ...base.results import AllocatorView
from ...base.text import first_sentences, format_size
from ...recording.events import Load, Step
from ...recording.memory_events import LOAD_BEGAN, LOAD_ENDED, AllocatorTrace
from ...recording.reader import Process, Recording
from .. import allocator
from ..processes import checkpoint_loads, evaluations_peak, highest, noticeable_bytes, steps_done, steps_peak
from .kernel_search import WithoutSearch, lowered, may_search, workspaces

_TIMELINE_POINTS = 300
# A first step that peaks this far above the others may have a search that the trace does not show as one.
_STANDS_OUT = 1.25


@dataclass(frozen=True)
class Replayed:
    event: AllocatorTrace
    trace: allocator.Trace
    requests: allocator.Requests
    need: allocator.Need


@dataclass
class Forecast(Process):
    """A run that never took place. Its events are made from another's."""

    replay: Replayed | None = None


def first_steps(process: Process) -> AllocatorTrace | None:
    return next((event for event in process.all(AllocatorTrace) if not event.out_of_memory), None)


def replayed(process: Process) -> Replayed | None:
    """None where there is no trace, or `why_not_replayed` gives a reason."""
    found = _replay(process)
    return found if isinstance(found, Replayed) else None


def why_not_replayed(process: Process) -> str | None:
    found = _replay(process)
    return found if isinstance(found, str) else None


def _replay(process: Process) -> Replayed | str | None:
    if isinstance(process, Forecast):
        return process.replay
    event = first_steps(process)
    if event is None:
        return None
    if event.trace is None:
        return f"Nothing is forecast for this run: {first_sentences(event.problem or 'it has no trace', 2)}."
    checked = _checked(event.trace, may_search(process))
    if isinstance(checked, str):
        return checked
    if _peaked_after(without_search(process), event.steps):
        return (
            f"The GPU memory that it needs is not forecast, since it peaked after step {event.steps}. The forecast "
            "covers all of --steps, up to 20."
        )
    if steps_done(process) == 1:
        return "The GPU memory that it needs is not forecast, since a first step peaks lower than later ones."
    return Replayed(event, checked.trace, checked.needed, checked.need)


def without_search(process: Process) -> Process:
    """The run with cuDNN's search for kernels taken out of its peaks, as far as its trace shows one."""
    event = first_steps(process)
    if isinstance(process, WithoutSearch) or not may_search(process) or not event or not event.trace:
        return process
    checked = _checked(event.trace, True)
    if isinstance(checked, str) or checked.needed is checked.recorded:
        return process
    return lowered(process, checked.trace, checked.recorded, checked.needed, checked.need.reserved_bytes)


def without_searches(recording: Recording) -> Recording:
    return replace(recording, processes=list(map(without_search, recording.processes)))


def search_notes(process: Process, left_out_of: str) -> list[str]:
    """What the search does to the figures, or that this is not known."""
    if not may_search(process):
        return []
    process = without_search(process)
    first, *later = [step.peak_allocated_bytes or 0 for step in process.all(Step)] or [0]
    if not replayed(process) or first > _STANDS_OUT * max(later, default=0):
        return [
            "cudnn.benchmark is on, so a peak or a need may include cuDNN's search for kernels, which takes free "
            "memory and can do without it. That can hide a difference between runs. To be sure, measure with it off."
        ]
    if not isinstance(process, WithoutSearch) or process.largest_workspace_bytes < noticeable_bytes(process):
        return []
    return [
        "cudnn.benchmark is on, and cuDNN's search for kernels took up to "
        f"{format_size(process.largest_workspace_bytes)} for a moment. It takes less where less is free, so it is left "
        f"out of {left_out_of}."
    ]


class _Checked(NamedTuple):
    trace: allocator.Trace
    recorded: allocator.Requests
    # Those that the run cannot do without.
    needed: allocator.Requests
    need: allocator.Need


@functools.lru_cache(maxsize=32)
def _checked(text: str, searches: bool) -> _Checked | str:
    """Remembered, since finding a need takes a second and several diagnoses ask for it."""
    try:
        trace = allocator.decode(text)
        recorded = allocator.verify(trace)
        optional = workspaces(trace) if searches else set()
        needed = allocator.without_allocations(recorded, optional) if optional else recorded
        return _Checked(trace, recorded, needed, allocator.find_need(needed))
    except CheckpointError as error:
        return str(error)


def _peaked_after(process: Process, traced_steps: int) -> bool:
    traced = [step for step in process.all(Step) if step.step <= traced_steps]
    in_trace = highest(nbytes for step in traced for nbytes in (step.peak_allocated_bytes, step.evaluation_peak_bytes))
    return max(steps_peak(process) or 0, evaluations_peak(process) or 0) > (in_trace or 0) + noticeable_bytes(process)


def load_spans(process: Process, trace: allocator.Trace, loads: list[Load] | None = None) -> list[tuple[int, int]]:
    """Where each checkpoint's load begins and ends, or each of `loads`."""
    wanted = {load.number for load in (checkpoint_loads(process) if loads is None else loads)}
    others = {f"{LOAD_ENDED} {load.number}" for load in process.all(Load) if load.number not in wanted}
    spans, began = [], 0
    for name, position in trace.marks:
        if name == LOAD_BEGAN:
            began = position
        elif name.startswith(LOAD_ENDED) and name not in others:
            spans.append((began, position))
    return spans


def without_loads(
    run: Replayed, requests: allocator.Requests, spans: list[tuple[int, int]], kept_bytes: int | None = None
) -> allocator.Requests:
    """The program that loads nothing in `spans`, and so makes its optimizer's state in its first step.

    Of what the loads leave alive to the end, only `kept_bytes` goes, if that is given. The rest is state in use.
    """
    after_loads = spans[-1][1] if spans else 0
    updates = (position for name, position in run.trace.marks if name == "optimizer" and position >= after_loads)
    first_update = next(updates, None)
    if not spans or first_update is None:
        return requests
    needed = {*run.event.weights, *run.event.optimizer_state}
    loaded = {position for start, end in spans for position in range(start, end)} - needed
    if kept_bytes is not None:
        for allocation, nbytes in allocator.never_freed(requests, loaded).items():
            if nbytes <= kept_bytes:
                kept_bytes -= nbytes
            else:
                loaded.remove(allocation)
    early_state = [position for position in run.event.optimizer_state if position < first_update]
    return allocator.made_later(allocator.without_allocations(requests, loaded), early_state, first_update)


def replayed_without_loads(process: Process, loads: list[Load], kept_bytes: int) -> Replayed | None:
    if not (run := replayed(process)):
        return None
    # State can also come from a load that is not seen, so there is always a span.
    spans = load_spans(process, run.trace, loads) or [(0, 0)]
    requests = without_loads(run, run.requests, spans, kept_bytes)
    return replace(run, requests=requests, need=allocator.find_need(requests))


def view_of(trace: allocator.Trace, position: int, loads_at: list[int]) -> AllocatorView:
    return AllocatorView(
        segments=[(segment.used_bytes, segment.free_bytes) for segment in allocator.segments_at(trace, position)],
        timeline=[(*point,) for point in allocator.timeline(trace, _TIMELINE_POINTS)],
        loads_at=loads_at,
    )


def view_at_peak(process: Process, run: Replayed) -> AllocatorView:
    # A workload's fresh trial has a load in which nothing happens.
    loads_at = [end for start, end in load_spans(process, run.trace) if end > start]
    return view_of(run.trace, allocator.peak(run.trace).position, loads_at)
