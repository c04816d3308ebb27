"""The findings of a resume command: how it changed the set-up, and what its load left behind."""

import dataclasses

from ...analysis.config_diff import Pair
from ...analysis.memory_diff.config_costs import change_findings
from ...analysis.memory_diff.shares import Share
from ...analysis.memory_diff.start_up import STATE_TWICE_FIX
from ...analysis.memory_diff.subtraction import ledger_of
from ...analysis.processes import by_rank, noticeable_bytes
from ...analysis.run import resume_findings
from ...analysis.run.verdict import findings_of
from ...analysis.tolerance import tolerance
from ...base.findings import Finding, by_importance
from ...base.results import Trial
from ...base.text import listing
from ...recording.memory_events import TRAINING, TrainingConfig
from ...recording.reader import Process, Recording
from .causes import shares_against_fresh
from .evidence import Measured, measure_command
from .extra import against_fresh


def findings_against_fresh(written: Recording, row: Trial, fresh: Recording, fresh_row: Trial) -> list[Finding]:
    """Of every rank. The rows have each command's name and status."""
    baselines = by_rank(fresh)
    pairs = [
        (measure_command(row, process), measure_command(fresh_row, baselines[rank]))
        for rank, process in by_rank(written).items()
        if rank in baselines
    ]
    if fresh_row.status != "ok" or not pairs or not all(_has_ledger(base.process) for _, base in pairs):
        return findings_of(written, resume_findings.CHECKS)
    shares = [shares_against_fresh(*pair) for pair in pairs]
    alone = findings_of(written, resume_findings.LOAD_CHECKS)
    in_fresh = {(item.code, item.holder) for item in findings_of(fresh, resume_findings.LOAD_CHECKS)}
    every_share = [share for of_rank in shares for share in of_rank]
    has_gap = any(_takes_more(*pair) for pair in pairs)
    weighed = [_weighed(item, every_share, in_fresh, has_gap) for item in alone]
    changes = _changes(pairs, shares)
    # The comparison knows more of a cast than the one run does.
    said = {(item.code, item.location) for item in changes}
    return by_importance([*changes, *(item for item in weighed if item and (item.code, item.location) not in said)])


def _takes_more(measured: Measured, fresh: Measured) -> bool:
    trial = against_fresh(measured, fresh)
    return not trial.removes_extra or (trial.extra_reserved_bytes or 0) > tolerance(fresh.trial)


def _has_ledger(process: Process) -> bool:
    return bool(ledger_of(process, TRAINING) and process.last(TrainingConfig))


def _changes(pairs: list[tuple[Measured, Measured]], shares: list[list[Share]]) -> list[Finding]:
    """What several ranks share is said once."""
    merged: dict[tuple[object, ...], tuple[Finding, list[int]]] = {}
    for (measured, fresh), of_rank in zip(pairs, shares, strict=True):
        found = change_findings(Pair(measured.process, fresh.process), of_rank, noticeable_bytes(fresh.process))
        for item in found:
            merged.setdefault((item.code, item.location, item.fix), (item, []))[1].append(measured.process.rank)
    return [
        item if len(ranks) >= len(pairs) else _with(item, f"(On rank {listing(ranks, 8)}.)")
        for item, ranks in merged.values()
    ]


def _weighed(
    item: Finding, shares: list[Share], in_fresh: set[tuple[str, str | None]], has_gap: bool
) -> Finding | None:
    """What the resumed run shows by itself may be no cost of resuming, or more of one than it seemed."""
    if item.fix == STATE_TWICE_FIX and item.severity == "info":
        # State that existed twice leaves holes in the allocator's memory, even where it sets no peak.
        return dataclasses.replace(item, severity="warning") if has_gap else item
    if item.code not in ("checkpoint-retained", "load-peak") or item.severity == "info":
        return item
    own = [share for share in shares if share.code == item.code]
    if item.code == "checkpoint-retained":
        own = [share for share in own if share.location == item.location]
    if 4 * sum(share.bytes for share in own if share.bytes > 0) >= (item.bytes or 0):
        return item
    if (item.code, item.holder) in in_fresh:
        return dataclasses.replace(_with(item, "The fresh run does this too."), severity="info")
    # The fresh run has the same tensors, and made them itself. They are live state, such as an EMA's weights.
    return None if item.code == "checkpoint-retained" else item


def _with(item: Finding, sentence: str) -> Finding:
    return dataclasses.replace(item, message=f"{item.message} {sentence}")
