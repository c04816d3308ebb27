"""Host tensors that stand for others during a save: for state that still waits in a file, or for a device's tensors.

They are real tensors with the right values, so any code may read them. The note on their storage lets the writer
record the true device, and read a file's bytes without bringing its pages into this process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from ..index import Source
from ..storage.file_bytes import opened, read_into

_NOTE = "_checkpoint_doctor_origin"
_saving = ContextVar("saving", default=False)


@dataclass(frozen=True, slots=True)
class Origin:
    # The device that the checkpoint names for these bytes.
    device: str
    # Nothing changes them before they are written.
    is_fixed: bool = False
    # The private copy that they are mapped from, and where in it they start.
    source: Source | None = None
    offset: int = 0

    def read(self, memory: memoryview, start: int) -> None:
        assert self.source is not None
        with opened(self.source) as file:
            read_into(file, memory, self.offset + start)


def note_origin(storage: torch.UntypedStorage, origin: Origin) -> None:
    vars(storage)[_NOTE] = origin


def origin_of(storage: torch.UntypedStorage) -> Origin | None:
    origin: Origin | None = getattr(storage, _NOTE, None)
    return origin


@contextmanager
def saving() -> Iterator[None]:
    """A state dict that is taken inside this block is only going to be written."""
    token = _saving.set(True)
    try:
        yield
    finally:
        _saving.reset(token)


def is_saving() -> bool:
    return _saving.get()
