"""Finds what was alive at each peak, on the CPU from the meter and on CUDA from the allocator's history."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base.memory import in_cuda_blocks
from ...recording.memory_events import ACTIVATIONS, EVALUATION, FIRST_STEP, OTHER, STARTUP, TEMPORARIES, TRAINING
from ...recording.places import Line, Origin, origin_of, running_lines
from .. import budgets
from ..objects.storages import Label, StorageTable
from .allocator_history import Snapshots
from .cpu_meter import Allocation, StorageCounter

_ALLOCATED, _FREED = "alloc", "free_requested"

# One entry of the history, as torch gives it.
Record = Mapping[str, Any]


@dataclass(slots=True)
class Block:
    nbytes: int
    label: Label
    origin: Origin
    lasts: bool = True


def span_of(phase: str, is_first_step: bool = False) -> str:
    if phase in (STARTUP, EVALUATION):
        return phase
    return FIRST_STEP if is_first_step else TRAINING


def _passing_label(phase: str, lasts: bool) -> Label:
    """For a block that no variable led to. `phase` is the one that allocated it."""
    if lasts:
        return Label(OTHER)
    return Label(ACTIVATIONS if phase in ("forward", "backward", EVALUATION) else TEMPORARIES)


class CpuHistory:
    def __init__(self, counter: StorageCounter) -> None:
        self._counter = counter
        self._point = counter.follow_peak()
        self._span = STARTUP
        # For each span, its highest total so far and what was alive then.
        self._peaks: dict[str, tuple[int, list[Allocation]]] = {}
        self._labels: dict[Allocation, Label] = {}

    def enter(self, phase: str, is_first_step: bool) -> None:
        self._note_peak()
        self._span = span_of(phase, is_first_step)

    def _note_peak(self) -> None:
        # Of equal peaks the last counts, so that two runs are compared in their steady state.
        if self._point.nbytes >= self._peaks.get(self._span, (0, []))[0]:
            self._peaks[self._span] = self._point.nbytes, self._point.allocations()
        self._point.reset()

    def label(self, table: StorageTable) -> None:
        for storage, label in table.labelled():
            if allocation := self._counter.allocation_of(storage):
                self._labels[allocation] = label

    def end(self) -> None:
        """The counter goes on telling the point of each release, so it is made one that nothing can reach."""
        self._peaks.clear()
        self._labels.clear()
        self._point.reset()
        self._point.nbytes = sys.maxsize

    def peaks(self, device: torch.device) -> dict[str, list[Block]]:
        self._note_peak()
        origins: dict[object, Origin] = {}

        # What lasts is in every span.
        @functools.cache
        def block(allocation: Allocation) -> Block:
            stack = tuple((id(code), offset) for code, offset in allocation.raw_stack)
            if stack not in origins:
                origins[stack] = origin_of([(frame.filename, frame.line) for frame in allocation.stack])
            lasts = allocation.storage() is not None
            label = self._labels.get(allocation) or _passing_label(allocation.phase, lasts)
            return Block(allocation.nbytes, label, origins[stack], lasts)

        return {span: list(map(block, allocations)) for span, (_, allocations) in self._peaks.items()}


@dataclass
class Mark:
    """From this moment on, the run is in `phase`. Or at this moment, these addresses had these labels."""

    # How many allocations and releases the device had seen.
    position: int
    phase: str | None = None
    labels: dict[int, Label] = field(default_factory=dict)
    # The stack that began a backward pass. The pass runs on a thread of its own, whose stack lacks these lines.
    outer_lines: Sequence[Line] = ()
    is_first_step: bool = False


@dataclass(slots=True)
class _Allocation:
    record: Record
    nbytes: int
    phase: str
    outer_lines: Sequence[Line]
    made_at: int
    freed_at: int | None = None
    label: Label | None = None


class CudaHistory:
    """It only notes moments while the script runs. The history is read once, at the end, since that is slow."""

    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots
        self._marks: dict[int, list[Mark]] = {}

    def enter(self, phase: str, is_first_step: bool) -> None:
        if torch.cuda.is_initialized():
            lines = running_lines() if phase == "backward" else ()
            for number in range(torch.cuda.device_count()):
                self._add(number, Mark(_position(number), phase, outer_lines=lines, is_first_step=is_first_step))

    def label(self, table: StorageTable) -> None:
        by_device: dict[int, dict[int, Label]] = {}
        for storage, label in table.labelled():
            if storage.device.type == "cuda":
                by_device.setdefault(storage.device.index, {})[storage.data_ptr()] = label
        for number, labels in by_device.items():
            self._add(number, Mark(_position(number), labels=labels))

    def end(self) -> None:
        self._marks.clear()

    def _add(self, number: int, mark: Mark) -> None:
        marks = self._marks.setdefault(number, [])
        if len(marks) < budgets.PHASE_MARKS:
            marks.append(mark)

    def peaks(self, device: torch.device) -> dict[str, list[Block]] | None:
        """By span. None where the history does not reach back to the first allocation."""
        marks = self._marks.get(device.index, [])
        try:
            history = self._snapshots.now()["device_traces"][device.index]
        except (RuntimeError, IndexError):
            # cudaMallocAsync and pluggable allocators keep none.
            return None
        records = [record for record in history if record["action"] in (_ALLOCATED, _FREED)]
        if not records or len(records) != _position(device.index) or len(marks) >= budgets.PHASE_MARKS:
            return None
        return blocks_at_peaks(records, marks)


def _position(device: int) -> int:
    try:
        counts = torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]
    except (RuntimeError, KeyError):
        return 0
    return int(counts["allocated"] + counts["freed"])


def blocks_at_peaks(records: Sequence[Record], marks: Sequence[Mark]) -> dict[str, list[Block]]:
    """Plays the allocations and releases through, and gives the blocks that were alive at each span's peak."""
    allocations, peak_positions = _play(records, marks)
    origins: dict[tuple[int, ...], Origin] = {}

    def block(allocation: _Allocation) -> Block:
        frames = allocation.record.get("frames") or ()
        # Torch gives each allocation a list of its own, and each line of code one record.
        stack = (*map(id, frames), id(allocation.outer_lines))
        if stack not in origins:
            lines = [(frame["filename"], frame["line"]) for frame in frames]
            origins[stack] = origin_of([*lines, *allocation.outer_lines])
        lasts = allocation.freed_at is None
        label = allocation.label or _passing_label(allocation.phase, lasts)
        return Block(allocation.nbytes, label, origins[stack], lasts)

    return {
        span: [block(item) for item in allocations if item.made_at < at and (item.freed_at or at) >= at]
        for span, at in peak_positions.items()
    }


