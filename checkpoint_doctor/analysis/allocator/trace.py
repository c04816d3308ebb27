"""What one device's allocator did, event by event.

A *position* is a place between two events: position 0 is before the first. An allocation is named by the position of
its event.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from ...base.errors import CheckpointError, UsageError
from .settings import Settings

# The kinds of event. They are plain integers because the replay compares millions of them.
ALLOC: Final = 0
FREE: Final = 1
# A tensor died, but its block waits for another stream (`record_stream`). Its FREE comes later, or never.
WAIT: Final = 2
SEGMENT_ALLOC: Final = 3
SEGMENT_FREE: Final = 4
SEGMENT_MAP: Final = 5
SEGMENT_UNMAP: Final = 6
OUT_OF_MEMORY: Final = 7
GROWTHS: Final = (SEGMENT_ALLOC, SEGMENT_MAP)
RELEASES: Final = (SEGMENT_FREE, SEGMENT_UNMAP)

MAX_EVENTS = 2_000_000

# Each event of torch's history, other than a request to free, adds one to exactly one of these.
_COUNTERS = ("active.all.allocated", "active.all.freed", "num_device_alloc", "num_device_free", "num_ooms")


class ReplayError(CheckpointError):
    """A trace that the model cannot reproduce, so nothing can be forecast from it."""


class Event(NamedTuple):
    kind: int
    # For OUT_OF_MEMORY, the bytes that the driver still had free.
    address: int
    nbytes: int
    stream: int
    # "file:line" of an allocation, where the history has stacks.
    line: str | None = None


class Mark(NamedTuple):
    name: str
    position: int


@dataclass(frozen=True)
class Trace:
    events: Sequence[Event] = field(repr=False)
    settings: Settings = field(default_factory=Settings)
    marks: tuple[Mark, ...] = ()
    # The first this many events were not recorded. They stand for the segments and blocks that already existed.
    inherited: int = 0
    # False for a snapshot without `segments`: memory from before the history may then be missing.
    start_known: bool = True
    # The limit that the run had, and how often it emptied the cache to stay under it. None where not known.
    limit_bytes: int | None = None
    retries: int | None = None
    # Why no replay can be trusted, where the snapshot alone shows that.
    obstacle: str | None = None

    def position(self, name: str) -> int:
        """The position of the first mark called `name`."""
        for mark in self.marks:
            if mark.name == name:
                return mark.position
        raise UsageError(f"The allocator trace has no mark {name!r}.")

    def allocations_at(self, position: int, addresses: Iterable[int]) -> list[int]:
        """The allocations that were live at `position` and start at `addresses`, in that order and each once.

        An address is a storage's `data_ptr()`. One that the allocator does not know, such as an empty tensor's, is
        left out.
        """
        live: dict[int, int] = {}
        for index, event in enumerate(self.events[:position]):
            if event.kind == ALLOC:
                live[event.address] = index
            elif event.kind == FREE:
                live.pop(event.address, None)
        return [live[address] for address in dict.fromkeys(addresses) if address in live]


def event_count(stats: Mapping[str, int]) -> int:
    """How many events the allocator has had, from `torch.cuda.memory_stats()`. It needs no snapshot."""
    return sum(stats.get(name, 0) for name in _COUNTERS)
