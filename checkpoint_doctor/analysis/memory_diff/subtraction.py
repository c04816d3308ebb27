"""One ledger less another, with DDP's gradient buckets told apart."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

from ...base.text import MIB
from ...recording.events import Census, OutOfMemory, Startup, Step
from ...recording.memory_events import (
    ACTIVATIONS,
    CHECKPOINT,
    EVALUATION,
    FIRST_STEP,
    GRADIENTS,
    OPTIMIZER_STATE,
    OTHER,
    PARAMETERS,
    SAVE,
    STARTUP,
    TEMPORARIES,
    TRAINING,
    Entry,
    Ledger,
    SavePeak,
    library_line,
)
from ...recording.reader import Process
from ..processes import evaluations_peak, highest, noticeable_bytes, settings_of

# Allocated bytes that belong to no tensor that was found.
UNOWNED = "unowned"
# DDP's gradient buckets, which a recording has among its other tensors.
BUCKETS = "ddp_buckets"
PASSING = (GRADIENTS, ACTIVATIONS, TEMPORARIES)
_TRAINING_NEEDS = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE)
_HELD = (CHECKPOINT, OTHER)
_DDP_SOURCE = "torch/nn/parallel/distributed.py:"
# The allocator rounds each bucket up, and the same line makes DDP's small tables.
_SIZE_TOLERANCE = 0.02
_RATE_TOLERANCE = 1.25


def peaks_of(process: Process) -> dict[str, int]:
    """The peak allocated of each span that the run had."""
    steps = process.all(Step)
    readings = [(STARTUP, event.peak_allocated_bytes) for event in process.all(Startup)]
    first = FIRST_STEP if ledger_of(process, FIRST_STEP) else TRAINING
    readings += [(first if step.step == 1 else TRAINING, step.peak_allocated_bytes) for step in steps]
    readings.append((EVALUATION, evaluations_peak(process)))
    for failure in process.all(OutOfMemory):
        span = failure.phase if failure.phase in (STARTUP, EVALUATION) else TRAINING
        readings.append((span, failure.peak_allocated_bytes))
    peaks: dict[str, int] = {}
    for span, peak in readings:
        if peak:
            peaks[span] = max(peak, peaks.get(span, 0))
    return peaks


def costly_save(process: Process) -> tuple[SavePeak, int] | None:
    """A save whose copies take it above training and evaluation, and by how much."""
    save, steps = process.last(SavePeak), process.all(Step)
    peaks = [peak for step in steps for phase, peak in step.phases.items() if phase != SAVE]
    otherwise = highest([*peaks, evaluations_peak(process)])
    if save is None or otherwise is None:
        return None
    excess = save.peak_allocated_bytes - otherwise
    return (save, excess) if max(MIB, noticeable_bytes(process)) <= excess <= 2 * save.copied_bytes else None


def is_collected_by_then(run: Process, baseline: Process, holder: str | None, nbytes: int) -> bool:
    """Whether the holder grows in the baseline fast enough to have this much more at the step where the run began."""
    rows = [
        (census.step, row) for census in baseline.all(Census) for row in census.holders.values() if row.name == holder
    ]
    if len(rows) < 2 or not run.all(Step) or rows[-1][1].count <= rows[0][1].count or rows[-1][0] == rows[0][0]:
        return False
    (first_step, first), (last_step, last) = rows[0], rows[-1]
    a_step = (last.total_bytes - first.total_bytes) / (last_step - first_step)
    return nbytes <= _RATE_TOLERANCE * a_step * (run.setup.steps_done_before or 0)


def ledger_of(process: Process, span: str) -> Ledger | None:
    return next((ledger for ledger in reversed(process.all(Ledger)) if ledger.span == span), None)


def entries_of(process: Process, span: str, *categories: str) -> list[Entry]:
    """Those of its ledger, if it has one. With no category, all."""
    ledger = ledger_of(process, span)
    return [entry for entry in (ledger.entries if ledger else ()) if not categories or entry.category in categories]


def bytes_in(process: Process, span: str, *categories: str) -> int:
    return sum(entry.bytes for entry in entries_of(process, span, *categories))


def entries_at_peak(ledger: Ledger, peak_bytes: int) -> list[Entry]:
    """They add up to the measured peak.

    A ledger from between two steps lacks what the step itself makes. One from the peak lacks only the allocator's
    rounding, unless a later step went higher.
    """
    entries = [*ledger.entries, Entry(category=UNOWNED, bytes=ledger.unowned_bytes)]
    rest = peak_bytes - sum(entry.bytes for entry in entries)
    return [*entries, Entry(category=UNOWNED if ledger.at_peak else ACTIVATIONS, bytes=rest, lasts=False)]


def _kind(entry: Entry) -> str:
    """A tensor that one run made may be one that the other run loaded."""
    return OTHER if entry.category in _HELD else entry.category


def _is_unheld(entry: Entry) -> bool:
    return entry.category == OTHER and not entry.holder


# Ways of telling that two entries are the same tensors, the surest first. None means that a way does not apply.
_SAMENESS: list[Callable[[Entry], Hashable | None]] = [
    lambda entry: (entry.category, entry.description, entry.location, library_line(entry.library), entry.lasts),
    lambda entry: (entry.category, entry.holder, library_line(entry.library) or entry.location),
    lambda entry: entry.holder and (_kind(entry), entry.holder),
    lambda entry: entry.location and (_kind(entry), library_line(entry.library) or entry.location),
    # Before names, so that of two models the one that is left over is the one that does not train.
    lambda entry: entry.category if entry.category in (*_TRAINING_NEEDS, BUCKETS, UNOWNED) else None,
    lambda entry: entry.holder if entry.category in (PARAMETERS, *_HELD) else None,
    # The same tensors under another name, from another branch of the script.
    lambda entry: (entry.bytes, entry.count) if entry.category in _HELD else None,
    # A library's workspace, which belongs to whichever line needed it first.
    lambda entry: entry.bytes if _is_unheld(entry) else None,
    lambda entry: _is_unheld(entry) or None,
]


def subtract(entries: list[Entry], baseline: list[Entry]) -> list[Entry]:
    """What is left once like has cancelled like, largest first. What only the baseline has is negative."""
    mine, theirs = ([dataclasses.replace(entry) for entry in side] for side in (entries, baseline))
    for sameness in _SAMENESS:
        _cancel(mine, theirs, sameness)
    left = [*mine, *(dataclasses.replace(entry, bytes=-entry.bytes) for entry in theirs)]
    return sorted((entry for entry in left if entry.bytes), key=lambda entry: -entry.bytes)


def _cancel(mine: list[Entry], theirs: list[Entry], sameness: Callable[[Entry], Hashable | None]) -> None:
    partners: dict[Hashable, list[Entry]] = {}
    for entry in theirs:
        if entry.bytes > 0 and (key := sameness(entry)):
            partners.setdefault(key, []).append(entry)
    # What stays of a checkpoint goes last: where a holder has both, that is the part that the other run lacks.
    for entry in sorted(mine, key=lambda entry: entry.category == CHECKPOINT):
        for partner in partners.get(sameness(entry), []) if entry.bytes > 0 else ():
            common = min(entry.bytes, partner.bytes)
            entry.bytes -= common
            partner.bytes -= common


def with_buckets_named(entries: list[Entry], ledger: Ledger, process: Process) -> list[Entry]:
    """The entries of `ledger`, with the buckets in a category of their own."""
    settings = settings_of(process)
    # Buckets that the gradients are views of count as gradients.
    if settings.get("parallel") != "DistributedDataParallel" or settings.get("gradient_as_bucket_view"):
        return entries
    expected_bytes = process.setup.trained_bytes
    if not ledger.at_peak:
        # Without a history of allocations they are among the bytes that have no entry.
        nbytes = max(0, min(expected_bytes, ledger.unowned_bytes))
        unowned = next(entry for entry in entries if entry.category == UNOWNED)
        rest = [replace(entry, bytes=entry.bytes - nbytes) if entry is unowned else entry for entry in entries]
        return [*rest, Entry(category=BUCKETS, bytes=nbytes)]
    unheld = [entry for entry in entries if entry.category == OTHER and entry.lasts and not entry.holder]
    buckets = [entry for entry in unheld if _is_made_by_ddp(entry)]
    if not buckets:
        # Where a framework calls DDP, the ledger has the framework's lines in place of torch's. Only the size tells.
        same_size = [entry for entry in unheld if math.isclose(entry.bytes, expected_bytes, rel_tol=_SIZE_TOLERANCE)]
        buckets = [entry for entry in same_size if library_line(entry.library)][:1]
    return [replace(entry, category=BUCKETS) if any(entry is one for one in buckets) else entry for entry in entries]


def _is_made_by_ddp(entry: Entry) -> bool:
    return bool(entry.library) and entry.library[0].replace("\\", "/").startswith(_DDP_SOURCE)
