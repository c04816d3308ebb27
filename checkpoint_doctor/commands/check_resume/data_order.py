"""Tells whether a resumed run gets other batches, and what decides that."""

from ...analysis import step_diff
from ...analysis.state_diff.causes import NEVER_LOADED, NOT_RESTORED, NOT_SEEN, OVERWRITTEN
from ...analysis.state_diff.ranks import WHOLE_KINDS, RankCheck
from ...analysis.state_diff.state import Mismatch
from ...analysis.state_diff.suspects import was_carried
from ...analysis.state_diff.wording import Explained, cause_and_fix, shown
from ...analysis.step_diff import Difference
from ...analysis.training_state import State, differs_in, inventories
from ...base.results import Lost
from ...base.text import quoted
from ...recording import state_events as events
from ...recording.state_events import Batch

# What a script can work its inputs out from, as a rollout or an adaptive augmentation does.
_SHAPES_INPUTS = {"weights", "buffers", "attribute"}
_ELSEWHERE, _IN_WORKERS = "resumes-elsewhere", "worker-generator"


def lost_data(check: RankCheck, lost_kinds: set[str]) -> list[Explained]:
    inputs = [item for item in check.differences if item.what == step_diff.INPUTS and not item.is_rounding]
    first = check.divergence
    if lost_kinds or (first and first.what != step_diff.INPUTS and not check.generators):
        # Whatever went wrong first may have made the other inputs, or moved the loop on.
        inputs = [item for item in inputs if item.in_batch and (item.step == 1 or check.state_diff.positions)]
    elif first and first.what != step_diff.INPUTS:
        inputs = [item for item in inputs if item.in_batch]
    counters = [item for item in check.confirmed if item.kind in WHOLE_KINDS]
    if check.generators or lost_kinds:
        # One that went on from its saved value has only been taken elsewhere by that loss.
        counters = [item for item in counters if not check.finder.went_on_counting(item.pairs[0])]
    has_same_samples = bool(inputs) and _has_same_samples(check, inputs[0])
    positions = _lost_positions(check) if inputs else []
    # Of a library's many counts, its user can set only the epoch.
    own = [item for item in positions if (entry := item.pairs[0].fresh).holder.is_users or entry.last_word == "epoch"]
    inner = [] if has_same_samples else [item for item in positions if item not in own]
    named = counters + own + (inner if len(inner) == 1 else [])
    found = [
        _lost_position(check, item, item in counters, inputs[0] if inputs and item is named[0] else None)
        for item in named
    ]
    if inner[1:] and not own:
        return [*found, _other_inputs(check, inputs[0], _outermost(check, inner[0]))]
    if found or not inputs:
        return found
    if _made_differently(check) and has_same_samples:
        return [_other_inputs(check, inputs[0], _training_loader(check))]
    if has_same_samples and check.drawn_in_workers and _workers_had_begun(check, inputs[0]):
        return [_worker_generators(check, inputs[0])]
    if check.generators:
        has_other_cause = has_same_samples or _draws_the_same_batches(check)
    else:
        has_other_cause = bool(lost_kinds & _SHAPES_INPUTS)
    if has_other_cause and (has_same_samples or _step_that_had(check, inputs[0]) is None):
        return []
    return [_other_inputs(check, inputs[0], _training_loader(check))]


def _lost_position(check: RankCheck, item: Mismatch, is_confirmed: bool, difference: Difference | None) -> Explained:
    pair, cause = item.pairs[0], check.finder.cause_of(item)
    was_restored = check.finder.went_on_counting(pair)
    lost = Lost(item.name, item.kind, cause.place.location, *shown(pair), _ELSEWHERE if was_restored else cause.name)
    decides = "Which batch comes next" if item.kind == "data" else "When random numbers are drawn"
    message = f"`{item.name}` is {lost.resumed} in the resumed run, and {lost.saved} in the fresh one."
    message += f" {decides} depends on it." if is_confirmed else ""
    message += f" {_where_the_data_resumes(check, difference)}" if difference else ""
    sentence, fix = cause_and_fix(item, cause, check.finder)
    if was_restored:
        message += f" `{item.name}` was restored, so its saved value is not the whole position."
        fix = "Save the position of the next item to train on, without what was read ahead or is held in a buffer."
    elif cause.name in (OVERWRITTEN, NOT_SEEN):
        message += f" {sentence}"
    elif cause.name == NEVER_LOADED:
        fix = f"The checkpoint holds `{item.name}`. Set it from there when resuming."
    elif cause.name != NOT_RESTORED and not check.finder.framework:
        fix = f"Save `{item.name}`, and set it again when resuming."
    if pair.fresh.holder.role == events.DATA and pair.fresh.last_word == "epoch":
        fix = "Go on from the epoch after the last finished one, and pass that number to set_epoch."
    return Explained.of(lost, "runs-diverge", message, fix)


