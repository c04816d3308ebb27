"""A diagnosis, and the severity of each code."""

from dataclasses import dataclass
from typing import Literal

from .text import quoted

Severity = Literal["info", "warning", "error"]
SEVERITY_ORDER: dict[str, int] = {"info": 0, "warning": 1, "error": 2}

SEVERITIES: dict[str, Severity] = {
    "saved-on-gpu": "warning",
    "oversized-storage": "warning",
    "key-prefix": "info",
    "dtype-mismatch": "warning",
    "needs-unpickling": "warning",
    "no-optimizer-state": "info",
    "duplicate-state": "warning",
    "orphan-state": "warning",
    "state-underflow": "warning",
    "inconsistent-state": "warning",
    "truncated": "error",
    "checksum-mismatch": "error",
    "invalid-json": "error",
    "non-finite": "error",
    "checkpoint-retained": "warning",
    "load-peak": "warning",
    "allocator-layout": "warning",
    "optimizer-state-cast": "warning",
    "step-on-device": "info",
    "foreign-device": "warning",
    "memory-growth": "warning",
    "graph-retained": "warning",
    "bounded-growth": "info",
    "empty-cache-in-loop": "warning",
    "optimizer-temporaries": "info",
    "ddp-buckets": "info",
    "per-rank-batch": "warning",
    "out-of-memory": "error",
    "cache-growth": "warning",
    "varying-shapes": "info",
    "rank-imbalance": "info",
    "runs-diverge": "warning",
    "checkpoints-differ": "warning",
    "nothing-recorded": "warning",
    "file-mapped": "warning",
    "host-copies": "warning",
    "trial-failed": "warning",
    "not-comparable": "warning",
    "unexplained": "warning",
    "extra-tensors": "warning",
    "settings-overwritten": "warning",
    "state-moved": "warning",
    "model-changed": "warning",
    "state-detached": "warning",
    "state-lost": "error",
    "keys-unmatched": "error",
    "groups-differ": "error",
    "resume-does-nothing": "error",
    "extra-host-memory": "warning",
    "needed-later": "info",
    "killed-while-loading": "error",
    "save-peak": "warning",
    "evaluation-peak": "warning",
    "evaluation-keeps-graph": "warning",
    "unused-gradients": "warning",
    "cyclic-garbage": "warning",
    "worker-growth": "warning",
    "fragmentation": "warning",
    "resume-will-not-fit": "warning",
}


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str
    bytes: int | None = None
    location: str | None = None
    holder: str | None = None


def finding(
    code: str,
    message: str,
    fix: str,
    nbytes: int | None = None,
    location: str | None = None,
    holder: str | None = None,
    *,
    harmless: bool = False,
) -> Finding:
    """A finding at its code's severity, or at `info` where this instance is known to cost nothing that matters."""
    return Finding(code, "info" if harmless else SEVERITIES[code], message, fix, nbytes, location, holder)


def by_importance(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda item: (-SEVERITY_ORDER[item.severity], -(item.bytes or 0)))


def other_losses(first: Finding, findings: list[Finding]) -> list[str]:
    """For a verdict that quotes only the first finding. Mending that would leave these lost."""
    names = [item.holder for item in findings if item.code == first.code == "state-lost" and item.severity != "info"]
    others = [name for name in names if name not in (None, first.holder)]
    return [f"Also affected: {quoted(others)}."] if others else []
