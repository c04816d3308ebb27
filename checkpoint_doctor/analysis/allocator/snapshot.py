"""Builds a trace from the plain data of `torch.cuda.memory._snapshot()`, or from the file that holds it."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ...base.errors import CheckpointError, DamagedError, UnreadableError, UsageError
from ...base.text import format_size
from ...checkpoints.formats import limits
from ...checkpoints.formats.pickles.builder import Builder
from ...checkpoints.formats.pickles.pickle_machine import read_pickle
from ...checkpoints.storage.file_bytes import source_of
from .ranges import Ranges
from .settings import MAX_BYTES, read_settings
from .trace import (
    ALLOC,
    FREE,
    GROWTHS,
    MAX_EVENTS,
    OUT_OF_MEMORY,
    RELEASES,
    SEGMENT_ALLOC,
    SEGMENT_FREE,
    SEGMENT_MAP,
    SEGMENT_UNMAP,
    WAIT,
    Event,
    Mark,
    Trace,
)

_KINDS: dict[object, int] = {
    "alloc": ALLOC,
    "free_completed": FREE,
    "free_requested": WAIT,
    "segment_alloc": SEGMENT_ALLOC,
    "segment_free": SEGMENT_FREE,
    "segment_map": SEGMENT_MAP,
    "segment_unmap": SEGMENT_UNMAP,
    "oom": OUT_OF_MEMORY,
}
_MAX_DEVICES = 1024
_MAX_SEGMENT_EVENTS = 200_000
_MAX_PATH = 500
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|checkpoint_doctor|lib[/\\]python[\d.]+)[/\\]")
_TORCH = re.compile(r"[/\\](torch|checkpoint_doctor)[/\\]")

Record = Mapping[object, object]
Locate = Callable[[list[Record]], str | None]


def users_line(frames: list[Record]) -> str | None:
    """The innermost line of the user's own code. Failing that, the innermost one outside torch."""
    outside_torch = None
    for frame in frames:
        path = frame.get("filename")
        if not isinstance(path, str) or len(path) > _MAX_PATH or not path.endswith(".py"):
            continue
        if not _LIBRARY.search(path):
            return f"{path}:{_number(frame, 'line')}"
        if outside_torch is None and not _TORCH.search(path):
            outside_torch = f"{path}:{_number(frame, 'line')}"
    return outside_torch


def read_snapshot(path: str | os.PathLike[str], limit_bytes: int | None = None) -> Trace:
    """As `from_snapshot`, for a file from `torch.cuda.memory._dump_snapshot`. None of the file's code runs."""
    try:
        source = source_of(os.fspath(path))
        if source.size > limits.INDEX_BYTES:
            raise UnreadableError(
                f"it is larger than {format_size(limits.INDEX_BYTES)}. "
                "Record again with a smaller max_entries, or with stacks='python'"
            )
        with open(path, "rb") as file:
            data = file.read(source.size)
        try:
            snapshot, _ = read_pickle(data, Builder(source))
        except DamagedError:
            raise DamagedError("it is cut short, damaged, or not a pickle. Copy or dump it again") from None
        return _build(snapshot, None, users_line, limit_bytes)
    except OSError as error:
        raise UnreadableError(f"Cannot read the memory snapshot {path}: {error.strerror}.") from None
    except CheckpointError as error:
        raise type(error)(f"Cannot read the memory snapshot {path}: {error}.") from None


def from_snapshot(
    snapshot: object,
    device: int | None = None,
    *,
    marks: Iterable[tuple[str, int]] = (),
    count: int | None = None,
    max_entries: int | None = None,
    limit_bytes: int | None = None,
    retries: int | None = None,
    locate: Locate = users_line,
) -> Trace:
    """The trace of one device.

    Args:
        snapshot: What `torch.cuda.memory._snapshot()` returned.
        device: The device's index. By default, one that ran out of memory, or else the one with the most events.
        marks: Names, each with what `event_count` gave at that moment. One from before the history moves to its start.
        count: What `event_count` gave when the snapshot was taken. Marks need it if the history began late.
        max_entries: What `_record_memory_history` was given. It shows whether the oldest events were overwritten.
        limit_bytes: The run's memory limit, if one was set.
        retries: `num_alloc_retries` of `memory_stats()`. With 0, no release is mistaken for memory pressure.
        locate: Picks the source line of an allocation from its frames, which come innermost first.
    """
    try:
        trace = _build(snapshot, device, locate, limit_bytes, max_entries)
    except CheckpointError as error:
        raise type(error)(f"Cannot read the memory snapshot: {error}.") from None
    # torch's counters do not count a WAIT.
    ends = [trace.inherited]
    ends += [end for end, event in enumerate(trace.events, 1) if end > trace.inherited and event.kind != WAIT]
    recorded = len(ends) - 1
    missed = 0 if count is None else count - recorded
    if missed < 0:
        return replace(trace, obstacle=trace.obstacle or "the allocator's counters were reset while it was recorded")
    placed = tuple(Mark(name, ends[min(max(seen - missed, 0), recorded)]) for name, seen in marks)
    return replace(trace, marks=placed, retries=retries)


