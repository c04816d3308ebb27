"""What memory looked like in the recorded run, as plain data for charts. It is read from the events, not modelled."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from .ranges import Ranges
from .trace import ALLOC, FREE, GROWTHS, RELEASES, SEGMENT_MAP, Trace


class Block(NamedTuple):
    address: int
    # The request after rounding. A remainder too small to split off counts as free.
    nbytes: int
    line: str | None
    # Positions in the trace. `freed_at` is None for a block that outlives it.
    allocated_at: int
    freed_at: int | None


@dataclass(frozen=True)
class Segment:
    """A segment, or with expandable segments a run of mapped pages."""

    address: int
    nbytes: int
    stream: int
    # The blocks in use, by address.
    blocks: tuple[Block, ...]

    @property
    def used_bytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    @property
    def free_bytes(self) -> int:
        return self.nbytes - self.used_bytes


class Point(NamedTuple):
    position: int
    tensor_bytes: int
    reserved_bytes: int


def _points(trace: Trace) -> Iterator[Point]:
    """The totals after each event, from where the recorded history begins."""
    block_bytes = trace.settings.block_bytes
    sizes: dict[int, int] = {}
    tensors = reserved = 0
    for position, (kind, address, nbytes, _, _) in enumerate(trace.events, 1):
        if kind == ALLOC:
            sizes[address] = block_bytes(nbytes)
            tensors += sizes[address]
        elif kind == FREE:
            tensors -= sizes.pop(address, 0)
        elif kind in GROWTHS:
            reserved += nbytes
        elif kind in RELEASES:
            reserved -= nbytes
        if position >= trace.inherited:
            yield Point(position, tensors, reserved)


def peak(trace: Trace) -> Point:
    """The moment when tensors took the most, and among such moments the one when the allocator held the most."""
    return max(_points(trace), key=lambda point: (point.tensor_bytes, point.reserved_bytes), default=Point(0, 0, 0))


def timeline(trace: Trace, most_points: int = 1200) -> list[Point]:
    """Memory over the whole of `trace`, in at most `most_points` points. Every stretch keeps its highs and its low."""
    stretch = len(trace.events) // max(most_points // 3, 1) + 1
    points = _points(trace)
    chosen: list[Point] = []
    while part := list(islice(points, stretch)):
        extremes = {
            min(part, key=lambda point: point.tensor_bytes),
            max(part, key=lambda point: point.tensor_bytes),
            max(part, key=lambda point: point.reserved_bytes),
        }
        chosen += sorted(extremes)
    return chosen


def segments_at(trace: Trace, position: int) -> list[Segment]:
    """The segments at `position` of `trace`, by address. A block whose segment the trace lacks is left out."""
    ranges = Ranges()
    live: dict[int, int] = {}
    for index, (kind, address, nbytes, stream, _) in enumerate(islice(trace.events, position)):
        if kind == ALLOC:
            live[address] = index
        elif kind == FREE:
            live.pop(address, None)
        elif kind in GROWTHS:
            ranges.add(address, nbytes, stream, kind == SEGMENT_MAP)
        elif kind in RELEASES:
            ranges.remove(address, nbytes)
    freed_at: dict[int, int] = {}
    for index, event in enumerate(islice(trace.events, position, None), position):
        if event.kind == FREE and event.address in live:
            freed_at.setdefault(event.address, index)
    blocks: list[list[Block]] = [[] for _ in ranges.held]
    for address, index in sorted(live.items()):
        holder = ranges.index_of(address)
        if holder is not None:
            event, held = trace.events[index], ranges.held[holder]
            nbytes = min(trace.settings.block_bytes(event.nbytes), held.address + held.nbytes - address)
            blocks[holder].append(Block(address, nbytes, event.line, index, freed_at.get(address)))
    return [
        Segment(held.address, held.nbytes, held.stream, tuple(inside))
        for held, inside in zip(ranges.held, blocks, strict=True)
    ]
