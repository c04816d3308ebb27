"""Whether a run of a user's command is the run that it was said to be, and did the same work as another."""

import math

from ..base.memory import over_limit
from ..base.text import listing
from ..recording.events import Fault, Load, OutOfMemory, StateLoad, Step
from ..recording.memory_events import STARTUP, FilesRead
from ..recording.reader import Process, Recording
from .memory_diff.subtraction import bytes_in
from .processes import (
    accumulation,
    batch_shapes,
    by_rank,
    highest_peak,
    is_on_gpu,
    noticeable_bytes,
    steps_done,
    training_processes,
)


def outcome(recording: Recording, failure: str | None, steps: int, limit: int | None) -> tuple[str, str | None]:
    """A trial's status, and the reason for any but "ok". `failure` is why the command ended, as the launcher saw it."""
    processes = training_processes(recording)
    done = min(map(steps_done, processes), default=0)
    if processes and done >= steps and not (recording.ending and recording.ending.status):
        peak = max(map(highest_peak, processes))
        if limit and peak > limit and not is_on_gpu(processes[0]):
            return "oom", over_limit(peak, limit)
        return "ok", None
    if ran_out := recording.last(OutOfMemory):
        return "oom", ran_out.message
    if fault := recording.last(Fault):
        return "failed", fault.message
    return "failed", failure or f"it ended after {done} of {steps} optimizer steps"


def restored_optimizer_at(recording: Recording) -> list[str | None]:
    """The lines that gave an optimizer state from a file. A fresh start has none."""
    processes = training_processes(recording)
    places = [use.location for process in processes for use in process.all(StateLoad) if use.entries and use.loads]
    return places + [load.location for process in processes for load in process.all(Load) if load.restores_optimizer]


def loads_of_its_own(resumed: Recording, fresh: Recording) -> bool:
    """Whether the resume command read or restored anything that the fresh command does not."""
    return bool(_loading(resumed) - _loading(fresh) or restored_optimizer_at(resumed))


def other_sign_of_resuming(resumed: Recording, fresh: Recording) -> str | None:
    """For a resume command that made no known call to load: what shows that it may have loaded in another way."""
    theirs = by_rank(fresh)
    for rank, process in by_rank(resumed).items():
        baseline = theirs.get(rank, process)
        # Any form of the weights is this large. A configuration, or a few shuffled samples, is not.
        least = max(process.setup.trained_bytes // 16, 1)
        known = {path for other in theirs.values() for read in other.all(FilesRead) for path in read.sizes}
        own = {path: size for read in process.all(FilesRead) for path, size in read.sizes.items() if path not in known}
        if sum(own.values()) >= least:
            return f"it read {listing(own, 3)}, which the fresh command does not"
        # Unpickling a tensor makes a nameless torch.load of its storage, even from a stream.
        if lines := _nameless_loads(process) - _nameless_loads(baseline):
            return f"it unpickled data at {min(lines)}, which the fresh command does not"
        if (process.setup.steps_done_before or 0) > (baseline.setup.steps_done_before or 0):
            return "its optimizer had already counted steps"
        if bytes_in(process, STARTUP) - bytes_in(baseline, STARTUP) >= max(least, noticeable_bytes(baseline)):
            return "it holds tensors that the fresh command does not"
    return None


def _nameless_loads(process: Process) -> set[str]:
    return {load.location for load in process.all(Load) if load.location and not load.path}


def _loading(recording: Recording) -> set[tuple[str | None, ...]]:
    """Each file of tensors that was read, and each line that gave an object its state, from whatever source."""
    found: set[tuple[str | None, ...]] = set()
    for process in training_processes(recording):
        found |= {(load.path or load.location,) for load in process.all(Load) if load.bytes or load.is_checkpoint}
        found |= {(use.target, use.location) for use in process.all(StateLoad)}
    return found


def why_not_comparable(fresh: Process, resumed: Process) -> list[str]:
    reasons = []
    for name, process in (("fresh", fresh), ("resumed", resumed)):
        if (failure := process.last(OutOfMemory)) and steps_done(process) >= failure.step:
            reasons.append(f"the {name} run caught an out-of-memory error and went on")
    if not fresh.all(Step) or not resumed.all(Step):
        return reasons
    when_resumed = _workload_facts(resumed)
    for name, value in _workload_facts(fresh).items():
        if value != when_resumed[name] and None not in (value, when_resumed[name]):
            reasons.append(f"the {name} is {value} when fresh and {when_resumed[name]} when resumed")
    return reasons


def _workload_facts(process: Process) -> dict[str, object]:
    """How the model and the optimizer are set up is not among them: a change in that is a finding of its own."""
    steps, setup = process.all(Step), process.setup
    # A fresh run's first step does not set its peak.
    largest = max(batch_shapes(steps[1:]), key=math.prod, default=None)
    return {
        "largest batch": largest and "x".join(map(str, largest)),
        "number of backward passes a step": accumulation(process),
        "number of ranks": setup.world_size,
        "device": setup.device.partition(":")[0],
    }
