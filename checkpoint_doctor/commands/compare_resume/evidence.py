"""All that the judge is given, with each run as a row."""

import dataclasses
from dataclasses import dataclass, field

from ...analysis.processes import checkpoint_loads, highest, host_peak, nvidia_smi_peak, step_seconds
from ...analysis.run.resume_findings import misplaced_counters
from ...base.findings import Finding
from ...base.memory import CUDA_BLOCK_BYTES
from ...base.results import Trial
from ...recording.events import Evaluation, Setting, Startup, StateLoad, Step
from ...recording.reader import Process, Recording
from ...recording.trials import Stage, Trained


@dataclass(frozen=True)
class Measured:
    """What the judge knows of a run, however it was started."""

    trial: Trial
    # The parts of the ledger's rows that have a finding of their own, by its code.
    held: dict[str, int] = field(default_factory=dict)
    load_location: str | None = None
    # All that was recorded of it.
    process: Process = field(default_factory=Process)


def measure_job(row: Trial, recording: Recording) -> Measured:
    """For a workload that a job of ours trained. `row` has its name and status."""
    process = next(iter(recording.processes), Process())
    trial = _with_stages(row, process.all(Stage))
    trained = recording.last(Trained)
    if trained is None:
        return Measured(trial, process=process)
    trial.step_seconds, trial.nvidia_smi_bytes = trained.step_seconds, trained.nvidia_smi_bytes
    trial.state_matches = trained.state_matches
    if trained.state_matches is False:
        trial.caveat = trial.caveat or "the restored state differs from the saved one"
    return Measured(trial, trained.held_bytes, process=process)


def measure_command(row: Trial, process: Process) -> Measured:
    """For one rank of a user's command. Its peak is the run's highest point, which may be in an evaluation."""
    loads, steps = checkpoint_loads(process), process.all(Step)
    load_seconds = sum(load.seconds for load in loads) + sum(use.seconds for use in process.all(StateLoad))
    stages = [_stage("load", startup, load_seconds) for startup in process.all(Startup)[-1:]]
    stages += [_stage(f"step {step.step}", step, step.seconds) for step in steps]
    trial = _with_stages(row, stages)
    if trial.status == "ok":
        _add_evaluations(trial, process)
        trial.host_peak_bytes = host_peak(process)
        trial.step_seconds = step_seconds(process)
        trial.nvidia_smi_bytes = nvidia_smi_peak(process)
    held = {"step-on-device": CUDA_BLOCK_BYTES * misplaced_counters(process)}
    return Measured(trial, held, loads[0].location if loads else None, process)


def _add_evaluations(trial: Trial, process: Process) -> None:
    steps, last = process.all(Step), process.all(Evaluation)
    allocated = [*(step.evaluation_peak_bytes for step in steps), *(event.peak_allocated_bytes for event in last)]
    reserved = [*(step.evaluation_reserved_bytes for step in steps), *(event.peak_reserved_bytes for event in last)]
    trial.peak_allocated_bytes = highest([trial.peak_allocated_bytes, *allocated])
    trial.peak_reserved_bytes = highest([trial.peak_reserved_bytes, *reserved])


def _stage(label: str, event: Startup | Step, seconds: float) -> Stage:
    return Stage(
        label=label,
        seconds=seconds,
        peak_allocated_bytes=event.peak_allocated_bytes,
        peak_reserved_bytes=event.peak_reserved_bytes,
        allocated_bytes=event.allocated_bytes,
        reserved_bytes=event.reserved_bytes,
    )


def _with_stages(row: Trial, stages: list[Stage]) -> Trial:
    """A trial that ran out of memory keeps what it had measured by then, but has no peak."""
    trial = dataclasses.replace(row)
    trial.timeline = [(stage.label, stage.peak_allocated_bytes, stage.peak_reserved_bytes) for stage in stages]
    if load := next((stage for stage in stages if stage.label == "load"), None):
        trial.load_peak_bytes, trial.load_seconds = load.peak_allocated_bytes, load.seconds
        trial.allocated_after_load_bytes, trial.reserved_after_load_bytes = load.allocated_bytes, load.reserved_bytes
        trial.host_peak_bytes = load.host.peak_bytes
        trial.host_peak_anonymous_bytes = load.host.peak_anonymous_bytes
        trial.host_peak_file_bytes = load.host.peak_file_bytes
        trial.host_kept_anonymous_bytes = load.host.kept_anonymous_bytes
        trial.host_kept_file_bytes = load.host.kept_file_bytes
    steps = [stage for stage in stages if stage.label.startswith("step")]
    if trial.status == "ok" and steps:
        trial.peak_allocated_bytes = highest(stage.peak_allocated_bytes for stage in stages)
        trial.peak_reserved_bytes = highest(stage.peak_reserved_bytes for stage in stages)
        trial.training_peak_bytes = highest(step.peak_allocated_bytes for step in steps)
        trial.first_step_seconds = steps[0].seconds
    return trial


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
