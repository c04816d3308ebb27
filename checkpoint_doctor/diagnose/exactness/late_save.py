"""Recognises a save of state that was copied at an earlier step, as a queue of checkpoints makes."""

from dataclasses import dataclass

from .losses import losses_of
from .ranks import RankCheck


@dataclass
class Copy:
    # How many updates came before it.
    updates: int
    note: str


def resumed_copy(checks: list[RankCheck]) -> Copy | None:
    """Where the resume begins with the weights of an earlier step than that of the save."""
    for check in checks:
        earlier = {item.digest: item for save in check.saves for item in save.earlier_weights or ()}
        for value in (entry.value for entry in check.resumed.first.values()):
            if value.stepped and value.digest in earlier and check.fresh.stretch:
                copied, written = earlier[value.digest], check.fresh.stretch.steps_done
                note = (
                    f"The save holds the weights of step {copied.steps_done:,}, and was written after step {written:,}."
                )
                return Copy(copied.updates, note)
    return None


def fits_better(at_copy: list[RankCheck], at_write: list[RankCheck]) -> bool:
    """Whether the resume is more like the fresh run at the step of the copy than at that of the write."""
    has_weights = not any(
        pair.fresh.value.stepped and item.kind == "weights"
        for check in at_copy
        for item in check.subtraction.lost
        for pair in item.pairs
    )
    return bool(at_copy) and has_weights and _faults(at_copy) < _faults(at_write)


def _faults(checks: list[RankCheck]) -> int:
    other_batches = sum(item.in_batch and item.step == 1 for check in checks for item in check.differences)
    return other_batches + sum(item.lost.kind != "data" for check in checks for item in losses_of(check, checks))
