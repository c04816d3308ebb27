"""Find and remove the extra memory that resuming a PyTorch checkpoint costs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .allocator.trace import ReplayError
    from .api.check_resume import check_resume
    from .api.compare import compare_resume
    from .api.inspect import inspect_checkpoint
    from .checkpointer.loop import Checkpointer
    from .core.errors import (
        AmbiguousError,
        CheckpointError,
        DamagedError,
        InvalidJsonError,
        MismatchError,
        RunError,
        TooNewError,
        TruncatedError,
        UnreadableError,
        UsageError,
    )
    from .core.finding import Finding
    from .core.results import CheckpointDiff, Comparison, Conversion, Inspection, Repair, Trial
    from .core.resume_check import Lost, ResumeCheck
    from .core.workload import Workload
    from .fixes.waiting.cure import SafeResumeHandle, enable_safe_resume
    from .formats.latest import latest_checkpoint
    from .mend.convert import convert_checkpoint
    from .mend.diff import diff_checkpoints
    from .mend.repair import repair_checkpoint
    from .resume.restore import safe_resume
    from .resume.result import Cast, Resumed
    from .save.checkpoint import save_checkpoint
    from .storage.errors import StorageError

__all__ = [
    "AmbiguousError",
    "Cast",
    "CheckpointDiff",
    "CheckpointError",
    "Checkpointer",
    "Comparison",
    "Conversion",
    "DamagedError",
    "Finding",
    "Inspection",
    "InvalidJsonError",
    "Lost",
    "MismatchError",
    "Repair",
    "ReplayError",
    "ResumeCheck",
    "Resumed",
    "RunError",
    "SafeResumeHandle",
    "StorageError",
    "TooNewError",
    "Trial",
    "TruncatedError",
    "UnreadableError",
    "UsageError",
    "Workload",
    "check_resume",
    "compare_resume",
    "convert_checkpoint",
    "diff_checkpoints",
    "enable_safe_resume",
    "inspect_checkpoint",
    "latest_checkpoint",
    "repair_checkpoint",
    "safe_resume",
    "save_checkpoint",
]

_HOMES = {
    "AmbiguousError": "core.errors",
    "Cast": "resume.result",
    "CheckpointDiff": "core.results",
    "CheckpointError": "core.errors",
    "Checkpointer": "checkpointer.loop",
    "Comparison": "core.results",
    "Conversion": "core.results",
    "DamagedError": "core.errors",
    "Finding": "core.finding",
    "Inspection": "core.results",
    "InvalidJsonError": "core.errors",
    "Lost": "core.resume_check",
    "MismatchError": "core.errors",
    "Repair": "core.results",
    "ReplayError": "allocator.trace",
    "ResumeCheck": "core.resume_check",
    "Resumed": "resume.result",
    "RunError": "core.errors",
    "SafeResumeHandle": "fixes.waiting.cure",
    "StorageError": "storage.errors",
    "TooNewError": "core.errors",
    "Trial": "core.results",
    "TruncatedError": "core.errors",
    "UnreadableError": "core.errors",
    "UsageError": "core.errors",
    "Workload": "core.workload",
    "check_resume": "api.check_resume",
    "compare_resume": "api.compare",
    "convert_checkpoint": "mend.convert",
    "diff_checkpoints": "mend.diff",
    "enable_safe_resume": "fixes.waiting.cure",
    "inspect_checkpoint": "api.inspect",
    "latest_checkpoint": "formats.latest",
    "repair_checkpoint": "mend.repair",
    "safe_resume": "resume.restore",
    "save_checkpoint": "save.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
