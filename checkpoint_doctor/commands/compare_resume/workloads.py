"""compare-resume for a workload or a checkpoint: every strategy against a fresh start, each in its own process."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...analysis.comparability import outcome
from ...analysis.memory_diff.subtraction import entries_of
from ...analysis.need.replayed import replayed
from ...base.errors import RunError, UsageError
from ...base.findings import Finding, finding
from ...base.results import Comparison, Progress, Trial
from ...base.strategies import STRATEGIES, Strategy
from ...base.text import format_size, listing
from ...launch.commands import Launcher
from ...launch.guard.trials import Guard
from ...launch.recorded import PACKAGE_PARENT, Run
from ...recording.events import Load, Startup, StateLoad
from ...recording.memory_events import CHECKPOINT, OTHER, TRAINING
from ...recording.plan import ProbePlan
from ...recording.reader import Process
from ...recording.workload_jobs import Found, Job, JobError, Prepared, Resume, Resumed, Verified
from .evidence import Evidence, Measured, measure_command
from .verdict import judge

IN_TRIAL_VARIABLE = "CKPT_DOCTOR_TRIAL"
_STAND_IN_NOTE = (
    "Stand-in parameters took the real load paths. There are no activations, so your model's peak and allocator "
    "layout will differ: --workload or --fresh and --resume measure those."
)


@dataclass
class WorkloadComparison:
    job: Job
    # The fresh start comes first.
    names: list[str]
    find_batch_size: bool
    find_memory_limit: bool
    timeout: float
    progress: Progress
    # Where the job's checkpoint was downloaded from.
    url: str | None = None
    guard: Guard | None = None
    done: int = 0
    notes: list[str] = field(default_factory=list)

    def run(self) -> Comparison:
        prepared = self._prepare()
        self.job = dataclasses.replace(
            self.job, device=prepared.device, size=prepared.size, subscripts=prepared.subscripts
        )
        self.notes += prepared.notes
        measured: list[Measured] = []
        trained: list[Resume] = []
        for name in self.names:
            row = _row(STRATEGIES[name], prepared)
            if row.reason:
                self.done += self._jobs_a_strategy
                measured.append(Measured(row))
                continue
            job = dataclasses.replace(self.job, resumes=[Resume(name, row.code, prepared.paths[STRATEGIES[name].file])])
            measured.append(self._measure(row, job))
            self._search(measured[-1], measured[0].trial, job)
            if row.status == "ok":
                trained += job.resumes
        verified = self._verify(trained, {item.trial.strategy: item.trial for item in measured}) if trained else []
        if self.job.checkpoint:
            self.notes.append(_STAND_IN_NOTE)
        evidence = Evidence(
            device=prepared.device.partition(":")[0],
            workload=self._title(prepared),
            memory_limit_bytes=self.job.memory_limit,
            environment=prepared.environment,
            fresh=measured[0],
            resumes=measured[1:],
            findings=list(_mapped_files(verified)),
            notes=self.notes,
        )
        result = judge(evidence)
        if self.guard:
            self.guard.sign(result)
        return result

    @property
    def _jobs_a_strategy(self) -> int:
        return 1 + self.find_batch_size + self.find_memory_limit

    def _run(self, label: str, job: Job, plan: ProbePlan | None = None) -> Run:
        self.progress(label, self.done, 2 + len(self.names) * self._jobs_a_strategy)
        self.done += 1
        launcher = Launcher(
            job.scratch,
            guard=self.guard,
            variables={"TMPDIR": job.scratch, IN_TRIAL_VARIABLE: "1"},
            hung_after=self.timeout,
            python_path=PACKAGE_PARENT,
            with_probe=plan is not None,
        )
        script = [sys.executable, "-m", "checkpoint_doctor.workloads"]
        return launcher.run([*script, json.dumps(dataclasses.asdict(job))], plan or ProbePlan())

    def _prepare(self) -> Prepared:
        job = dataclasses.replace(self.job, files=[STRATEGIES[name].file for name in self.names])
        run = self._run("prepare", job)
        prepared = run.recording.last(Prepared)
        if not prepared:
            what = self.url or self.job.checkpoint or self.job.workload
            raise RunError(f"Could not set up {what}: {_failure(run)}")
        if prepared.device == "cpu" and self.find_memory_limit:
            raise UsageError("--find-memory-limit needs a GPU. On the CPU the smallest limit is the peak in the table.")
        if prepared.device == "cpu" and self.find_batch_size and not self.job.memory_limit:
            raise UsageError(
                "On the CPU, --find-batch-size needs --memory-limit, or it would fill this machine's memory."
            )
        return prepared

    def _measure(self, row: Trial, job: Job) -> Measured:
        # The probe would set its limit on the first GPU. The script sets it on whichever it uses.
        plan = ProbePlan(steps=job.steps, memory_limit=job.memory_limit if job.device == "cuda:0" else None)
        run = self._run(row.strategy, dataclasses.replace(job, action="measure"), plan)
        row.status, row.reason = outcome(run.recording, _failure(run), job.steps, job.memory_limit)
        if error := run.recording.last(JobError):
            row.status, row.reason = "oom" if error.out_of_memory else "failed", error.message
        elif row.status == "ok" and not run.recording.last(Resumed):
            row.status, row.reason = "failed", "the workload function takes optimizer steps itself, before the load"
        # A loader's workers leave no events, and a workload has no ranks.
        return _measured(row, next(iter(run.recording.processes), Process()))

    def _verify(self, resumes: list[Resume], trials: dict[str, Trial]) -> list[Verified]:
        """Fills in whether each trial restores the saved state, and how long its load and its steps take."""
        job = dataclasses.replace(self.job, action="verify", resumes=resumes, memory_limit=None)
        run = self._run("verify", job)
        verified = run.recording.all(Verified)
        for event in verified:
            trial = trials[event.strategy]
            trial.state_matches = event.state_matches
            trial.load_seconds, trial.step_seconds = event.load_seconds, event.step_seconds
            if event.state_matches is False:
                trial.caveat = trial.caveat or "the restored state differs from the saved one"
        for how in resumes[len(verified) :]:
            trial = trials[how.strategy]
            trial.caveat = trial.caveat or f"its restored state could not be checked: {_failure(run)}"
        return verified

    def _search(self, measured: Measured, fresh: Trial, job: Job) -> None:
        trial = measured.trial

        def find(search: Job) -> int | None:
            # On CUDA, the allocator itself says what does not fit.
            plan = ProbePlan() if job.device == "cpu" else None
            run = self._run(f"{trial.strategy}, {search.action}", dataclasses.replace(search, steps=3), plan)
            if found := run.recording.last(Found):
                return found.value
            self.notes.append(f"--{search.action} failed for {trial.strategy}: {_failure(run)}.")
            return None

        if self.find_batch_size and trial.status in ("ok", "oom"):
            start = fresh.max_batch_size or self.job.batch_size or 8
            stride = 1 if fresh.max_batch_size else start
            trial.max_batch_size = find(dataclasses.replace(job, action="find-batch-size", start=start, stride=stride))
        if self.find_memory_limit and trial.peak_reserved_bytes:
            run = replayed(measured.process)
            start = run.need.needed_bytes if run else trial.peak_reserved_bytes
            trial.min_memory_limit_bytes = find(dataclasses.replace(job, action="find-memory-limit", start=start))

    def _title(self, prepared: Prepared) -> str:
        size = f"a checkpoint of {format_size(prepared.file_bytes)}"
        if self.job.checkpoint:
            return f"stand-ins for {self.url or self.job.checkpoint}"
        if ":" in self.job.workload:
            return f"{os.path.basename(self.job.workload)}, {size}"
        return f"{self.job.workload} ({prepared.size} size), {size}"


def _failure(run: Run) -> str:
    """For a job that did not give its answer."""
    error = run.recording.last(JobError)
    return error.message if error else run.failure or "it exited before it had finished"


def _measured(row: Trial, process: Process) -> Measured:
    """A command's load is its whole start-up. A workload's is the strategy's lines, which the script measures."""
    measured = measure_command(row, process)
    trial = measured.trial
    trial.host_peak_bytes = trial.step_seconds = None
    if resumed := process.last(Resumed):
        trial.load_seconds, trial.host_peak_bytes = resumed.seconds, resumed.host.peak_bytes
        trial.host_peak_anonymous_bytes = resumed.host.peak_anonymous_bytes
        trial.host_peak_file_bytes = resumed.host.peak_file_bytes
        trial.host_kept_anonymous_bytes = resumed.host.kept_anonymous_bytes
        trial.host_kept_file_bytes = resumed.host.kept_file_bytes
        # A forward pass in the workload function ends the probe's start-up before the load.
        kinds = list(process.events)
        if resumed.peak_allocated_bytes is not None or Startup in kinds[: kinds.index(Resumed)]:
            trial.load_peak_bytes = resumed.peak_allocated_bytes
            trial.allocated_after_load_bytes = resumed.allocated_bytes
            trial.reserved_after_load_bytes = resumed.reserved_bytes
    is_kept = _label_kept_dict(row.strategy, process)
    cast_bytes = sum(use.cast_bytes or 0 for use in process.all(StateLoad)) if is_kept else 0
    return Measured(trial, {**measured.held, "optimizer-state-cast": cast_bytes}, process=process)


