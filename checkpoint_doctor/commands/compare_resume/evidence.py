"""All that the judge is given, with each run as a row."""

import dataclasses
from dataclasses import dataclass, field

from ...analysis.load_findings import misplaced_counters
from ...analysis.memory_diff.forecast import forecast_fresh
from ...analysis.need.replayed import without_search
from ...analysis.processes import (
    checkpoint_loads,
    evaluations_peak,
    highest,
    host_peak,
    nvidia_smi_peak,
    reserved_peak,
    step_seconds,
    steps_peak,
)
from ...base.findings import Finding
from ...base.memory import CUDA_BLOCK_BYTES
from ...base.results import Trial
from ...base.strategies import FRESH
from ...recording.events import Setting, Startup, StateLoad, Step
from ...recording.reader import Process

_FORECAST = "a forecast: the resumed run without its load"


@dataclass(frozen=True)
class Measured:
    """What the judge knows of a run, however it was started."""

    trial: Trial
    # The parts of the ledger's rows that have a finding of their own, by its code.
    held: dict[str, int] = field(default_factory=dict)
    load_location: str | None = None
    # All that was recorded of it.
    process: Process = field(default_factory=Process)
    # Of the fresh run: how much more it will need by the step at which the resume begins.
    needed_later_bytes: int = 0


def measure_command(row: Trial, process: Process) -> Measured:
    """For one rank. Its peak is the run's highest point, which may be in an evaluation.

    A trial that ran out of memory keeps what it had measured by then, but has no peak.
    """
    in_nvidia_smi, process = nvidia_smi_peak(process), without_search(process)
    trial, loads, steps = dataclasses.replace(row), checkpoint_loads(process), process.all(Step)
    trial.timeline = [(f"step {step.step}", step.peak_allocated_bytes, step.peak_reserved_bytes) for step in steps]
    if startup := process.last(Startup):
        trial.timeline.insert(0, ("load", startup.peak_allocated_bytes, startup.peak_reserved_bytes))
        trial.load_peak_bytes = startup.peak_allocated_bytes
        trial.load_seconds = sum(load.seconds for load in loads) + sum(use.seconds for use in process.all(StateLoad))
        trial.allocated_after_load_bytes = startup.allocated_bytes
        trial.reserved_after_load_bytes = startup.reserved_bytes
    if trial.status == "ok":
        trial.training_peak_bytes = steps_peak(process)
        trial.peak_allocated_bytes = highest([trial.load_peak_bytes, steps_peak(process), evaluations_peak(process)])
        trial.peak_reserved_bytes = reserved_peak(process)
        trial.first_step_seconds = steps[0].seconds if steps else None
        trial.host_peak_bytes = host_peak(process)
        trial.step_seconds = step_seconds(process)
        trial.nvidia_smi_bytes = in_nvidia_smi
    held = {"step-on-device": CUDA_BLOCK_BYTES * misplaced_counters(process)}
    return Measured(trial, held, loads[0].location if loads else None, process)


def forecast_from(process: Process) -> Measured:
    """The fresh start's row, where that is not run."""
    forecast = forecast_fresh(process)
    if forecast is None:
        reason = "no run trained, so there is nothing to forecast it from"
        return Measured(Trial(FRESH, "skipped", _FORECAST, reason=reason, is_forecast=True))
    trial = measure_command(Trial(FRESH, "ok", _FORECAST, is_forecast=True), forecast).trial
    trial.load_seconds = trial.first_step_seconds = trial.step_seconds = None
    trial.peak_reserved_bytes = forecast.replay.need.reserved_bytes if forecast.replay else None
    return Measured(trial, process=forecast)


@dataclass(kw_only=True)
class Evidence:
    device: str
    workload: str
    memory_limit_bytes: int | None
    environment: dict[str, Setting]
    fresh: Measured
    # The ways of resuming that the verdict is about.
    resumes: list[Measured]
    # Fixes of those, from the smallest change to the largest.
    fixes: list[Measured] = field(default_factory=list)
    # The reasons why the runs cannot be compared, if there are any.
    not_comparable: list[str] = field(default_factory=list)
    # What the resumed run showed by itself.
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
