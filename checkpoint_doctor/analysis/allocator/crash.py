"""Explains a run's last out-of-memory error, or its peak if it had none."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from .edits import with_expandable_segments, without_allocations
from .layout import Block, Segment, peak, segments_at
from .need import find_need
from .ranges import Ranges
from .settings import MIB, SEGMENT_UNIT, SMALL_REQUEST, SMALL_SEGMENT, Settings, round_up
from .trace import ALLOC, GROWTHS, OUT_OF_MEMORY, RELEASES, SEGMENT_MAP, ReplayError, Trace
from .verify import peak_reserved, verify

Cause = Literal["tensors", "fragmentation", "unknown"]

# The driver can refuse a request that is a little smaller than the memory that it reports as free.
_DRIVER_SLACK = 32 * MIB
# At a peak, fragmentation is the cause if this share of the reserved memory is stranded.
_FRAGMENTED_SHARE = 0.1
# Where the limit is not known, tensors are the cause if no more than this share is unused.
_NEGLIGIBLE_SHARE = 0.02


@dataclass(frozen=True)
class Pin:
    """A line whose allocations keep segments that are at least half empty from being given back."""

    line: str | None
    # The longest-lived block of each such segment.
    blocks: tuple[Block, ...]
    # The free memory in those segments.
    stranded_bytes: int


@dataclass(frozen=True)
class Failure:
    """The request that ran out of memory."""

    request_bytes: int
    line: str | None
    # How much more memory would have let this one request through. At most that, where the limit is not known.
    missing_bytes: int
    # Whether the program allocated again afterwards, so it caught the error.
    caught: bool


@dataclass(frozen=True)
class Explanation:
    position: int
    # None where the moment explained is the peak.
    failure: Failure | None
    cause: Cause
    tensor_bytes: int
    reserved_bytes: int
    # Free memory in segments that are partly in use, which the allocator cannot give back.
    stranded_bytes: int
    # What the allocator could have: the limit that was set, or what the card had left for it. None where not known.
    limit_bytes: int | None
    # False if memory from before the history is missing. The figures above are then too low.
    complete: bool
    pins: list[Pin]
    # Forecasts, for the run up to and with the failed request. None where `not_replayed` says why.
    needed_bytes: int | None = None
    expandable_needed_bytes: int | None = None
    # None also where the limit is not known closely enough to tell.
    expandable_fits: bool | None = None
    not_replayed: str | None = None


def explain(trace: Trace, optional: Collection[int] = ()) -> Explanation:
    """What filled the memory at the last out-of-memory error of `trace`, or else at its peak.

    The forecasts leave out the allocations in `optional`, which the program does without where memory is short.
    """
    failures = [index for index, event in enumerate(trace.events) if event.kind == OUT_OF_MEMORY]
    position = failures[-1] if failures else peak(trace).position
    segments = segments_at(trace, position)
    reserved = sum(segment.nbytes for segment in segments)
    tensors = sum(segment.used_bytes for segment in segments)
    stranded = sum(_stranded_bytes(segment, trace.settings) for segment in segments)
    complete = trace.start_known or _starts_empty(trace)

    failure = None
    cause: Cause = "fragmentation" if stranded > _FRAGMENTED_SHARE * reserved else "tensors"
    lowest_limit = highest_limit = trace.limit_bytes
    replayed = trace
    tensors_overflow = card_was_full = False
    if failures:
        event = trace.events[position]
        size = trace.settings.block_bytes(event.nbytes)
        wanted = trace.settings.segment_bytes(size)
        lowest_limit, highest_limit = _limits(trace, position, reserved, wanted)
        caught = any(later.kind == ALLOC for later in trace.events[position:])
        failure = Failure(event.nbytes, event.line, max(reserved + wanted - lowest_limit, SEGMENT_UNIT), caught)
        tensors_overflow = tensors + size > highest_limit
        card_was_full = lowest_limit == highest_limit != trace.limit_bytes
        if tensors + size <= lowest_limit:
            cause = "fragmentation"
        elif tensors_overflow or reserved - tensors <= _NEGLIGIBLE_SHARE * reserved:
            cause = "tensors"
        else:
            cause = "unknown"
        replayed = replace(trace, events=trace.events[: position + 1])
    if not complete:
        cause = "unknown"
    limit = lowest_limit if complete and lowest_limit == highest_limit else None
    measured = Explanation(
        position, failure, cause, tensors, reserved, stranded, limit, complete, _pins(segments, trace)
    )

    try:
        requests = without_allocations(verify(replayed), optional) if optional else verify(replayed)
        needed = expandable_needed = find_need(requests).needed_bytes
        if not trace.settings.expandable:
            expandable_needed = find_need(with_expandable_segments(requests)).needed_bytes
    except ReplayError as error:
        return replace(measured, not_replayed=str(error))
    fits = None
    if failure and (trace.settings.expandable or tensors_overflow):
        fits = False
    elif lowest_limit is not None and expandable_needed <= lowest_limit:
        fits = True
    elif highest_limit is not None and expandable_needed > highest_limit and not card_was_full:
        # A limit counts a whole request, and a card only the pages that it lacks. So on a card it may still fit.
        fits = False
    return replace(measured, needed_bytes=needed, expandable_needed_bytes=expandable_needed, expandable_fits=fits)


def _limits(trace: Trace, position: int, reserved: int, wanted: int) -> tuple[int, int]:
    """The least and the most that the allocator can have been allowed when the request at `position` failed."""
    if trace.limit_bytes is not None and reserved + wanted > trace.limit_bytes:
        return trace.limit_bytes, trace.limit_bytes
    driver_free = trace.events[position].address
    if driver_free < wanted + _DRIVER_SLACK:
        card = reserved + min(driver_free, wanted - 1)
        return card, card
    # The card had room, so the program set a limit. A snapshot does not say which.
    highest = reserved + wanted - 1
    held = peak_reserved(trace.events[:position])
    return (held if held <= highest else reserved), highest


def _starts_empty(trace: Trace) -> bool:
    """Whether every block lies in a segment that the history saw being made."""
    if trace.inherited:
        return False
    ranges = Ranges()
    for event in trace.events:
        if event.kind in GROWTHS:
            ranges.add(event.address, event.nbytes, event.stream, event.kind == SEGMENT_MAP)
        elif event.kind in RELEASES:
            ranges.remove(event.address, event.nbytes)
        elif event.kind == ALLOC and ranges.index_of(event.address) is None:
            return False
    return True


def _stranded_bytes(segment: Segment, settings: Settings) -> int:
    if not segment.blocks:
        return 0
    if not settings.expandable:
        return segment.free_bytes
    # Every page that no block touches can be given back.
    page = SMALL_SEGMENT if segment.blocks[0].nbytes <= SMALL_REQUEST else settings.large_segment_bytes
    touched = covered_to = 0
    for block in segment.blocks:
        offset = block.address - segment.address
        start = max(offset - offset % page, covered_to)
        covered_to = min(round_up(offset + block.nbytes, page), segment.nbytes)
        touched += covered_to - start
    return touched - segment.used_bytes


def _pins(segments: list[Segment], trace: Trace) -> list[Pin]:
    def lifetime(block: Block) -> int:
        return (len(trace.events) if block.freed_at is None else block.freed_at) - block.allocated_at

    by_line: dict[str | None, list[tuple[Block, int]]] = {}
    for segment in segments:
        stranded = _stranded_bytes(segment, trace.settings)
        if segment.blocks and stranded >= segment.used_bytes:
            block = max(segment.blocks, key=lifetime)
            by_line.setdefault(block.line, []).append((block, stranded))
    pins = [
        Pin(line, tuple(block for block, _ in pinned), sum(free for _, free in pinned))
        for line, pinned in by_line.items()
    ]
    return sorted(pins, key=lambda pin: -pin.stranded_bytes)
