"""Lists what one rank lost, without what only follows from another loss."""

from ...analysis.state_diff import causes
from ...analysis.state_diff.idle import idle_optimizers, stale_modules
from ...analysis.state_diff.ranks import WHOLE_KINDS, RankCheck
from ...analysis.state_diff.state import (
    KINDS,
    OTHER_OPTIMIZER,
    REWRAPPED,
    SHAPE,
    Mismatch,
    ValuePair,
    is_schedule,
    structure_changes,
)
from ...analysis.state_diff.suspects import is_filled_slowly, passed_to_the_model, was_carried
from ...analysis.state_diff.wording import Explained, explain, explain_generator, explain_shared
from ...analysis.training_state import Key, differs_in
from ...analysis.values import differs
from ...base.results import Lost
from ...recording import state_events as events
from .data_order import lost_data
from .hash_order import lost_to_order


def losses_of(check: RankCheck, all_ranks: list[RankCheck]) -> list[Explained]:
    finder = check.finder
    if not check.resumed.first:
        # It failed before its first pass, so most state has had no chance to be restored.
        changes = structure_changes(check.fresh.first or check.fresh.at_save, check.resumed.at_failure)
        return [explain(item, finder) for item in changes if item.change in (SHAPE, REWRAPPED)]
    if not check.fresh.first:
        return [explain(item, finder) for item in _never_restored(check)]
    lost = check.state_diff.lost + _loose_state(check)
    lost = [item for item in lost if not _is_scheduled(item, check)]
    first_causes = [item for item in lost if not _moved_before_the_step(item, check)]
    if first_causes or check.generators:
        lost = first_causes
    if check.divergence and not (lost or check.generators or check.confirmed):
        # With any other loss these may only follow from it, as from a count that says whose turn it is.
        lost = idle_optimizers(check.fresh, check.resumed) + stale_modules(check.fresh, check.resumed)
    found = _mode_alone([explain(item, finder) for item in lost]) + _lost_gradients(check)
    lost_kinds = {item.lost.kind for item in found}
    for item in check.generators:
        twin = next((other.rank for other in all_ranks if _draws_as(other, check, item.pairs[0].key)), None)
        found.append(explain_generator(item, finder) if twin is None else explain_shared(item, finder, twin))
    names = {item.lost.name for item in found}
    return lost_to_order(check) + found + [item for item in lost_data(check, lost_kinds) if item.lost.name not in names]


def _draws_as(other: RankCheck, check: RankCheck, key: Key) -> bool:
    """Whether the resume gave this rank the generator of another, where the fresh run has one for each."""
    ours, theirs = check.fresh.first, other.fresh.first
    if key not in theirs or key not in other.resumed.first or not differs_in(key, ours, theirs):
        return False
    saved, own = other.fresh.at_save.get(key), check.fresh.at_save.get(key)
    is_theirs = saved and not (own and own.value.digest == saved.value.digest)
    if saved and is_theirs and saved.value.digest in check.finder.states_of(key):
        return True
    return not differs_in(key, check.resumed.first, other.resumed.first)


def _loose_state(check: RankCheck) -> list[Mismatch]:
    confirmed = [item for item in check.confirmed if item.kind not in WHOLE_KINDS and not _is_refilled(item, check)]
    carried = [item for item in confirmed if was_carried(item, check.fresh) or is_filled_slowly(item, check.fresh)]
    if carried or check.state_diff.lost:
        # The step has worked the other variables out from what was lost.
        confirmed = [
            item for item in confirmed if item in carried or item.pairs[0].fresh.holder.role != events.VARIABLE
        ]
    passed = {item.name: item for item in passed_to_the_model(check.fresh, check.resumed)}
    return list(({item.name: item for item in [*_reset_progress(check), *confirmed]} | passed).values())


def _is_refilled(buffer: Mismatch, check: RankCheck) -> bool:
    """Whether each run fills it to the same count before it steps, as with a rollout. It then holds only the data."""
    fresh = check.fresh
    counts = (key for key, entry in fresh.first.items() if key[0] == buffer.holder and entry.is_count)
    return bool(check.generators or check.state_diff.positions) and any(
        not differs_in(key, fresh.first, check.resumed.first) and len(check.finder.states_of(key)) > 1
        for key in counts
        if buffer.pairs[0].fresh.value.shape and fresh.is_constant(key)
    )


