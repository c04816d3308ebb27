"""Which of the files that a script has read is the one that it resumes from, and that file's record."""

import collections
import os
from typing import NamedTuple

from ...base.errors import CheckpointError
from ...base.host import rank_and_world_size
from ...base.text import counted
from . import side_files
from .record import RankRecord, Record, read_record
from .saves import local_name_of, path_of

_RECENT_FILES = 64


class Load(NamedTuple):
    # None where the bytes came from memory or from a URL.
    path: str | None
    # As the script named it.
    shown: str
    side_name: str | None = None

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path or "")

    @property
    def has_side_file(self) -> bool:
        return self.side_name is not None and os.path.isfile(os.path.join(self.folder, self.side_name))

    def named(self) -> "Load":
        return self._replace(side_name=side_files.name_of(self.path)) if self.path else self


class Loads:
    """Since the last backward pass."""

    def __init__(self) -> None:
        self.with_optimizer: Load | None = None
        self._others: collections.deque[Load] = collections.deque(maxlen=_RECENT_FILES)

    def add(self, source: object, has_optimizer: bool) -> None:
        load = Load(path_of(source), (local_name_of(source) or "the checkpoint").removesuffix(f"{os.sep}.metadata"))
        if has_optimizer:
            self.with_optimizer = load.named()
        else:
            self._others.append(load)

    def clear(self) -> None:
        self.with_optimizer = None
        self._others.clear()

    def of_the_resume(self) -> Load | None:
        """What safetensors or torch.distributed.checkpoint has read is known only by its having a side file."""
        if self.with_optimizer or not self._others:
            return self.with_optimizer
        named = (load.named() for load in reversed(self._others))
        return next((load for load in named if load.has_side_file), self._others[-1])


def record_of(load: Load | None) -> tuple[Record, RankRecord]:
    """The error says why there is none to go on from."""
    if load is None or load.path is None:
        raise CheckpointError("the optimizer's state was not seen to come from a local file")
    if (raw := side_files.read(load.folder, load.side_name) if load.side_name else None) is None:
        raise CheckpointError("it has no side file. It was saved without --exact, or has been moved or changed since")
    rank, world_size = rank_and_world_size()
    if world_size == 1 and all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):
        # A script may load before it joins the others.
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    record, own = read_record(raw, rank)
    if len(record.ranks) != world_size:
        raise CheckpointError(f"it was saved by {counted(len(record.ranks), 'rank')}, and there are now {world_size}")
    if own is None or None in record.ranks:
        raise CheckpointError("the saved run was stopped before its side file was complete")
    return record, own
