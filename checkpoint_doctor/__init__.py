"""Find and remove the extra memory that resuming a PyTorch checkpoint costs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .api.compare import compare_resume
    from .api.inspect import inspect_checkpoint
    from .core.errors import CheckpointError
    from .core.workload import Workload
    from .formats.latest import latest_checkpoint
    from .resume.restore import safe_resume
    from .resume.save import save_checkpoint

__all__ = [
    "CheckpointError",
    "Workload",
    "compare_resume",
    "inspect_checkpoint",
    "latest_checkpoint",
    "safe_resume",
    "save_checkpoint",
]

_HOMES = {
    "CheckpointError": "core.errors",
    "Workload": "core.workload",
    "compare_resume": "api.compare",
    "inspect_checkpoint": "api.inspect",
    "latest_checkpoint": "formats.latest",
    "safe_resume": "resume.restore",
    "save_checkpoint": "resume.save",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
