"""Whether a checkpoint is whole, and its values usable."""

from collections.abc import Iterator

from ...base.errors import DamagedError
from ...base.findings import Finding, finding
from ...base.text import listing
from ...checkpoints.formats.salvage import can_salvage
from ...checkpoints.tree import storages
from .contents import Check, Evidence

_EARLIER = "Resume from an earlier checkpoint"
_SAFE_SAVES = "Under `ckpt-doctor run`, a kill cannot cut a save."
_CORRECT_JSON = "Correct that file in an editor. JSON allows no comments, single quotes or trailing commas."
_BEFORE_DIVERGING = "Resume from a checkpoint saved before the run diverged."


def unreadable(error: DamagedError) -> Finding:
    """For a checkpoint that could not even be indexed."""
    fix = _CORRECT_JSON if error.code == "invalid-json" else f"{_EARLIER}."
    return finding(error.code, f"{error} Nothing in it can be read.", fix)


def damage(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    damaged = [item for item in index.damage if item.code != "invalid-json"]
    if not damaged:
        return
    lost = sum(storage.nbytes for storage in storages(index.root) if storage.offset is None)
    causes = listing((item.message for item in damaged), 3)
    fix = _next_step(evidence)
    if index.format == "deepspeed":
        fix = f"If each node saved to its own disk, copy all of their files into this folder. If not: {fix}"
    elif damaged[0].code == "truncated" and len(index.sources) == 1:
        fix += f" {_SAFE_SAVES}"
    yield finding(damaged[0].code, f"The checkpoint is not whole: {causes}.{_survivors(evidence)}", fix, lost or None)


def _survivors(evidence: Evidence) -> str:
    keys = {
        "Whole": [section.key for section in evidence.index.sections if section not in evidence.broken],
        "Not whole": [section.key for section in evidence.broken],
    }
    return "".join(f" {label}: {listing(found)}." for label, found in keys.items() if any(found))


def _next_step(evidence: Evidence) -> str:
    if can_salvage(evidence.index, evidence.broken):
        return f"{_EARLIER}, or keep what is whole: {evidence.repair_command}."
    return f"{_EARLIER}."


def invalid_json(evidence: Evidence) -> Iterator[Finding]:
    for item in evidence.index.damage:
        if item.code == "invalid-json":
            yield finding("invalid-json", f"{item.message}. A resume cannot read it.", _CORRECT_JSON)


def checksum_mismatch(evidence: Evidence) -> Iterator[Finding]:
    if corrupt := evidence.verification.corrupt:
        yield finding(
            "checksum-mismatch",
            f"The data of {listing(corrupt)} does not match its checksum. torch.load does not check, and "
            "would load it as it is. All other tensors can be read."
            f"{_survivors(evidence)}",
            f"Copy the file again. If that does not help: {_next_step(evidence)}",
        )


def non_finite(evidence: Evidence) -> Iterator[Finding]:
    checked = evidence.verification
    if checked.with_nan:
        yield finding("non-finite", f"There is NaN in {listing(checked.with_nan)}.", _BEFORE_DIVERGING)
    if checked.trained_with_inf:
        yield finding("non-finite", f"There is Inf in {listing(checked.trained_with_inf)}.", _BEFORE_DIVERGING)
    elif checked.with_inf:
        yield finding(
            "non-finite",
            f"There is Inf in {listing(checked.with_inf)}.",
            "Nothing, if these are masks, bounds or a best score so far.",
            harmless=True,
        )


CHECKS: list[Check] = [damage, invalid_json, checksum_mismatch, non_finite]
