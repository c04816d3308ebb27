"""Find out why a PyTorch resume goes wrong, cure it, and mend the checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .analysis.allocator.trace import ReplayError
    from .analysis.checkpoint.inspection import inspect_checkpoint
    from .base.errors import (
        AmbiguousError,
        CheckpointError,
        DamagedError,
        InvalidJsonError,
        MismatchError,
        RunError,
        StorageError,
        TooNewError,
        TruncatedError,
        UnguardedError,
        UnreadableError,
        UsageError,
    )
    from .base.findings import Finding
    from .base.results import CheckpointDiff, Comparison, Conversion, Inspection, Lost, Repair, ResumeCheck, Trial
    from .base.strategies import Workload
    from .checkpoints.checkpointer.loop import Checkpointer
    from .checkpoints.formats.latest import latest_checkpoint
    from .checkpoints.resume.job import Cast, Resumed
    from .checkpoints.resume.restore import safe_resume
    from .checkpoints.save.checkpoint import save_checkpoint
    from .commands.check_resume.check import check_resume
    from .commands.compare_resume.compare import compare_resume
    from .commands.convert.convert import convert_checkpoint
    from .commands.diff.checkpoints import diff_checkpoints
    from .commands.repair.repair import repair_checkpoint
    from .fixes.cure.switch import SafeResumeHandle, enable_safe_resume
    from .notebooks import watch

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
    "UnguardedError",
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
    "watch",
]

_HOMES = {
    "AmbiguousError": "base.errors",
    "Cast": "checkpoints.resume.job",
    "CheckpointDiff": "base.results",
    "CheckpointError": "base.errors",
    "Checkpointer": "checkpoints.checkpointer.loop",
    "Comparison": "base.results",
    "Conversion": "base.results",
    "DamagedError": "base.errors",
    "Finding": "base.findings",
    "Inspection": "base.results",
    "InvalidJsonError": "base.errors",
    "Lost": "base.results",
    "MismatchError": "base.errors",
    "Repair": "base.results",
    "ReplayError": "analysis.allocator.trace",
    "ResumeCheck": "base.results",
    "Resumed": "checkpoints.resume.job",
    "RunError": "base.errors",
    "SafeResumeHandle": "fixes.cure.switch",
    "StorageError": "base.errors",
    "TooNewError": "base.errors",
    "Trial": "base.results",
    "TruncatedError": "base.errors",
    "UnguardedError": "base.errors",
    "UnreadableError": "base.errors",
    "UsageError": "base.errors",
    "Workload": "base.strategies",
    "check_resume": "commands.check_resume.check",
    "compare_resume": "commands.compare_resume.compare",
    "convert_checkpoint": "commands.convert.convert",
    "diff_checkpoints": "commands.diff.checkpoints",
    "enable_safe_resume": "fixes.cure.switch",
    "inspect_checkpoint": "analysis.checkpoint.inspection",
    "latest_checkpoint": "checkpoints.formats.latest",
    "repair_checkpoint": "commands.repair.repair",
    "safe_resume": "checkpoints.resume.restore",
    "save_checkpoint": "checkpoints.save.checkpoint",
    "watch": "notebooks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
