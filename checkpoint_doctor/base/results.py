"""What the commands return. Each field is a key of the command's JSON document."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

from .findings import Finding
from .text import clip, counted

# How `stopped_because` begins for a command that the launcher stopped.
REACHED_STEPS, RAN_PAST_TIMEOUT = "it reached --steps", "it ran past --timeout"
# Called with (label, done, total) while a command works.
Progress = Callable[[str, int, int], None]


@dataclass(kw_only=True)
class Result:
    command: ClassVar[str]
    verdict: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": 1, "command": self.command, **asdict(self)}

    def __init_subclass__(cls) -> None:
        # Or else `dataclass` would give each its own, of thousands of characters.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, {counted(len(self.findings), 'finding')}: {clip(self.verdict, 160)}>"

    def __str__(self) -> str:
        return str(_display().as_text(self))

    def _repr_html_(self) -> str:
        return str(_display().as_html(self))


def _display() -> ModuleType:
    """Only a user's own program shows a result by itself, so no part of this package depends on the reports."""
    return import_module("..display", __package__)


@dataclass(kw_only=True)
class TrialsResult(Result):
    """Of a command that runs the user's code."""

    # view, restricted, python or none.
    guard: str = "none"
    start_ups: int = 0
    # Where several nodes ran the command together: how many, and which of them this is.
    nodes: int | None = None
    node: int | None = None


@dataclass
class SectionSummary:
    role: str
    key: str
    storage_bytes: int
    tensor_count: int
    dtypes: dict[str, int]
    devices: dict[str, int]
    # Whether a cut or damaged checkpoint still has all of it.
    whole: bool = True


@dataclass
class TensorSummary:
    name: str
    dtype: str
    shape: list[int]
    bytes: int
    device: str
    kind: str


@dataclass
class OptimizerSummary:
    key: str
    kind: str | None
    parameter_count: int
    state_keys: list[str]
    groups: list[dict[str, Any]]


@dataclass
class Forecast:
    """For a model on a GPU, beyond what a fresh start needs."""

    strategy: str
    extra_allocated_bytes: int
    load_peak_bytes: int
    host_peak_bytes: int
    host_kept_bytes: int
    host_file_backed: bool = False


@dataclass(kw_only=True)
class Inspection(Result):
    command = "inspect"
    path: str
    format: str
    producer: str | None
    file_bytes: int
    tensor_count: int = 0
    storage_bytes: int = 0
    step: int | float | None = None
    epoch: int | float | None = None
    sections: list[SectionSummary] = field(default_factory=list)
    dtypes: dict[str, int] = field(default_factory=dict)
    devices: dict[str, int] = field(default_factory=dict)
    optimizers: list[OptimizerSummary] = field(default_factory=list)
    largest: list[TensorSummary] = field(default_factory=list)
    tensors: list[TensorSummary] | None = None
    forecast: list[Forecast] = field(default_factory=list)
    verified: dict[str, int] | None = None
    # The roles of the state that an exact resume needs, and that was not found.
    lacks: list[str] = field(default_factory=list)


@dataclass
class Change:
    name: str
    change: str
    # Whether the script that loads the file may have to change too.
    noticed: bool = False


@dataclass
class Dropped:
    name: str
    reason: str


@dataclass(kw_only=True)
class Mended(Result):
    source: str
    destination: str
    file_bytes: int = 0
    # Of the source's data that was written.
    bytes_without_checksum: int = 0
    changed: list[Change] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)


@dataclass(kw_only=True)
class Repair(Mended):
    command = "repair"


@dataclass(kw_only=True)
class Conversion(Mended):
    command = "convert"


@dataclass
class CheckpointDifference:
    name: str
    # One of only-a, only-b, shape, dtype and values.
    kind: str
    # The largest absolute gap between two numbers, where both sides have as many.
    largest: float | None = None
    # A tensor's dtype and shape, or a value, as text.
    a: str | None = None
    b: str | None = None


@dataclass(kw_only=True)
class CheckpointDiff(Result):
    command = "diff"
    paths: list[str]
    identical: bool = False
    # How many names the two have between them.
    compared: int = 0
    differences: list[CheckpointDifference] = field(default_factory=list)


