"""What the commands return. Each field is a key of the command's JSON document."""

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from .finding import Finding


@dataclass(kw_only=True)
class Result:
    command: ClassVar[str]
    verdict: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": 1, "command": self.command, **asdict(self)}


@dataclass
class SectionSummary:
    role: str
    key: str
    storage_bytes: int
    tensor_count: int
    dtypes: dict[str, int]
    devices: dict[str, int]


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


@dataclass
class Cause:
    code: str
    bytes: int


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


@dataclass(kw_only=True)
class Comparison(Result):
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
    memory_limit_bytes: int | None = None
    environment: dict[str, Any] = field(default_factory=dict)

    def trial(self, strategy: str | None) -> Trial | None:
        return next((trial for trial in self.trials if trial.strategy == strategy), None)