def _build(
    snapshot: object, device: int | None, locate: Locate, limit_bytes: int | None, max_entries: int | None = None
) -> Trace:
    if not isinstance(snapshot, dict) or not ("device_traces" in snapshot or "segments" in snapshot):
        raise UnreadableError("it is not from torch.cuda.memory._dump_snapshot: it has no segments and no events")
    all_segments = _records(snapshot.get("segments") or [], "segments")
    entries, segments = _of_device(snapshot.get("device_traces") or [], all_segments, device)
    lines = _Lines(locate)
    events = _events(entries, lines)
    segment_events = [event for event in events if event.kind > WAIT]
    if len(segments) + len(segment_events) > _MAX_SEGMENT_EVENTS:
        raise limits.past_limit("segment events", _MAX_SEGMENT_EVENTS)
    inherited = _inherited_segments(segment_events, segments) + _inherited_blocks(events, segments, lines)
    events = inherited + events
    if len(events) > MAX_EVENTS:
        raise limits.past_limit("events", MAX_EVENTS)

    expandable = any(event.kind == SEGMENT_MAP for event in inherited + segment_events)
    reported = snapshot.get("allocator_settings")
    settings, obstacle = read_settings(reported if isinstance(reported, dict) else {}, expandable)
    if not entries:
        obstacle = obstacle or "it has no events. Call torch.cuda.memory._record_memory_history() at the start"
    elif _has_wrapped(len(entries), max_entries, bool(inherited)):
        obstacle = f"its history is cut: only the last {len(entries):,} events were kept. Raise max_entries"
    elif _uses_private_pool(segments, entries):
        obstacle = "it used CUDA graphs or a MemPool, whose private pools the model does not follow"
    elif settings.expandable and any(event.kind == SEGMENT_ALLOC for event in segment_events):
        obstacle = "it has both expandable and ordinary segments, so the setting changed while it ran"
    return Trace(events, settings, (), len(inherited), bool(segments), limit_bytes, None, obstacle)


def _has_wrapped(entries: int, max_entries: int | None, began_late: bool) -> bool:
    if max_entries is not None:
        return entries >= max_entries
    # A snapshot does not say what max_entries was, but people choose round numbers for it.
    return began_late and (entries % 100 == 0 or entries.bit_count() == 1)


def _of_device(histories: object, segments: list[Record], device: int | None) -> tuple[list[Record], list[Record]]:
    if not isinstance(histories, list) or len(histories) > _MAX_DEVICES:
        raise DamagedError("its device_traces is not a list of devices")
    # An allocation takes up to three entries, of which the trace keeps two.
    if sum(len(history) for history in histories if isinstance(history, list)) > 2 * MAX_EVENTS:
        raise limits.past_limit("events", 2 * MAX_EVENTS)
    entries = {index: _records(history, "events") for index, history in enumerate(histories) if history}
    held: dict[int, list[Record]] = {}
    for segment in segments:
        held.setdefault(_number(segment, "device", 0), []).append(segment)

    def interest(index: int) -> tuple[bool, int, int]:
        history = entries.get(index, [])
        return any(entry.get("action") == "oom" for entry in history), len(history), len(held.get(index, []))

    used = sorted({*entries, *held})
    if device is None:
        device = max(used, key=interest, default=0)
    elif used and device not in used:
        raise UsageError(f"it has nothing for device {device}, only for {', '.join(map(str, used[:16]))}")
    return entries.get(device, []), held.get(device, [])


def _records(value: object, what: str) -> list[Record]:
    if not isinstance(value, list) or not all(map(isinstance, value, itertools.repeat(dict))):
        raise DamagedError(f"its {what} are not a list of dicts")
    return value


def _number(record: Record, key: str, default: int | None = None, below: int = 2**64) -> int:
    value = record.get(key, default)
    if type(value) is not int or not 0 <= value < below:
        raise DamagedError(f"an entry has no valid {key!r}")
    return value


