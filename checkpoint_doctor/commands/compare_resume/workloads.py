"""compare-resume for a workload or a checkpoint: every strategy against a fresh start, each in its own process."""

import dataclasses
import os
from dataclasses import dataclass

from ...analysis.need.replayed import replayed
from ...base.errors import RunError, UsageError
from ...base.results import Comparison, Progress, Trial
from ...base.strategies import STRATEGIES, Strategy
from ...base.text import format_size
from ...launch.guard.trials import Guard
from ...launch.recorded import Run
from ...launch.trials import run_job
from ...recording.trials import Found, Job, JobError, Prepared, Trained
from .evidence import Evidence, Measured, measure_job
from .verdict import judge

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

    def run(self) -> Comparison:
        prepared = self._prepare()
        notes = list(prepared.notes)
        measured: list[Measured] = []
        for name in self.names:
            row = _row(STRATEGIES[name], prepared)
            if row.reason:
                self.done += self._jobs_a_strategy
                measured.append(Measured(row))
                continue
            job = self._job(STRATEGIES[name], row.code, prepared)
            measured.append(self._measure(row, job))
            self._search(measured[-1], measured[0].trial, job, notes)
        if self.job.checkpoint:
            notes.append(_STAND_IN_NOTE)
        evidence = Evidence(
            device=prepared.device.partition(":")[0],
            workload=self._title(prepared),
            memory_limit_bytes=self.job.memory_limit,
            environment=prepared.environment,
            fresh=measured[0],
            resumes=measured[1:],
            notes=notes,
        )
        result = judge(evidence)
        if self.guard:
            self.guard.sign(result)
        return result

    @property
    def _jobs_a_strategy(self) -> int:
        return 1 + self.find_batch_size + self.find_memory_limit

    def _run(self, label: str, job: Job) -> Run:
        self.progress(label, self.done, 1 + len(self.names) * self._jobs_a_strategy)
        self.done += 1
        return run_job(label, job, self.timeout, self.guard)

    def _prepare(self) -> Prepared:
        run = self._run("prepare", dataclasses.replace(self.job, files=[STRATEGIES[name].file for name in self.names]))
        prepared = run.recording.last(Prepared)
        if not prepared:
            what = self.url or self.job.checkpoint or self.job.workload
            raise RunError(f"Could not set up {what}: {run.failure or 'it exited early'}")
        if prepared.device == "cpu" and self.find_memory_limit:
            raise UsageError("--find-memory-limit needs a GPU. On the CPU the smallest limit is the peak in the table.")
        if prepared.device == "cpu" and self.find_batch_size and not self.job.memory_limit:
            raise UsageError(
                "On the CPU, --find-batch-size needs --memory-limit, or it would fill this machine's memory."
            )
        return prepared

    def _job(self, strategy: Strategy, code: str, prepared: Prepared) -> Job:
        has_optimizer = strategy.file == "full" and prepared.subscripts.optimizer is not None
        return dataclasses.replace(
            self.job,
            action="measure",
            device=prepared.device,
            size=prepared.size,
            subscripts=prepared.subscripts,
            strategy=strategy.name,
            code=code,
            path=prepared.paths[strategy.file],
            keeps_optimizer_dict=strategy.keeps_dict and has_optimizer,
        )

    def _measure(self, row: Trial, job: Job) -> Measured:
        run = self._run(row.strategy, job)
        if run.recording.last(Trained):
            row.status = "ok"
        else:
            error = run.recording.last(JobError)
            row.status = "oom" if error and error.out_of_memory else "failed"
            row.reason = run.failure or "it exited before it had finished"
        return measure_job(row, run.recording)

    def _search(self, measured: Measured, fresh: Trial, job: Job, notes: list[str]) -> None:
        trial = measured.trial

        def find(search: Job) -> int | None:
            run = self._run(f"{trial.strategy}, {search.action}", dataclasses.replace(search, steps=3))
            if found := run.recording.last(Found):
                return found.value
            notes.append(f"--{search.action} failed for {trial.strategy}: {run.failure}.")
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