@dataclass
class Cause:
    code: str
    bytes: int
    location: str | None = None
    holder: str | None = None
    # What it is, in words.
    description: str | None = None


@dataclass
class AllocatorView:
    """What the charts show of CUDA's allocator."""

    # The used and the free bytes of each segment, at the peak or where memory ran out.
    segments: list[tuple[int, int]]
    # (number of events so far, tensor bytes, reserved bytes)
    timeline: list[tuple[int, int, int]]
    # The number of events at the end of each load.
    loads_at: list[int]


@dataclass
class Trial:
    strategy: str
    status: str
    summary: str = ""
    code: str = ""
    # Why it is not "ok".
    reason: str | None = None
    # Why it is never recommended.
    caveat: str | None = None
    load_peak_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    extra_allocated_bytes: int | None = None
    extra_reserved_bytes: int | None = None
    training_peak_bytes: int | None = None
    allocated_after_load_bytes: int | None = None
    reserved_after_load_bytes: int | None = None
    nvidia_smi_bytes: int | None = None
    host_peak_bytes: int | None = None
    host_peak_anonymous_bytes: int | None = None
    host_peak_file_bytes: int | None = None
    host_kept_anonymous_bytes: int | None = None
    host_kept_file_bytes: int | None = None
    load_seconds: float | None = None
    first_step_seconds: float | None = None
    step_seconds: float | None = None
    state_matches: bool | None = None
    removes_extra: bool | None = None
    max_batch_size: int | None = None
    min_memory_limit_bytes: int | None = None
    causes: list[Cause] = field(default_factory=list)
    # (label, peak allocated, peak reserved), in order of time.
    timeline: list[tuple[str, int | None, int | None]] = field(default_factory=list)
    # The smallest allocator limit from which every larger one trains too. None on the CPU.
    needed_bytes: int | None = None
    extra_needed_bytes: int | None = None
    allocator: AllocatorView | None = None
    # For a user's command: the sum of every rank's host peak and its workers'.
    node_host_peak_bytes: int | None = None
    # Of the fresh row, with --resume alone: it was not run, and its figures come from the resumed run's allocations.
    is_forecast: bool | None = None
    # The part of its extra memory that an uninterrupted run needs too, once it is as far. It is no cost of the resume.
    needed_later_bytes: int | None = None


@dataclass(kw_only=True)
class Comparison(TrialsResult):
    command = "compare-resume"
    device: str
    workload: str
    trials: list[Trial]
    recommended: str | None = None
    # Strategies whose device memory is as good as the recommended one's.
    tied: list[str] = field(default_factory=list)
    # The trial that the verdict explains.
    subject: str | None = None
    fix: str | None = None
    # The smallest edit that worked, as a unified diff.
    patch: str | None = None
    memory_limit_bytes: int | None = None
    environment: dict[str, object] = field(default_factory=dict)

    def trial(self, strategy: str | None) -> Trial | None:
        return next((trial for trial in self.trials if trial.strategy == strategy), None)


@dataclass
class ResumeForecast:
    strategy: str
    needed_bytes: int


@dataclass
class Rank:
    rank: int
    steps: int
    device: str | None = None
    # Of training. Start-up and evaluation have their own.
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    startup_peak_bytes: int | None = None
    evaluation_peak_bytes: int | None = None
    host_peak_bytes: int | None = None
    step_seconds: float | None = None
    batch_size: int | None = None
    accumulation: int | None = None
    bucket_bytes: int | None = None
    peak_phase: str | None = None
    phases: dict[str, int] = field(default_factory=dict)
    # What the peak was made of, and the same for each phase's own.
    categories: dict[str, int | None] = field(default_factory=dict)
    phase_categories: dict[str, dict[str, int]] = field(default_factory=dict)
    state_bytes: dict[str, int] = field(default_factory=dict)
    loads: list[dict[str, Any]] = field(default_factory=list)
    # (step, peak allocated, allocated at its end, peak reserved)
    timeline: list[tuple[int, int | None, int | None, int | None]] = field(default_factory=list)
    # For each holder that grew: (step, bytes).
    growth: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    needed_bytes: int | None = None
    replayed_reserved_bytes: int | None = None
    resume_forecast: list[ResumeForecast] = field(default_factory=list)
    # Why a run on CUDA has no need.
    not_replayed: str | None = None
    allocator: AllocatorView | None = None
    # The most that was allocated in start-up, training or evaluation, and the phase.
    highest_bytes: int | None = None
    highest_phase: str | None = None
    # On the CPU, fewer than `steps` may be.
    measured_steps: int = 0
    # What the data loader's workers have of their own, all together.
    workers_peak_bytes: int | None = None
    # For each further GPU that it uses: `peak_allocated_bytes` and `peak_reserved_bytes`.
    other_devices: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass
