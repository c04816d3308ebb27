"""Finds what was alive at each peak on the CPU, from the meter's allocations."""

import functools
import sys

import torch

from ...recording.memory_events import STARTUP
from ...recording.places import Origin, origin_of
from ..objects.storages import Label, StorageTable
from .blocks import Block, passing_label, span_of
from .cpu_meter import Allocation, StorageCounter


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
            label = self._labels.get(allocation) or passing_label(allocation.phase, lasts)
            return Block(allocation.nbytes, label, origins[stack], lasts)

        return {span: list(map(block, allocations)) for span, (_, allocations) in self._peaks.items()}
