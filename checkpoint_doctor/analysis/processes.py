"""Plain facts about a recorded process, which every diagnosis starts from."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

from ..base.findings import Finding
from ..base.text import MIB, listing
from ..recording.events import (
    Evaluation,
    Event,
    Load,
    OutOfMemory,
    Retained,
    Setting,
    Setup,
    Split,
    Startup,
    StateLoad,
    Step,
)
from ..recording.memory_events import HostPeak, LoadHost, Loading, Workers
from ..recording.reader import Process, Recording
from ..recording.resume_events import Misfit

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)
_SIGNS_OF_TRAINING: list[list[type[Event]]] = [[Step, OutOfMemory], [Startup], [StateLoad, Load], [Loading, Misfit]]


def highest(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def most_common(values: Iterable[Value | None]) -> Value | None:
    counts = Counter(value for value in values if value is not None)
    return counts.most_common(1)[0][0] if counts else None


def training_processes(recording: Recording) -> list[Process]:
    """The processes that took a step. If none did, those that came closest."""
    for kinds in _SIGNS_OF_TRAINING:
        if found := [process for process in recording.processes if any(process.all(kind) for kind in kinds)]:
            return sorted(found, key=lambda process: process.rank)
    return []


def by_rank(recording: Recording) -> dict[int, Process]:
    return {process.rank: process for process in training_processes(recording)}


def over_ranks(ranks: list[tuple[int, Iterable[Finding]]], by_fix: bool = False) -> list[Finding]:
    """What several ranks share is said once. With `by_fix`, findings that differ only in their fix stay apart."""
    merged: dict[tuple[object, ...], tuple[Finding, set[int]]] = {}
    for rank, findings in ranks:
        for item in findings:
            key = item.code, item.severity, item.location, item.holder, by_fix and item.fix
            merged.setdefault(key, (item, set()))[1].add(rank)
    return [on_ranks(item, on, [rank for rank, _ in ranks]) for item, on in merged.values()]


def on_ranks(item: Finding, ranks: Collection[int], every: Collection[int]) -> Finding:
    """It names the ranks that have it, unless all do."""
    if set(ranks) == set(every):
        return item
    return dataclasses.replace(item, message=f"{item.message} (On rank {listing(sorted(ranks), 8)}.)")


def device_of(process: Process) -> str | None:
    event = process.last(Setup) or process.last(Startup) or process.last(OutOfMemory)
    return event.device if event and event.device != "None" else None


def is_on_gpu(process: Process) -> bool:
    return (device_of(process) or "").startswith("cuda")


def settings_of(process: Process) -> dict[str, Setting]:
    setup = process.last(Setup)
    return setup.settings if setup else {}


def steps_done(process: Process) -> int:
    last = process.last(Step)
    return last.step if last else 0


def batch_shapes(steps: list[Step]) -> list[tuple[int, ...]]:
    return [tuple(step.batch_shape) for step in steps if step.batch_shape]


def accumulation(process: Process) -> int | None:
    """The backward passes of a usual step."""
    return most_common(step.backward_passes for step in process.all(Step))


def steps_peak(process: Process) -> int | None:
    return highest(step.peak_allocated_bytes for step in process.all(Step))


def evaluations_peak(process: Process) -> int | None:
    peaks = [step.evaluation_peak_bytes for step in process.all(Step)]
    return highest([*peaks, *(last.peak_allocated_bytes for last in process.all(Evaluation))])


def training_peak(process: Process) -> int:
    """With a step that ran out of memory."""
    return highest([steps_peak(process), *(failure.peak_allocated_bytes for failure in process.all(OutOfMemory))]) or 0


def highest_peak(process: Process) -> int:
    """Of start-up and training."""
    startup = process.last(Startup)
    return max(training_peak(process), (startup and startup.peak_allocated_bytes) or 0)


def host_peak(process: Process) -> int | None:
    """The process's own anonymous memory, in start-up, during loads and at the end of each step."""
    peaks = [step.host_bytes for step in process.all(Step)]
    return highest([*peaks, *(peak.bytes for peak in process.all(HostPeak))])


def workers_peak(process: Process) -> int | None:
    """What its loader's workers have of their own, all together."""
    return highest(sum(workers.private_bytes.values()) for workers in process.all(Workers))


def by_machine(recording: Recording) -> list[Recording]:
    """The parts of a job that share a host's memory, from the one that uses most."""
    machines = dict.fromkeys(process.machine for process in recording.processes)
    parts = [[process for process in recording.processes if process.machine == name] for name in machines]
    recordings = [dataclasses.replace(recording, processes=part) for part in parts] or [recording]
    return sorted(recordings, key=_sum_of_host_peaks, reverse=True)


def node_host_peak(recording: Recording) -> int | None:
    """On the fullest node, the sum of every rank's host peak and its workers'. They need not have come at once."""
    return _sum_of_host_peaks(by_machine(recording)[0]) or None


def _sum_of_host_peaks(recording: Recording) -> int:
    return sum((host_peak(process) or 0) + (workers_peak(process) or 0) for process in by_rank(recording).values())


def evaluation_reserved(process: Process) -> int | None:
    peaks = [step.evaluation_reserved_bytes for step in process.all(Step)]
    return highest([*peaks, *(last.peak_reserved_bytes for last in process.all(Evaluation))])


def reserved_peak(process: Process) -> int | None:
    """Over start-up, training and evaluation."""
    spans: list[Startup | Step] = [*process.all(Startup), *process.all(Step)]
    return highest([*(span.peak_reserved_bytes for span in spans), evaluation_reserved(process)])


def nvidia_smi_peak(process: Process) -> int | None:
    """Over the whole run, as the other peaks are. None where the driver does not say."""
    context, reserved = highest(split.context_bytes for split in process.all(Split)), reserved_peak(process)
    return context + reserved if context and reserved else None


def noticeable_bytes(process: Process) -> int:
    """Half a percent of the peak: less is not worth a warning."""
    return max(training_peak(process) // 200, MIB if is_on_gpu(process) else 4096)


def checkpoint_loads(process: Process) -> list[Load]:
    """The loads that were not just data."""
    used = {number for use in process.all(StateLoad) for number in use.loads}
    return [load for load in process.all(Load) if load.is_checkpoint or load.number in used]


def last_retained(process: Process, load: Load) -> Retained | None:
    """What was still alive of it when last looked at."""
    return next((event for event in reversed(process.all(Retained)) if event.load == load.number), None)


def took_host_memory(process: Process, load: Load, nbytes: int) -> bool:
    """Whether that many of its bytes are memory of the process's own, as those of a mapped file are not."""
    return any(0 < nbytes <= 2 * event.anonymous_bytes for event in process.all(LoadHost) if event.load == load.number)


def step_seconds(process: Process) -> float | None:
    """The median, over the steps that the probe did not slow down if there are any."""
    steps = process.all(Step)
    plain = [step for step in steps if not step.sampled] or steps[1:] or steps
    return statistics.median(step.seconds / step.covers for step in plain) if plain else None