class TriedFix:
    name: str
    summary: str
    status: str
    reason: str | None = None
    allocated_change_bytes: int | None = None
    reserved_change_bytes: int | None = None
    step_seconds_change: float | None = None


@dataclass(kw_only=True)
class RunReport(Result):
    command = "report"
    script: list[str]
    ranks: list[Rank]
    # None where the script was stopped, or the recording does not say.
    exit_status: int | None = None
    stopped_because: str | None = None
    global_batch_size: int | None = None
    environment: dict[str, object] = field(default_factory=dict)
    fixes: list[TriedFix] = field(default_factory=list)
    # The sum of every rank's host peak and its workers'.
    node_host_peak_bytes: int | None = None

    @property
    def timed_out(self) -> bool:
        return (self.stopped_because or "").startswith(RAN_PAST_TIMEOUT)


@dataclass(kw_only=True)
class WatchReport(RunReport, TrialsResult):
    command = "watch"


@dataclass
class Difference:
    name: str
    a: Any
    b: Any


@dataclass(kw_only=True)
class Diff(Result):
    command = "diff"
    paths: list[str]
    runs: list[Rank]
    differences: list[Difference] = field(default_factory=list)
    # Bytes by category and by phase.
    memory: list[Difference] = field(default_factory=list)
    phases: list[Difference] = field(default_factory=list)
    # Counted in the steps of the run that began earlier.
    first_divergent_step: int | None = None
    diverged_first: str | None = None
    # How many steps of A had been done when B began.
    step_offset: int = 0
    steps_compared: int = 0
    divergence: str = ""
    environment: dict[str, object] = field(default_factory=dict)
    # They add up to B's training peak less A's. Empty where a recording has no ledger.
    causes: list[Cause] = field(default_factory=list)


@dataclass
class Lost:
    """One piece of state that the resumed run does not have as the fresh run had it."""

    # The path that the user would type, such as `ema.count`.
    name: str
    kind: str
    location: str | None
    # The two values, for a reader.
    saved: str
    resumed: str
    cause: str = ""
    ranks: list[int] = field(default_factory=list)


@dataclass
class SavedPart:
    """What became of one part of the checkpoint, as the resume command alone shows it."""

    # Its key in the file, such as `optimizer`.
    name: str
    file: str | None
    # "reached", "changed", "overwritten", "ignored" or "not-compared".
    fate: str
    # The live object that has it, or should have.
    holder: str | None = None


@dataclass
class StepLoss:
    # In the fresh run's steps.
    step: int
    fresh: float | None
    resumed: float | None


@dataclass(kw_only=True)
class ResumeCheck(TrialsResult):
    command = "check-resume"
    # None where it cannot be told.
    exact: bool | None = None
    saved_at_step: int | None = None
    # Counted from 1, in the fresh run's steps.
    first_divergent_step: int | None = None
    lost: list[Lost] = field(default_factory=list)
    steps_compared: int = 0
    saved_files: list[str] = field(default_factory=list)
    # The names of the objects whose state was compared.
    compared: list[str] = field(default_factory=list)
    losses: list[StepLoss] = field(default_factory=list)
    parts: list[SavedPart] = field(default_factory=list)
    # Both commands under `run --exact`, a line each, where a trial under that was exact.
    fix: str | None = None
