"""Findings about changes of set-up, each with what it costs."""

from collections.abc import Iterator

from ...base.findings import Finding, finding
from ...base.text import capitalised, format_size
from ..config_diff import Change, Pair
from .shares import Share, changes_between


def change_finding(change: Change, cost: int = 0) -> Finding:
    """`cost` is what the change adds to the peak, or zero where that is too little to mention."""
    message = f"{capitalised(change.what)}."
    if cost > 0:
        message += f" That adds {format_size(cost)} to the peak."
    elif cost < 0:
        message += f" That takes {format_size(-cost)} off the peak."
    is_harmless = change.is_doubtful and cost <= 0
    nbytes = cost if cost > 0 else change.bytes
    return finding(change.code, message, change.fix, nbytes, change.location, change.holder, harmless=is_harmless)


def change_findings(pair: Pair, shares: list[Share], least_bytes: int) -> Iterator[Finding]:
    for change in changes_between(pair):
        cost = sum(share.bytes for share in shares if share.change == change)
        item = change_finding(change, cost if abs(cost) > least_bytes else 0)
        # A setting that a load replaced is worth knowing of even where it may be meant.
        if item.severity != "info" or (change.code == "settings-overwritten" and change.location):
            yield item
