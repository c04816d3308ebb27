"""The jobs that compare-resume gives the script in workloads/, and the events with which that answers."""

import os
from dataclasses import dataclass, field
from typing import Literal

from .events import Event, Setting

# The launcher gives the path of the recording here, also where there is no probe.
RECORDING_VARIABLE = "CKPT_DOCTOR_RECORDING"


@dataclass(kw_only=True)
class Subscripts:
    """The code that reaches each section in the loaded dict, such as `["model"]`. None where there is no section."""

    model: str | None = '["model"]'
    optimizer: str | None = '["optimizer"]'


@dataclass
class Resume:
    strategy: str
    code: str
    # The file that the code loads.
    path: str


@dataclass(kw_only=True)
class Job:
    action: Literal["prepare", "measure", "verify", "find-batch-size", "find-memory-limit"] = "prepare"
    scratch: str

    # What trains. A checkpoint takes the workload's place.
    checkpoint: str | None
    workload: str
    device: str
    size: str | None
    batch_size: int | None
    steps: int
    memory_limit: int | None

    # The kinds of file to prepare.
    files: list[str] = field(default_factory=list)

    # Only "verify" has more than one.
    resumes: list[Resume] = field(default_factory=list)
    subscripts: Subscripts = field(default_factory=Subscripts)

    # A search begins at `start`, and expects its answer within `stride` of there.
    start: int = 0
    stride: int = 1

    @property
    def digests_path(self) -> str:
        """Of the saved state."""
        return os.path.join(self.scratch, "digests.json")


@dataclass(kw_only=True)
class Prepared(Event, name="prepared"):
    device: str
    size: str
    environment: dict[str, Setting]
    # By kind of file.
    paths: dict[str, str] = field(default_factory=dict)
    file_bytes: int = 0
    subscripts: Subscripts = field(default_factory=Subscripts)
    # The `*_key` arguments that safe_resume needs.
    keys: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # For a way of loading that cannot be tried, the reason.
    unable: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class HostGrowth:
    """How far host memory rose, and how much of that stayed."""

    peak_bytes: int | None = None
    peak_anonymous_bytes: int | None = None
    peak_file_bytes: int | None = None
    kept_anonymous_bytes: int | None = None
    kept_file_bytes: int | None = None


@dataclass(kw_only=True)
class Resumed(Event, name="resumed"):
    """What a strategy's lines cost, without the building before them."""

    seconds: float
    host: HostGrowth
    # On CUDA.
    peak_allocated_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None


@dataclass
class Verified(Event, name="verified"):
    strategy: str
    state_matches: bool | None
    load_seconds: float
    step_seconds: float
    # How much of the file, beyond the optimizer's state, stayed mapped through training.
    mapped_bytes: int


@dataclass(kw_only=True)
class Heartbeat(Event, name="heartbeat"):
    """Shows that the job is not hung. Importing, building and loading each get the whole --timeout."""


@dataclass(kw_only=True)
class Found(Event, name="found"):
    value: int


@dataclass(kw_only=True)
class JobError(Event, name="error"):
    message: str
    out_of_memory: bool
