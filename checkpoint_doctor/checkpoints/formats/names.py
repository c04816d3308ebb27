"""The names that checkpoints have in a run's folder."""

import re
from dataclasses import dataclass

# What was set aside, or was never finished.
UNFINISHED_NAME = re.compile(r"\..*|tmp-checkpoint.*|.*\.(tmp|part|partial)")
# A file too damaged to be known by content may still say by its name that it held a run.
RESUMABLE_NAME = re.compile(r".*\.(pt|pth|ckpt|pth\.tar)|checkpoint[-_]\d+|global_step\d+")
# An empty file in a sharded checkpoint. One that has lost its hidden .metadata, as in a careless copy, then counts as
# damaged. It would otherwise look like a save that was killed, and the run would start again.
FINISHED_MARK = "finished"
_NAME = re.compile(r"checkpoint-(\d{9,})(-non-finite)?\.pt")


@dataclass(frozen=True)
class Saved:
    """One of a Checkpointer's checkpoints."""

    step: int
    is_finite: bool = True

    @classmethod
    def named(cls, name: str) -> "Saved | None":
        match = _NAME.fullmatch(name)
        saved = cls(int(match[1]), not match[2]) if match else None
        return saved if saved and saved.name == name else None

    @property
    def name(self) -> str:
        return f"checkpoint-{self.step:09d}{'' if self.is_finite else '-non-finite'}.pt"
