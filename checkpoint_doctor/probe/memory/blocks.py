"""Allocations with their labels, and summing them up as a ledger's entries."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ...base.memory import in_cuda_blocks
from ...recording.memory_events import (
    ACTIVATIONS,
    EVALUATION,
    FIRST_STEP,
    OTHER,
    STARTUP,
    TEMPORARIES,
    TRAINING,
    Entry,
    Ledger,
    library_line,
)
from ...recording.places import Origin
from ..objects.storages import Label, StorageTable

_MOST_ENTRIES = 400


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


def passing_label(phase: str, lasts: bool) -> Label:
    """For a block that no variable led to. `phase` is the one that allocated it."""
    if lasts:
        return Label(OTHER)
    return Label(ACTIVATIONS if phase in ("forward", "backward", EVALUATION) else TEMPORARIES)


def entries_of(blocks: Iterable[Block]) -> list[Entry]:
    """Largest first. Past a few hundred, the rest are summed by category."""
    entries: dict[object, Entry] = {}
    for block in blocks:
        # A whole trainer can be beneath one line of the user's, so its own lines tell blocks apart too.
        key = (block.label, block.origin.location, library_line(block.origin.library), block.lasts)
        if key not in entries:
            entries[key] = Entry(bytes=0, count=0, lasts=block.lasts, **block.label._asdict())
            entries[key].location, entries[key].library = block.origin.location, list(block.origin.library)
        entries[key].bytes += block.nbytes
        entries[key].count += 1
    ranked = sorted(entries.values(), key=lambda entry: -entry.bytes)
    rest: dict[object, Entry] = {}
    for entry in ranked[_MOST_ENTRIES:]:
        empty = Entry(category=entry.category, bytes=0, count=0, lasts=entry.lasts)
        total = rest.setdefault((entry.category, entry.lasts), empty)
        total.bytes += entry.bytes
        total.count += entry.count
    return [*ranked[:_MOST_ENTRIES], *rest.values()]


def ledger_between_steps(
    table: StorageTable, device: torch.device, span: str, step: int, allocated_bytes: int | None
) -> Ledger:
    """For where there is no history of allocations. `allocated_bytes` is what the device's meter shows now."""
    size = in_cuda_blocks if device.type == "cuda" else int
    blocks = [
        Block(size(storage.nbytes()), label, Origin())
        for storage, label in table.labelled()
        if storage.device == device
    ]
    unowned = 0 if allocated_bytes is None else allocated_bytes - sum(block.nbytes for block in blocks)
    return Ledger(span=span, step=step, at_peak=False, entries=entries_of(blocks), unowned_bytes=unowned)