def _outermost(check: RankCheck, position: Mismatch) -> str:
    """The loader or the environment that it is in."""
    name = position.pairs[0].fresh.holder.name
    holders = (holder.name for holder in check.fresh.reference if holder.role == events.DATA)
    return min((outer for outer in holders if name.startswith(f"{outer}.")), key=len, default=name)


def _batches_until(check: RankCheck, difference: Difference) -> list[tuple[Batch, Batch]]:
    """Those of both runs up to that step. Before the first, one run may have evaluated or skipped others."""
    updates = zip(check.fresh.updates, check.resumed.updates, strict=False)
    lists = ((one.batches or [], other.batches or []) for one, other in updates if one.step <= difference.step)
    return [pair for ours, theirs in lists for pair in zip(ours[-len(theirs) :], theirs[-len(ours) :], strict=False)]


def _has_same_samples(check: RankCheck, difference: Difference) -> bool:
    """Whether the loaders asked for the same indices, so that the position in the data is right."""
    batches = _batches_until(check, difference)
    return bool(batches) and all(one.indices and one.indices == other.indices for one, other in batches)


def _workers_had_begun(check: RankCheck, difference: Difference) -> bool:
    """In the fresh run, before the save. Those that begin after it get their seeds from the main process."""
    one, other = _batches_until(check, difference)[-1]
    is_persistent = _has_persistent_workers(check, _training_loader(check))
    return one.of_workers is not None and (one.of_workers != other.of_workers or is_persistent)


def _worker_generators(check: RankCheck, difference: Difference) -> Explained:
    name, step = _training_loader(check) or "inputs", check.fresh.steps_done + difference.step
    message = (
        f"The position in the data is right: step {step:,} gets the same samples as in the fresh run, but with other "
        f"contents. The loader's workers draw from their own {quoted(check.drawn_in_workers)} "
        "to make them, and no checkpoint holds a worker's generator."
    )
    fix = "In the data set, seed what each sample draws by the epoch and the sample's index. Or set num_workers=0."
    lost = Lost(name, "rng", None, "one draw", "another draw", _IN_WORKERS)
    return Explained.of(lost, "runs-diverge", message, fix)


def _other_inputs(check: RankCheck, difference: Difference, loader: str | None) -> Explained:
    """Where no one value can be blamed."""
    name = loader or "inputs"
    passes = inventories(check.resumed.process, check.resumed.stretch, events.FORWARD)
    location = passes[0].location
    step = check.fresh.steps_done + difference.step
    lost = Lost(name, "data", location, f"the batch of step {step:,}", "another batch", _ELSEWHERE)
    fix = "Restore the position in the data: the epoch, the batch within it, and the generator that shuffles."
    framework = check.finder.framework
    if _has_same_samples(check, difference):
        fix = "Look at what the data set, its transforms and the loop do to a sample, and at the state that they use."
    elif framework and framework.data and (difference.step == 1 or loader != _training_loader(check)):
        fix = framework.data
    elif difference.step > 1 and not check.generators:
        fix = (
            "The resume begins at the right batch, so look at what happens at that step. If an epoch begins there: "
            "skip batches only in the epoch that was interrupted, and give set_epoch the true number."
        )
    message = _where_the_data_resumes(check, difference)
    if setting := _set_behind_workers(check):
        message += f" The resume sets {setting}, which workers that have started by then do not see."
        fix = "Start the loader's workers after that line. If they do start later, restore the position in the data."
    elif names := _made_differently(check):
        message += f" Training never changes {quoted(names)}, but the resumed run has other contents there."
        fix = "Make the data and its split the same in each run, as from a generator with a seed of its own."
    elif _has_persistent_workers(check, loader):
        message += (
            " Persistent workers keep the data set and the generators that they started with, and no save has those."
        )
        fix = f"Turn persistent_workers off. If the data still differs: {fix[0].lower()}{fix[1:]}"
    elif check.drawn_in_workers and not any(one.indices for one, _ in _batches_until(check, difference)):
        message += " The loader's workers also draw random numbers, and which of the two it is was not seen."
    tensors = (item for item in check.lasting if item.pairs[0].fresh.value.shape and was_carried(item, check.fresh))
    has_other_samples = any(one.indices != other.indices for one, other in _batches_until(check, difference))
    is_explained = has_other_samples or _step_that_had(check, difference) is not None
    if not is_explained and (names := [item.name for item in tensors]):
        message += f" The inputs may come from {quoted(names)}, which the resume does not restore."
    return Explained.of(lost, "runs-diverge", message, fix)


