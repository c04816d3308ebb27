"""Chooses the differences that are worth a trial, and reads the trial's result."""

import itertools
import re

from ...recording.state_events import MODULE, VARIABLE, Value
from ..step_diff import INPUTS, RATE, STATE, Difference, compare_steps, first_real
from ..training_state import Key, TrackedRun
from ..values import differs
from .state import Mismatch, ValuePair

# The effect of a value that only ends training sooner or later.
LENGTH = "length"
# That of a trial which failed, or which was never made.
UNKNOWN = "unknown"
# The digest of a container that holds more than numbers is its length.
_CONTAINER = re.compile(r"[\d,]+ items?")


def worth_a_trial(
    suspects: list[Mismatch], fresh: TrackedRun, differences: list[Difference], drew: bool
) -> list[Mismatch]:
    """`drew` says whether the runs also draw different random numbers."""
    batch_differs = any(item.what == INPUTS and item.in_batch and item.step == 1 for item in differences)
    if not batch_differs and not drew:
        return [item for item in suspects if not comes_with_the_batch(item, fresh)]
    # Whatever the step has worked out from its batch or its random numbers differs with them, and is no state.
    return [item for item in suspects if was_carried(item, fresh) and not (batch_differs and is_batch(item, fresh))]


def comes_with_the_batch(suspect: Mismatch, fresh: TrackedRun) -> bool:
    """As labels do, which the model is not given. Saving one would put only one step right."""
    pair = suspect.pairs[0]
    is_new = bool(fresh.at_save) and not was_carried(suspect, fresh) and fresh.changes_in_stretch(pair.key)
    return pair.fresh.holder.role == VARIABLE and is_new and is_batch(suspect, fresh)


def passed_to_the_model(fresh: TrackedRun, resumed: TrackedRun) -> list[Mismatch]:
    """State that goes in beside the batch, as a recurrent network's does. A trial's value would come too late."""
    if not (fresh.updates and fresh.updates[0].inputs and resumed.updates and resumed.updates[0].inputs):
        return []
    ours, theirs = (run.updates[0].inputs[0].split(":") for run in (fresh, resumed))
    missing = {digest for digest in ours if digest.startswith("#") and digest not in theirs and ours[0] == theirs[0]}
    groups: dict[Key, Mismatch] = {}
    for key, entry in fresh.first.items():
        saved = fresh.at_save.get(key)
        if entry.value.digest in missing and saved and saved.value.digest == entry.value.digest:
            missing.remove(entry.value.digest)
            group = groups.setdefault((key[0], key[1].partition("[")[0]), Mismatch("attribute"))
            group.pairs.append(ValuePair(key, entry, resumed.first.get(key)))
    return list(groups.values())


def was_carried(suspect: Mismatch, fresh: TrackedRun) -> bool:
    """Whether it was there when the checkpoint was written, or is a counter or a container that fills."""
    key, entry = suspect.pairs[0].key, suspect.pairs[0].fresh
    if is_counting([_as_count(digest) for digest in fresh.digests_of(key)]):
        return True
    if not fresh.at_save:
        return entry.holder.role != VARIABLE
    saved = fresh.at_save.get(key)
    return saved is not None and not differs(saved.value, entry.value)


def is_filled_slowly(suspect: Mismatch, fresh: TrackedRun) -> bool:
    """Whether the steps keep most of what it holds, as they do of a replay buffer."""
    key = suspect.pairs[0].key
    states = [state for state in (fresh.at_save, *fresh.after.values()) if state]
    values = [state[key].value for state in states if key in state]
    if len(values) < len(states) or not holds_contents(values[0]) or not fresh.changes_in_training(key):
        return False
    if values[0].shape is None:
        return is_counting([_as_count(value.digest) for value in values])
    samples = (zip(a.sample or (), b.sample or (), strict=False) for a, b in itertools.pairwise(values))
    kept = [one == other for pairs in samples for one, other in pairs]
    return 2 * sum(kept) > len(kept)


def _as_count(digest: str | None) -> str | None:
    return digest.split()[0].replace(",", "") if digest and _CONTAINER.fullmatch(digest) else digest


def holds_contents(value: Value) -> bool:
    """Whether it has what batches are made of, as a replay buffer does. Numbers and lists of indices only pick them."""
    if value.shape is None:
        return bool(_CONTAINER.fullmatch(value.digest))
    return value.digest.startswith("#") and (len(value.shape) > 1 or "float" in (value.dtype or ""))


def is_counting(digests: list[str | None]) -> bool:
    if not all(digest and digest.isdecimal() for digest in digests):
        return False
    return all(before <= after for before, after in itertools.pairwise(int(digest or 0) for digest in digests))


def is_batch(suspect: Mismatch, fresh: TrackedRun) -> bool:
    size = fresh.updates[0].batch_size
    is_sized = all((pair.fresh.value.shape or [])[:1] == [size] for pair in suspect.pairs)
    return is_sized and suspect.pairs[0].fresh.holder.role != MODULE


def effect_of(resumed: TrackedRun, trial: TrackedRun, bit_for_bit: bool) -> str | None:
    """What a trial's values changed, if anything: "data", "rng", "scheduler", "attribute" or LENGTH."""
    differences = compare_steps(resumed, trial)
    difference = next(iter(differences), None) if bit_for_bit else first_real(differences)
    if difference is None:
        return LENGTH if 0 < len(trial.updates) != len(resumed.updates) else None
    if difference.what == INPUTS and difference.in_batch:
        return "data"
    if difference.what == RATE:
        return "scheduler"
    if difference.what != STATE and difference.step > 1 and _drew_differently(resumed, trial, difference.step):
        return "rng"
    return "attribute"


def comes_closer(fresh: TrackedRun, resumed: TrackedRun, trial: TrackedRun) -> bool:
    """Whether a trial follows the fresh run for longer than the resume does."""
    before, after = (first_real(compare_steps(fresh, run)) for run in (resumed, trial))
    is_as_long = len(trial.updates) >= len(resumed.updates)
    return before is not None and is_as_long and (after is None or after.step > before.step)


def _drew_differently(a: TrackedRun, b: TrackedRun, step: int) -> bool:
    """Before that step began, as when a counter decides when to evaluate."""
    number = next(number for number, update in enumerate(a.updates) if update.step == step)
    one, other = a.after.get(number, {}), b.after.get(number, {})
    return any(
        entry.value.kind == "rng" and key in other and differs(entry.value, other[key].value)
        for key, entry in one.items()
    )
