"""Finds what the resumed run has restored and then leaves out of training."""

from ...recording.state_events import MODULE, OPTIMIZER
from ..training_state import NamedValue, TrackedRun, differs_in
from ..values import differs
from .state import NOT_STEPPED, STALE, Mismatch, ValuePair


def idle_optimizers(fresh: TrackedRun, resumed: TrackedRun) -> list[Mismatch]:
    """Those that step in the fresh run, and never in as many steps of the resumed one."""
    if resumed.steps < fresh.steps or any(update.skipped for update in resumed.updates):
        return []
    pairs = {
        key[0]: ValuePair((key[0], ""), NamedValue(entry.holder, "", entry.value), other)
        for key, entry in fresh.last.items()
        if entry.holder.role == OPTIMIZER and entry.holder.ran and entry.value.kind == "structure"
        if (other := resumed.last.get(key)) and not other.holder.ran
    }
    return [Mismatch("structure", [pair], NOT_STEPPED) for pair in pairs.values()]


def stale_modules(fresh: TrackedRun, resumed: TrackedRun) -> list[Mismatch]:
    """Two names lead to one module in the fresh run, and in the resumed run to two that differ.

    Each pair has a value under its first name, and the resumed run's under the second.
    """
    wholes = {alias: holder.name for holder in fresh.reference if holder.role == MODULE for alias in holder.aliases}
    groups: dict[str, Mismatch] = {}
    for key, entry in resumed.last.items():
        if entry.holder.role == MODULE and entry.value.trainable is not None and key not in fresh.first:
            own_key = wholes.get(entry.holder.name, ""), key[1]
            own, twin = fresh.first.get(own_key), resumed.last.get(own_key)
            # Where the first name has the wrong values, that is the loss.
            is_whole = not differs_in(own_key, fresh.first, resumed.first)
            if own and twin and is_whole and differs(entry.value, twin.value):
                groups.setdefault(key[0], Mismatch("structure", change=STALE)).pairs.append(ValuePair(key, own, entry))
    return list(groups.values())


def is_used(stale: Mismatch, resumed: TrackedRun) -> bool:
    return any(
        (pair.resumed and pair.resumed.holder.ran) or resumed.changes_in_stretch(pair.key) for pair in stale.pairs
    )
