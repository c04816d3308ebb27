"""Sums a process's events up as one row of a report."""

import math
from collections import Counter
from collections.abc import Mapping

from ...base.results import Rank
from ...checkpoints.formats.sections.roles import EMA_NAME
from ...recording.events import OutOfMemory, Split, Startup, Step
from ...recording.memory_events import OTHER, OTHER_MODELS, PARAMETERS, SAVE, TRAINING, DevicePeak, SavePeak
from ...recording.reader import Process
from ..growth.findings import growth_series
from ..memory_diff.subtraction import entries_of
from ..processes import (
    accumulation,
    batch_shapes,
    checkpoint_loads,
    device_of,
    evaluations_peak,
    highest,
    host_peak,
    most_common,
    reserved_peak,
    settings_of,
    step_seconds,
    steps_done,
    steps_peak,
    workers_peak,
)
from .need import with_need

_TIMELINE_POINTS = 400
_LOAD_KEYS = ("kind", "path", "location", "bytes", "seconds", "map_location")
CATEGORIES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "temporaries": "temporaries",
    "other_models": "EMA, teacher or frozen model",
    "retained_checkpoint": "retained checkpoint",
    "other_tensors": "other tensors",
    "allocator_cache": "allocator cache",
    "cuda_context": "CUDA context",
}


def by_category_name(sizes: Mapping[str, int | None]) -> dict[str, int]:
    return {CATEGORIES.get(name, name): nbytes for name, nbytes in sizes.items() if nbytes}


def summarise(process: Process) -> Rank:
    steps, startup = process.all(Step), process.last(Startup)
    rank = Rank(
        process.rank,
        steps_done(process),
        device_of(process),
        peak_allocated_bytes=steps_peak(process),
        peak_reserved_bytes=reserved_peak(process),
        startup_peak_bytes=startup.peak_allocated_bytes if startup else None,
        evaluation_peak_bytes=evaluations_peak(process) or None,
        host_peak_bytes=host_peak(process),
        workers_peak_bytes=workers_peak(process),
        measured_steps=sum(step.covers for step in steps if step.peak_allocated_bytes is not None),
        step_seconds=step_seconds(process),
        batch_size=most_common(shape[0] for shape in batch_shapes(steps)),
        accumulation=accumulation(process),
        loads=[{key: getattr(load, key) for key in _LOAD_KEYS} for load in checkpoint_loads(process)],
        timeline=_timeline(steps),
        growth=growth_series(process),
    )
    if settings_of(process).get("parallel") == "DistributedDataParallel":
        rank.bucket_bytes = process.setup.trained_bytes
    for step in steps:
        for phase, peak in step.phases.items():
            rank.phases[phase] = max(peak, rank.phases.get(phase, 0))
    _add_categories(process, rank)
    _add_highest_point(process, rank)
    _add_other_devices(process, rank)
    return with_need(process, rank)


def _add_other_devices(process: Process, rank: Rank) -> None:
    for peak in process.all(DevicePeak):
        sizes = rank.other_devices.setdefault(peak.device, {"peak_allocated_bytes": 0, "peak_reserved_bytes": 0})
        sizes["peak_allocated_bytes"] = max(sizes["peak_allocated_bytes"], peak.peak_allocated_bytes)
        sizes["peak_reserved_bytes"] = max(sizes["peak_reserved_bytes"], peak.peak_reserved_bytes)


def _add_highest_point(process: Process, rank: Rank) -> None:
    """A tie goes to training."""
    peaks = {**rank.phases, "startup": rank.startup_peak_bytes or 0, "evaluation": rank.evaluation_peak_bytes or 0}
    if save := process.last(SavePeak):
        peaks[SAVE] = save.peak_allocated_bytes
    phase = max(peaks, key=peaks.__getitem__)
    if peaks[phase]:
        rank.highest_bytes, rank.highest_phase = peaks[phase], phase


def _add_categories(process: Process, rank: Rank) -> None:
    failure = process.last(OutOfMemory)
    samples: list[OutOfMemory] | list[Split] = process.all(Split)
    if failure and failure.step > rank.steps:
        samples = [failure]
    averaged = _averaged_bytes(process)
    for sample in samples:
        for phase, split in sample.splits.items():
            if sum(split.values()) >= sum(rank.phase_categories.get(phase, {}).values()):
                moved = max(0, min(averaged - split.get(OTHER_MODELS, 0), split.get(OTHER, 0)))
                named = {OTHER_MODELS: split.get(OTHER_MODELS, 0) + moved, OTHER: split.get(OTHER, 0) - moved}
                rank.phase_categories[phase] = split | named if moved else split
    if not rank.phase_categories:
        return
    rank.peak_phase = max(rank.phase_categories, key=lambda phase: sum(rank.phase_categories[phase].values()))
    split = rank.phase_categories[rank.peak_phase]
    reserved = highest(sample.peak_reserved_bytes for sample in samples)
    rank.categories = {name: split.get(name, 0) for name in CATEGORIES}
    rank.categories["allocator_cache"] = None if reserved is None else max(0, reserved - sum(split.values()))
    rank.categories["cuda_context"] = None
    if last := process.last(Split):
        rank.categories["cuda_context"], rank.state_bytes = last.context_bytes, last.state_bytes


def _averaged_bytes(process: Process) -> int:
    """Of the EMAs. A step does not run one, so it is known by its name, and by having the size of the weights."""
    entries = [entry for entry in entries_of(process, TRAINING) if entry.lasts]
    weights = sum(entry.bytes for entry in entries if entry.category == PARAMETERS)
    sizes: Counter[str] = Counter()
    for entry in entries:
        if entry.category == OTHER and entry.holder and EMA_NAME.search(entry.holder):
            sizes[entry.holder] += entry.bytes
    trained = process.setup.trained_bytes if process.all(Step) else 0
    # It may have another precision.
    usual = [factor * nbytes for nbytes in (weights, trained) for factor in (0.5, 1, 2)]
    return sum(nbytes for nbytes in sizes.values() if any(math.isclose(nbytes, size, rel_tol=0.05) for size in usual))


def _timeline(steps: list[Step]) -> list[tuple[int, int | None, int | None, int | None]]:
    measured = [step for step in steps if step.peak_allocated_bytes is not None]
    width = len(measured) // _TIMELINE_POINTS + 1
    windows = [measured[at : at + width] for at in range(0, len(measured), width)]
    return [
        (
            window[-1].step,
            highest(step.peak_allocated_bytes for step in window),
            window[-1].allocated_bytes,
            highest(step.peak_reserved_bytes for step in window),
        )
        for window in windows
    ]
