"""What was cured and what was left to torch, and which loads are worth a look at all."""

import os
from dataclasses import dataclass
from typing import Literal

import torch

from ...base.frames import frames, module_of
from ...base.host import distributed_rank
from ...base.text import MIB, format_size
from ...base.warn import say

# A smaller file is torch's alone.
MIN_FILE_BYTES = MIB
# Large files with no weights in them are data after this many, and copying each would slow training.
_MAX_OTHER_FILES = 4
_FETCHING_MODULE = "torch.utils.data._utils.fetch"


@dataclass(frozen=True)
class Outcome:
    """What became of one load.

    Attributes:
        kind: The call that loaded.
        name: The file's path, or the optimizer's class.
        cured_bytes: How much takes no device memory and no anonymous host memory until it is used.
        left_because: Why some or all of it was left to torch. None if nothing was.
    """

    kind: Literal["torch.load", "safetensors", "optimizer"]
    name: str
    cured_bytes: int
    left_because: str | None = None

    def __str__(self) -> str:
        name = f"the state of {self.name}" if self.kind == "optimizer" else self.name
        if not self.cured_bytes:
            return f"{name} is left to torch, because {self.left_because}."
        if self.kind == "optimizer":
            cured = f"{name}: {format_size(self.cured_bytes)} goes to the GPU at the first step."
        else:
            cured = f"{name}: {format_size(self.cured_bytes)} waits on disk until it is used."
        if self.left_because is None:
            return cured
        return f"{cured} The rest is left to torch, because {self.left_because}."


class Journal:
    def __init__(self, quiet: bool) -> None:
        self.outcomes: list[Outcome] = []
        self.is_active = True
        self.has_seen_load = False
        self._quiet = quiet
        self._said: set[str] = set()
        self._other_files = 0

    def wants_file(self, looks_like_checkpoint: bool) -> bool:
        if not looks_like_checkpoint:
            self._other_files += 1
        return looks_like_checkpoint or self._other_files <= _MAX_OTHER_FILES

    def add(self, outcome: Outcome) -> None:
        """A file is named once, and so is each reason for leaving a load to torch."""
        topic = outcome.left_because or outcome.name
        if outcome.cured_bytes or outcome not in self.outcomes[-100:]:
            self.outcomes.append(outcome)
        # An optimizer's state is part of a file that has had its line, and the other ranks did as the first.
        is_routine = outcome.kind == "optimizer" or not _is_first_rank()
        if outcome.left_because or not is_routine:
            self.say_once(str(outcome), topic)

    def say_once(self, text: str, topic: str | None = None) -> None:
        """With a `topic`, only the first text about it is said."""
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self._say(text)

    def say_if_silent(self) -> None:
        """For the end of a process. One that loaded nothing, such as a launcher, has nothing to say."""
        if self._said or not _is_first_rank() or torch.utils.data.get_worker_info() is not None:
            return
        if self.outcomes:
            self._say(str(self.outcomes[0]))
        elif self.has_seen_load:
            self._say("no load needed a cure.")

    def _say(self, text: str) -> None:
        if not self._quiet:
            say(text)


def _is_first_rank() -> bool:
    joined = distributed_rank()
    return joined[0] == 0 if joined else os.environ.get("RANK", "0") == "0"


def is_loading_data() -> bool:
    """Whether a data set is reading a sample."""
    if torch.utils.data.get_worker_info() is not None:
        return True
    return any(frame.f_code.co_name == "__getitem__" or module_of(frame) == _FETCHING_MODULE for frame in frames())