def _data_entries(check: RankCheck) -> State:
    return {key: entry for key, entry in check.fresh.first.items() if entry.holder.role == events.DATA}


def _training_loader(check: RankCheck) -> str | None:
    """The only one, or the only one with the steps' batch size."""
    entries = [entry for entry in _data_entries(check).values() if "DataLoader" in entry.holder.class_name]
    names = {entry.holder.name for entry in entries}
    if len(names) > 1:
        size = str(check.fresh.updates[0].batch_size)
        names = {
            entry.holder.name for entry in entries if (entry.last_word, entry.value.digest) == ("batch_size", size)
        }
    return names.pop() if len(names) == 1 else None


def _made_differently(check: RankCheck) -> list[str]:
    """Lists and tensors of a data set, such as the indices of a split."""
    return [
        entry.name
        for key, entry in _data_entries(check).items()
        if entry.value.digest.startswith(("#", "[")) and check.fresh.is_constant(key) and not entry.is_private
        if key in check.resumed.first and differs_in(key, check.fresh.first, check.resumed.first)
    ]


def _has_persistent_workers(check: RankCheck, loader: str | None) -> bool:
    entries = (entry for entry in _data_entries(check).values() if loader in (None, entry.holder.name))
    return any((entry.last_word, entry.value.digest) == ("persistent_workers", "True") for entry in entries)


def _lost_positions(check: RankCheck) -> list[Mismatch]:
    """A count that went on from its saved value has only run ahead for another loss, as to fill a buffer again."""
    positions = check.state_diff.positions
    return [item for item in positions if not check.finder.went_on_counting(item.pairs[0])] or positions


def _draws_the_same_batches(check: RankCheck) -> bool:
    """Whether a variable has the same new batch at each step of both runs, before anything random is done to it."""
    size = check.fresh.updates[0].batch_size
    return any(
        entry.holder.role == events.VARIABLE
        and (entry.value.shape or [])[:1] == [size]
        and check.fresh.changes_every_step(key)
        and check.fresh.digests_of(key) == check.resumed.digests_of(key)
        for key, entry in check.fresh.first.items()
    )


def _set_behind_workers(check: RankCheck) -> str | None:
    """A flag of a data set that training changed and the resume sets again, with its line. Workers have a copy."""
    data = {key: entry for key, entry in check.resumed.first.items() if entry.holder.role == events.DATA}
    if not any(entry.last_word == "num_workers" and entry.value.digest != "0" for entry in data.values()):
        return None
    for key, entry in data.items():
        is_switched = entry.value.digest in ("True", "False") and check.fresh.changes_in_training(key)
        if is_switched and (place := check.finder.last_change(key)):
            return f"`{entry.name}` at {place.location}"
    return None


def _where_the_data_resumes(check: RankCheck, difference: Difference) -> str:
    step = check.fresh.steps_done + difference.step
    if _has_same_samples(check, difference):
        return f"Step {step:,} gets the samples with the same indices as in the fresh run, but with other contents."
    if (earlier := _step_that_had(check, difference)) is not None:
        how = "starts over" if earlier == 1 else "resumes elsewhere"
        return f"The data {how}: step {step:,} gets the inputs of step {earlier:,}."
    if not check.generators:
        how = "resumes elsewhere" if difference.step == 1 else "goes another way"
        return f"The data {how}: step {step:,} gets other inputs than in the fresh run."
    if any(one.indices for one, _ in _batches_until(check, difference)):
        return f"Step {step:,} gets other samples than in the fresh run, from another position or another shuffle."
    return f"Step {step:,} gets other inputs than in the fresh run, by their order or by `{check.generators[0].name}`."


def _step_that_had(check: RankCheck, difference: Difference) -> int | None:
    """The step of the fresh run whose inputs the first resumed step got."""
    done, save, got = check.fresh.steps_done, check.fresh.save, check.resumed.updates[0].inputs
    if difference.step > 1 or not got:
        return None
    known = {done + update.step: update.inputs for update in check.fresh.updates}
    if save:
        known |= {done: save.last_inputs, 1: save.first_inputs}
    return next((step for step, inputs in known.items() if inputs == got), None)
