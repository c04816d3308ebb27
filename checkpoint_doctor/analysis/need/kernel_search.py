"""The workspace that cuDNN takes, with `cudnn.benchmark` on, to time its kernels for each new convolution.

Torch asks for the largest that any kernel could use and the GPU has free, and halves the request until it is granted.
It then frees the workspace and empties the cache (Conv_v8.cpp). So no run fails for it, and it leaves nothing behind.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from ...recording.events import Split, Step
from ...recording.memory_events import ACTIVATIONS, EVALUATION, FIRST_STEP, SAVE, STARTUP, STEPPED, TRAINING, Ledger
from ...recording.reader import Process
from ..allocator import Requests, Trace
from ..allocator.trace import ALLOC, FREE, RELEASES, WAIT
from ..processes import highest, is_on_gpu, settings_of

_PASSES = ("forward", "backward", EVALUATION)
_PHASES = (*_PASSES, "optimizer", SAVE, STARTUP)

# A step's number, and a phase of it.
Part = tuple[int, str]


@dataclass
class WithoutSearch(Process):
    """A run whose peaks are those that it had outside the search."""

    largest_workspace_bytes: int = 0


def may_search(process: Process) -> bool:
    return is_on_gpu(process) and bool(settings_of(process).get("cudnn.benchmark"))


def _parts(trace: Trace) -> list[Part]:
    """For each event."""
    parts: list[Part] = []
    step, phase = 1, STARTUP
    for name, position in sorted(trace.marks, key=lambda mark: mark.position):
        parts += [(step, phase)] * (position - len(parts))
        step += name == STEPPED
        phase = name if name in _PHASES else phase
    return parts + [(step, phase)] * (len(trace.events) - len(parts))


def workspaces(trace: Trace) -> set[int]:
    """The allocations of a pass that are freed at once, and after which the cache is emptied."""
    events = trace.events
    return {
        position
        for position, (_, phase) in enumerate(_parts(trace)[:-2])
        if phase in _PASSES
        and events[position].kind == ALLOC
        and events[position + 1][:2] == (FREE, events[position].address)
        and events[position + 2].kind in RELEASES
    }


def _peaks(trace: Trace, requests: Requests) -> dict[Part, int]:
    parts, peaks = _parts(trace), defaultdict[Part, int](int)
    sizes = {allocation: size for segment in requests.inherited for allocation, _, size in segment.blocks}
    live = sum(sizes.values())
    for kind, allocation, size, _, position in requests:
        if kind == ALLOC:
            sizes[allocation] = size
            live += size
        peaks[parts[position]] = max(peaks[parts[position]], live)
        if kind in (FREE, WAIT):
            live -= sizes.pop(allocation, 0)
    return peaks


def lowered(process: Process, trace: Trace, recorded: Requests, needed: Requests, reserved_bytes: int) -> WithoutSearch:
    """`needed` is `recorded` without the workspaces, and reserves `reserved_bytes`."""
    before, after = _peaks(trace, recorded), _peaks(trace, needed)

    def less(nbytes: int, step: Step, *phases: str) -> int:
        high, low = (max(peaks[step.step, phase] for phase in phases) for peaks in (before, after))
        return nbytes - (high - low)

    def lower(step: Step) -> Step:
        # What began as an evaluation can turn out to be a part of the forward pass.
        forward = ("forward",) if step.evaluation_peak_bytes else ("forward", EVALUATION)
        phases = {
            name: less(peak, step, *(forward if name == "forward" else (name,))) for name, peak in step.phases.items()
        }
        return replace(
            step,
            phases=phases,
            peak_allocated_bytes=highest(phases.values()),
            evaluation_peak_bytes=step.evaluation_peak_bytes and less(step.evaluation_peak_bytes, step, EVALUATION),
            peak_reserved_bytes=step.peak_reserved_bytes and min(step.peak_reserved_bytes, reserved_bytes),
            evaluation_reserved_bytes=step.evaluation_reserved_bytes
            and min(step.evaluation_reserved_bytes, reserved_bytes),
        )

    traced = sum(name == STEPPED for name, _ in trace.marks)
    steps = [lower(step) if step.step <= traced else step for step in process.all(Step)]
    was, now = _by_span(process.all(Step), traced), _by_span(steps, traced)
    ledgers = [
        _without_activations(ledger) if was.get(ledger.span) != now.get(ledger.span) else ledger
        for ledger in process.all(Ledger)
    ]
    by_number = {step.step: step for step in steps if step.step <= traced}
    splits = [
        _at_peaks_of(by_number[item.step], item) if item.step in by_number else item for item in process.all(Split)
    ]
    largest = max(trace.events[position].nbytes for position in workspaces(trace))
    return WithoutSearch(
        {**process.events, Step: [*steps], Ledger: [*ledgers], Split: [*splits]}, process.machine, largest
    )


def _at_peaks_of(step: Step, split: Split) -> Split:
    """Activations are what is left of a pass's peak beside the named tensors, so the workspace was among them."""

    def lower(sizes: dict[str, int], peak: int | None) -> dict[str, int]:
        excess = 0 if peak is None else min(sum(sizes.values()) - peak, sizes.get(ACTIVATIONS, 0))
        return sizes | {ACTIVATIONS: sizes[ACTIVATIONS] - excess} if excess > 0 else sizes

    splits = {phase: lower(sizes, step.phases.get(phase)) for phase, sizes in split.splits.items()}
    return replace(split, splits=splits, peak_reserved_bytes=step.peak_reserved_bytes)


def _by_span(steps: list[Step], traced: int) -> dict[str, int | None]:
    return {
        FIRST_STEP: highest(step.peak_allocated_bytes for step in steps[:1]),
        TRAINING: highest(step.peak_allocated_bytes for step in steps[1:traced]),
        EVALUATION: highest(step.evaluation_peak_bytes for step in steps[:traced]),
    }


def _without_activations(ledger: Ledger) -> Ledger:
    """It was taken in a search, so it has the workspace among those, and only the rest holds for the real peak."""
    return replace(ledger, at_peak=False, entries=[entry for entry in ledger.entries if entry.category != ACTIVATIONS])