def _reset_progress(check: RankCheck) -> list[Mismatch]:
    """The public counts that a framework was seen to load and then to set back. Its schedules all follow them."""
    finder = check.finder
    if not (finder.framework and finder.framework.resets):
        return []
    return [
        item
        for item in check.state_diff.suspects
        if (entry := item.pairs[0].fresh).is_count and not (entry.holder.is_users or entry.last_word.startswith("_"))
        if finder.was_set_back(item.pairs[0])
    ]


def _never_restored(check: RankCheck) -> list[Mismatch]:
    """For a fresh run that ended with its save. Only what no resume could work out for itself is compared."""
    groups: dict[tuple[str, str], Mismatch] = {}
    holders = {holder for holder, _ in check.resumed.first}
    for key, entry in check.fresh.at_save.items():
        kind, other = entry.value.kind, check.resumed.first.get(key)
        is_state = kind in ("weights", "buffers", "optimizer-state", "scaler") and not entry.value.incidental
        started = check.fresh.at_start.get(key)
        if is_schedule(entry) and started and other:
            # The script may step it once more after the save, but would not set it back to its start.
            is_state = not differs(started.value, other.value)
        has_trained = started is None or differs(started.value, entry.value)
        if is_state and has_trained and key[0] in holders and (other is None or differs(entry.value, other.value)):
            groups.setdefault((key[0], kind), Mismatch(kind)).pairs.append(ValuePair(key, entry, other))
    return [item for item in groups.values() if check.finder.cause_of(item).name != causes.OVERWRITTEN]


def _moved_before_the_step(mismatch: Mismatch, check: RankCheck) -> bool:
    """Work before the step, such as a rollout, moves statistics and counts by whatever else the runs differ in."""
    if mismatch.kind == "attribute":
        return all(map(check.finder.went_on_counting, mismatch.pairs))
    if mismatch.kind != "buffers":
        return False
    moved = [differs(check.fresh.at_save.get(pair.key, pair.fresh).value, pair.fresh.value) for pair in mismatch.pairs]
    return all(moved) and check.finder.cause_of(mismatch).name == causes.OVERWRITTEN


def _is_scheduled(mismatch: Mismatch, check: RankCheck) -> bool:
    """Whether these are settings that the step works out from a schedule which is itself lost."""
    if mismatch.kind != "optimizer-settings":
        return False
    was_right = not any(differs_in(pair.key, check.fresh.first, check.resumed.first) for pair in mismatch.pairs)
    others = check.confirmed + (check.state_diff.lost if was_right else [])
    return any(item.kind == "scheduler" or item.change == OTHER_OPTIMIZER for item in others)


def _mode_alone(found: list[Explained]) -> list[Explained]:
    """An optimizer that swaps the weights for a save has a flag that says so. Setting it swaps them back."""
    late = [item for item in found if item.lost.cause == causes.CHANGED_AFTER_SAVE]
    if any(item.lost.kind == "optimizer-settings" and item.lost.saved in ("True", "False") for item in late):
        return [item for item in found if item not in late or item.lost.kind != "weights"]
    return found


def _lost_gradients(check: RankCheck) -> list[Explained]:
    if not check.fresh.updates or not check.resumed.updates:
        return []
    fresh, resumed = check.fresh.updates[0], check.resumed.updates[0]
    if not fresh.had_gradients or resumed.had_gradients or fresh.gradients == resumed.gradients:
        return []
    name = next((key[0] for key, entry in check.fresh.first.items() if entry.value.stepped), "the model")
    location = check.finder.save_place.location
    message = (
        f"The save came between two backward passes, and the gradients that `{name}` had gathered were not restored."
    )
    fix = "Save only right after an optimizer step, or save and restore each parameter's `.grad`."
    lost = Lost(f"{name}.grad", "optimizer-state", location, "accumulated", "missing", causes.NEVER_SAVED)
    return [Explained.of(lost, "state-lost", message, fix)]


def lost_over_ranks(by_rank: dict[int, list[Lost]]) -> list[Lost]:
    """Each loss once, with the ranks that have it. First causes come first."""
    merged: dict[tuple[str, str, str], Lost] = {}
    for rank, losses in by_rank.items():
        for item in losses:
            merged.setdefault((item.name, item.kind, item.cause), item).ranks.append(rank)
    return sorted(merged.values(), key=lambda item: KINDS.index(item.kind))
