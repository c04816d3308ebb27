"""What the adapters share in loading on a framework's behalf."""

import warnings
from typing import Any

from ..base.errors import ReplacedSettingWarning
from ..checkpoints.index import CompoundTensor, Global, Placeholder
from ..checkpoints.resume.job import Resumed
from ..checkpoints.resume.restore import safe_resume
from ..checkpoints.tree import walk

# The framework restores whatever else is in the file, and has its own way of keeping ranks in step.
_LEFT_TO_THE_FRAMEWORK = {"rng": False, "collective": False, "skip": ("scheduler", "ema", "scaler")}


def resume_part(path: str, **arguments: Any) -> Resumed:
    """safe_resume, for one part of a framework's resume.

    That the file's settings replace the script's is what a framework's users expect, so it stays a note in the result.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReplacedSettingWarning)
        return safe_resume(path, **{**arguments, **_LEFT_TO_THE_FRAMEWORK})


def pickled_object(saved: object) -> str | None:
    """The name of something in a part of a checkpoint that may take its own code to rebuild."""
    for _, node in walk(saved):
        if isinstance(node, Placeholder | Global):
            return node.name
        if isinstance(node, CompoundTensor) and node.kind in ("subclass", "quantized"):
            return str(node.parts.get("class", "quantized tensor"))
    return None