def _uses_private_pool(segments: list[Record], entries: list[Record]) -> bool:
    pools = [segment.get("segment_pool_id") for segment in segments] + [entry.get("pool_id") for entry in entries]
    return any(isinstance(pool, tuple | list) and any(pool[:2]) for pool in pools if pool and pool != (0, 0))


class _Lines:
    """Looks at each stack once, however many entries share its list of frames, or the frames in that."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._by_list: dict[int, str | None] = {}
        self._by_frames: dict[tuple[int, ...], str | None] = {}

    def of(self, record: Record) -> str | None:
        frames = record.get("frames")
        if not frames:
            return None
        if id(frames) not in self._by_list:
            stack = tuple(map(id, frames)) if isinstance(frames, list) else ()
            if stack not in self._by_frames:
                self._by_frames[stack] = self._locate(_records(frames, "frames"))
            self._by_list[id(frames)] = self._by_frames[stack]
        return self._by_list[id(frames)]


def _events(entries: list[Record], lines: _Lines) -> list[Event]:
    """It visits each entry once, and calls as little as it can: a watched script waits for this."""
    events: list[Event] = []
    # Training repeats itself, so most events can share one object. Types come first: hashing a tuple can take ages.
    shared: dict[tuple[object, ...], Event] = {}
    waiting: tuple[int, int, int] | None = None
    for entry in entries:
        action = entry.get("action")
        if type(action) is not str:
            raise DamagedError("an entry has no valid 'action'")
        if (kind := _KINDS.get(action)) is None:
            continue
        address = entry.get("device_free", 0) if kind == OUT_OF_MEMORY else entry.get("addr")
        nbytes, stream = entry.get("size"), entry.get("stream", 0)
        if type(address) is not int or not 0 <= address < 2**64:
            raise DamagedError("an entry has no valid 'addr'")
        if type(nbytes) is not int or not 0 <= nbytes < MAX_BYTES:
            raise DamagedError("an entry has no valid 'size'")
        if type(stream) is not int or not 0 <= stream < 2**64:
            raise DamagedError("an entry has no valid 'stream'")
        # A block that is freed at once did not wait.
        if waiting and (kind != FREE or address != waiting[0]):
            events.append(Event(WAIT, *waiting))
        waiting = (address, nbytes, stream) if kind == WAIT else None
        if not waiting:
            row = kind, address, nbytes, stream, lines.of(entry) if kind in (ALLOC, OUT_OF_MEMORY) else None
            events.append(shared.get(row) or shared.setdefault(row, tuple.__new__(Event, row)))
    return [*events, Event(WAIT, *waiting)] if waiting else events


def _inherited_segments(events: list[Event], segments: list[Record]) -> list[Event]:
    """The segments from before the first event: those at the end, with every event undone."""
    ranges = Ranges()
    for segment in segments:
        nbytes = _number(segment, "total_size", below=MAX_BYTES)
        expandable = bool(segment.get("is_expandable"))
        ranges.add(_number(segment, "address"), nbytes, _number(segment, "stream", 0), expandable)
    for event in reversed(events):
        if event.kind in GROWTHS:
            ranges.remove(event.address, event.nbytes)
        elif event.kind in RELEASES:
            ranges.add(event.address, event.nbytes, event.stream, event.kind == SEGMENT_UNMAP)
    return ranges.held


def _inherited_blocks(events: list[Event], segments: list[Record], lines: _Lines) -> list[Event]:
    """The blocks from before the first event: those that are freed, or live at the end, with no event of their own."""
    allocated: set[int] = set()
    inherited: dict[int, Event] = {}
    for event in events:
        if event.kind == ALLOC:
            allocated.add(event.address)
        elif event.kind == FREE and event.address not in allocated:
            inherited[event.address] = event._replace(kind=ALLOC)
    blocks_seen = 0
    for segment in segments:
        blocks = _records(segment.get("blocks", []), "blocks")
        blocks_seen += len(blocks)
        if blocks_seen > MAX_EVENTS:
            raise limits.past_limit("blocks", MAX_EVENTS)
        address = _number(segment, "address")
        for block in blocks:
            nbytes = _number(block, "size", below=MAX_BYTES)
            if block.get("state") != "inactive" and address not in allocated:
                inherited[address] = Event(ALLOC, address, nbytes, _number(segment, "stream", 0), lines.of(block))
            address += nbytes
    return [inherited[address] for address in sorted(inherited)]