def _play(records: Sequence[Record], marks: Sequence[Mark]) -> tuple[list[_Allocation], dict[str, int]]:
    """Every allocation with its last label, and for each span the number of records before its peak."""
    allocations: list[_Allocation] = []
    alive: dict[int, _Allocation] = {}
    phase, span, total, position = STARTUP, STARTUP, 0, 0
    outer_lines: Sequence[Line] = ()
    # Bytes, then position: of equal peaks the last counts, so that two runs are compared in their steady state.
    peaks = {STARTUP: (0, 0)}
    # The last mark is there to play the records that follow the real ones.
    for mark in [*marks, Mark(len(records))]:
        for record in records[position : mark.position]:
            if record["action"] == _ALLOCATED:
                allocation = _Allocation(record, in_cuda_blocks(record["size"]), phase, outer_lines, position)
                allocations.append(allocation)
                alive[record["addr"]] = allocation
                total += allocation.nbytes
                if total >= peaks[span][0]:
                    peaks[span] = total, position + 1
            elif freed := alive.pop(record["addr"], None):
                freed.freed_at = position
                total -= freed.nbytes
            position += 1
        if mark.phase:
            phase, outer_lines = mark.phase, mark.outer_lines
            span = span_of(phase, mark.is_first_step)
        peaks[span] = max(peaks.get(span, (0, 0)), (total, position))
        for address in mark.labels.keys() & alive.keys():
            alive[address].label = mark.labels[address]
    return allocations, {span: position for span, (_, position) in peaks.items()}
