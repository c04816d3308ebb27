"""The self-check: the model must give every allocation of a trace the address that it really got."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from ...base.text import format_size
from .cache import FIRST_RANK, SPACE_BITS, pool_of
from .ranges import Ranges
from .requests import EMPTY_CACHE, InheritedSegment, Requests
from .settings import MAX_BYTES, MIB, SMALL_REQUEST, SMALL_SEGMENT
from .trace import ALLOC, FREE, GROWTHS, OUT_OF_MEMORY, RELEASES, SEGMENT_ALLOC, WAIT, Event, ReplayError, Trace

_CUT = "its history is cut: it begins after the run did. Record from the start, with a larger max_entries"
_OTHER_RULES = (
    "The usual causes are CUDA graphs or a MemPool, allocator settings that changed or were not saved, "
    "and a history with a gap"
)


class _Mismatch(Exception):
    def __init__(self, position: int, reason: str) -> None:
        self.position, self.reason = position, reason


def verify(trace: Trace) -> Requests:
    """The requests of `trace`, once the model has reproduced it. Otherwise raises ReplayError, which says why not.

    If the run ended by running out of memory, the request that failed is the last.
    """
    reason = trace.obstacle
    if reason is None:
        mismatches = []
        for oldest_first in (False, True):
            try:
                return _Check(trace, oldest_first).run()
            except _Mismatch as mismatch:
                mismatches.append((mismatch.position, mismatch.reason))
        reason = max(mismatches)[1]
    raise ReplayError(f"Nothing is forecast for this run, because {reason}.")


def peak_reserved(events: Sequence[Event]) -> int:
    reserved = peak = 0
    for event in events:
        if event.kind in GROWTHS:
            reserved += event.nbytes
            peak = max(peak, reserved)
        elif event.kind in RELEASES:
            reserved -= event.nbytes
    return peak


def _segment_ranks(trace: Trace, oldest_first: bool) -> dict[int, int]:
    """The position just after each new segment, which is that of the allocation that made it, to its rank."""
    made = [(event.address, index + 1) for index, event in enumerate(trace.events) if event.kind == SEGMENT_ALLOC]
    if oldest_first:
        made = [(address, position) for address, position in made if position <= trace.inherited]
    else:
        made.sort()
    return {position: rank for rank, (_, position) in enumerate(made, FIRST_RANK)}


class _Check:
    def __init__(self, trace: Trace, oldest_first: bool) -> None:
        self.trace = trace
        self.peak = peak_reserved(trace.events)
        # The real address of each live allocation to its name, and each of the model's segments to its real address.
        self.live: dict[int, int] = {}
        self.bases: dict[int, int] = {}
        self.streams: dict[int, int] = {}
        ranks = _segment_ranks(trace, oldest_first)
        inherited = self._inherit(ranks)
        # An inherited segment's rank stays taken, under a name that no allocation has.
        ranks = {-position if position <= trace.inherited else position: rank for position, rank in ranks.items()}
        self.requests = Requests(trace.settings, oldest_first, ranks, inherited, array("q"))
        self.cache = self.requests.new_cache()

    def _pool(self, stream: int, small: bool) -> int:
        return pool_of(self.streams.setdefault(stream, len(self.streams)), small)

    def _inherit(self, ranks: dict[int, int]) -> list[InheritedSegment]:
        """The memory from before the history. A little of it, tightly packed, is a model that was built first."""
        trace = self.trace
        before = trace.events[: trace.inherited]
        if not before:
            return []
        if not trace.start_known:
            raise _Mismatch(0, _CUT)
        ranges = Ranges()
        segments: dict[int, InheritedSegment] = {}
        unused = 0
        for position, event in enumerate(before):
            if event.kind == SEGMENT_ALLOC:
                ranges.add(event.address, event.nbytes, event.stream, expandable=False)
                pool = self._pool(event.stream, event.nbytes == SMALL_SEGMENT)
                segments[event.address] = InheritedSegment(ranks[position + 1], event.nbytes, pool, [])
                self.bases[ranks[position + 1]] = event.address
                unused += event.nbytes
                continue
            index = ranges.index_of(event.address)
            if event.kind != ALLOC or index is None:
                raise _Mismatch(0, _CUT)
            base = ranges.held[index].address
            segment, offset = segments[base], event.address - base
            size = min(trace.settings.block_bytes(event.nbytes), segment.nbytes - offset)
            if segment.blocks and offset < sum(segment.blocks[-1][1:]):
                raise _Mismatch(0, _CUT)
            segment.blocks.append((position, offset, size))
            self.live[event.address] = position
            unused -= size
        # Under a lower limit, a cache this loose would have been laid out differently, in ways that we cannot see.
        if unused > self.peak // 20 + 22 * MIB:
            raise _Mismatch(0, _CUT)
        return list(segments.values())

    def run(self) -> Requests:
        events, cache, live = self.trace.events, self.cache, self.live
        block_bytes = self.trace.settings.block_bytes
        values = array("q")
        reserved = cache.reserved
        last_request = max((at for at, event in enumerate(events) if event.kind in (ALLOC, OUT_OF_MEMORY)), default=0)
        # Set while the events ahead are an allocation's way of making room.
        pressed = False
        for position in range(self.trace.inherited, len(events)):
            kind, address, nbytes, stream, _ = events[position]
            if kind == ALLOC:
                size = block_bytes(nbytes)
                pool = self._pool(stream, size <= SMALL_REQUEST)
                self._place(position, size, pool, reserved, pressed)
                live[address] = position
                values.extend((ALLOC, position, size, pool, position))
                pressed = False
            elif kind in (FREE, WAIT):
                if address not in live:
                    raise _Mismatch(position, _CUT)
                values.extend((kind, live[address], 0, 0, position))
                if kind == FREE:
                    cache.free(live.pop(address))
                else:
                    cache.waiting.add(live[address])
            elif kind in GROWTHS:
                reserved += nbytes
            elif kind in RELEASES:
                if position == 0 or events[position - 1].kind not in RELEASES:
                    pressed = self._is_pressure(position, reserved)
                    if not pressed:
                        cache.empty()
                        values.extend((EMPTY_CACHE, 0, 0, 0, position))
                reserved -= nbytes
            else:
                cache.empty()
                pressed = False
                if position < last_request:
                    # The program caught the error and went on, as cuDNN does when it tries a large workspace.
                    values.extend((EMPTY_CACHE, 0, 0, 0, position))
                else:
                    size = block_bytes(nbytes)
                    values.extend((ALLOC, position, size, self._pool(stream, size <= SMALL_REQUEST), position))
                    break
        if cache.reserved != reserved:
            raise self._mismatch(len(events) - 1, reserved)
        return replace(self.requests, values=values)

    def _place(self, position: int, size: int, pool: int, reserved: int, pressed: bool) -> None:
        limit = MAX_BYTES
        if pressed and self.trace.settings.expandable:
            self.cache.empty()
        elif pressed:
            # The lowest limit that the run can have had makes the model release what the run released.
            limit = reserved
        placed = self.cache.allocate(position, size, pool, limit)
        if placed is None or self.cache.reserved != reserved:
            raise self._mismatch(position, reserved)
        base = self.trace.events[position].address - (placed & 2**SPACE_BITS - 1)
        if self.bases.setdefault(placed >> SPACE_BITS, base) != base:
            raise self._mismatch(position, reserved)

    def _mismatch(self, position: int, reserved: int) -> _Mismatch:
        if reserved <= 0:
            return _Mismatch(position, _CUT)
        difference = "puts a block in another place than the run did"
        if self.cache.reserved != reserved:
            difference = f"holds {format_size(self.cache.reserved)} where the run held {format_size(reserved)}"
        return _Mismatch(position, f"at event {position:,} the model {difference}. {_OTHER_RULES}")

    def _is_pressure(self, position: int, reserved: int) -> bool:
        """Whether the releases from `position` on made room for a request. Otherwise they are an `empty_cache()`."""
        trace, events = self.trace, self.trace.events
        while position < len(events) and events[position].kind in RELEASES:
            position += 1
        while position < len(events) and events[position].kind in GROWTHS:
            position += 1
        if position == len(events) or events[position].kind not in (ALLOC, OUT_OF_MEMORY):
            return False
        request = events[position]
        if request.kind == OUT_OF_MEMORY:
            return True
        # Releasing only oversize blocks does not count as a retry.
        if trace.retries == 0 and trace.settings.max_split_bytes == MAX_BYTES:
            return False
        size = trace.settings.block_bytes(request.nbytes)
        if self.cache.has_block(size, self._pool(request.stream, size <= SMALL_REQUEST)):
            return False
        # The run had room for as much as it ever held.
        return reserved + trace.settings.segment_bytes(size) > self.peak