def _label_kept_dict(strategy: str, process: Process) -> bool:
    """What a strategy has put into the loaded dict is part of the checkpoint. True if the dict is on the device."""
    entries = entries_of(process, TRAINING)
    if not any(entry.holder == "ckpt" for entry in entries):
        return False
    load = process.all(Load)[-1]
    for entry in entries:
        if entry.category == OTHER and (entry.location or "").startswith(f"<{strategy}>"):
            entry.category, entry.holder, entry.load = CHECKPOINT, "ckpt", load.number
    return True


def _mapped_files(verified: list[Verified]) -> Iterator[Finding]:
    if mapped := [event for event in verified if event.mapped_bytes]:
        sizes = listing((f"{event.strategy} ({format_size(event.mapped_bytes)})" for event in mapped), 8)
        yield finding(
            "file-mapped",
            f"The optimizer's state keeps the rest of the file mapped: {sizes}.",
            "Load without mmap, or use safe_resume(), which leaves no tensor backed by the file.",
            mapped[0].mapped_bytes,
        )


def _row(strategy: Strategy, prepared: Prepared) -> Trial:
    """A strategy's row before it has run. It has a reason if it cannot."""
    code = strategy.code(prepared.subscripts.model, prepared.subscripts.optimizer, prepared.keys)
    row = Trial(strategy.name, "skipped", strategy.summary, code, _skip_reason(strategy, prepared))
    if prepared.subscripts.optimizer is not None:
        row.caveat = strategy.loses or (strategy.cpu_hazard if prepared.device == "cpu" else None)
    return row


def _skip_reason(strategy: Strategy, prepared: Prepared) -> str | None:
    if strategy.needs_cuda and prepared.device == "cpu":
        return "needs a CUDA GPU"
    if strategy.file not in prepared.paths:
        return "the checkpoint has no weights"
    if strategy.name.startswith("state-") and prepared.subscripts.optimizer is None:
        return "the checkpoint has no optimizer state"
    return prepared.unable.get(strategy.loads_to or "") if strategy.file == "full" else None
