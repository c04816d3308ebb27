"""Tells whether a resumed run gets other batches, and what decides that."""

from ...analysis import step_diff
from ...analysis.state_diff.ranks import WHOLE_KINDS, RankCheck
from ...analysis.state_diff.state import Mismatch
from ...analysis.state_diff.suspects import was_carried
from ...analysis.state_diff.wording import Explained, shown
from ...analysis.step_diff import Difference
from ...analysis.training_state import State, differs_in, inventories
from ...base.findings import finding
from ...base.results import Lost
from ...base.text import listing
from ...recording import state_events as events

# What a script can work its inputs out from, as a rollout or an adaptive augmentation does.
_SHAPES_INPUTS = {"weights", "buffers", "attribute"}
_ELSEWHERE = "resumes-elsewhere"


def lost_data(check: RankCheck, lost_kinds: set[str]) -> list[Explained]:
    inputs = [item for item in check.differences if item.what == step_diff.INPUTS and not item.is_rounding]
    first = check.divergence
    if lost_kinds or (first and first.what != step_diff.INPUTS and not check.generators):
        # Whatever went wrong first may have made the other inputs, or moved the loop on.
        inputs = [item for item in inputs if item.in_batch and (item.step == 1 or check.state_diff.positions)]
    elif first and first.what != step_diff.INPUTS:
        inputs = [item for item in inputs if item.in_batch]
    counters = [item for item in check.confirmed if item.kind in WHOLE_KINDS]
    found: list[Explained] = []
    for item in counters + (_lost_positions(check) if inputs else []):
        pair, cause = item.pairs[0], check.finder.cause_of(item)
        was_restored = item not in counters and check.finder.went_on_counting(pair)
        cause_name = _ELSEWHERE if was_restored else cause.name
        lost = Lost(item.name, item.kind, cause.place.location, *shown(pair), cause_name)
        decides = "Which batch comes next" if item.kind == "data" else "When random numbers are drawn"
        message = f"`{item.name}` is {lost.resumed} in the resumed run, and {lost.saved} in the fresh one."
        message += f" {decides} depends on it." if item in counters else ""
        message += f" {_where_the_data_resumes(check, inputs[0])}" if inputs and not found else ""
        fix = f"Save `{item.name}`, and set it again when resuming."
        if was_restored:
            message += f" `{item.name}` was restored, so its saved value is not the whole position."
            fix = "Save the position of the next item to train on, without what was read ahead or is held in a buffer."
        if pair.fresh.holder.role == events.DATA and pair.fresh.last_word == "epoch":
            fix = "Go on from the epoch after the last finished one, and pass that number to set_epoch."
        found.append(Explained(lost, [finding("runs-diverge", message, fix, None, lost.location, item.name)]))
    if found or not inputs:
        return found
    has_other_cause = _draws_the_same_batches(check) if check.generators else bool(lost_kinds & _SHAPES_INPUTS)
    if has_other_cause and _step_that_had(check, inputs[0]) is None:
        return []
    return [_other_inputs(check, inputs[0])]


def _other_inputs(check: RankCheck, difference: Difference) -> Explained:
    """Where no one value can be blamed."""
    loader = _training_loader(check)
    name = loader or "inputs"
    passes = inventories(check.resumed.process, check.resumed.stretch, events.FORWARD)
    location = passes[0].location
    step = check.fresh.steps_done + difference.step
    lost = Lost(name, "data", location, f"the batch of step {step:,}", "another batch", _ELSEWHERE)
    fix = "Restore the position in the data: the epoch, the batch within it, and the generator that shuffles."
    if difference.step > 1 and not check.generators:
        fix = (
            "The resume begins at the right batch, so look at what happens at that step. If an epoch begins there: "
            "skip batches only in the epoch that was interrupted, and give set_epoch the true number."
        )
    message = _where_the_data_resumes(check, difference)
    if setting := _set_behind_workers(check):
        message += f" The resume sets {setting}, which workers that have started by then do not see."
        fix = "Start the loader's workers after that line. If they do start later, restore the position in the data."
    elif names := _made_differently(check):
        message += f" Training never changes {listing(names)}, but the resumed run has other contents there."
        fix = "Make the data and its split the same in each run, as from a generator with a seed of its own."
    elif _has_persistent_workers(check, loader):
        message += (
            " Persistent workers keep the data set and the generators that they started with, and no save has those."
        )
        fix = f"Turn persistent_workers off. If the data still differs: {fix[0].lower()}{fix[1:]}"
    tensors = (item for item in check.lasting if item.pairs[0].fresh.value.shape and was_carried(item, check.fresh))
    if names := [f"`{item.name}`" for item in tensors]:
        message += f" The inputs may come from {listing(names)}, which the resume does not restore."
    return Explained(lost, [finding("runs-diverge", message, fix, None, location, name)])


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
        f"`{entry.name}`"
        for key, entry in _data_entries(check).items()
        if entry.value.digest.startswith(("#", "[")) and check.fresh.is_constant(key)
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
    if check.generators:
        generator = check.generators[0].name
        sentence = f"Step {step:,} gets other inputs than in the fresh run, by their order or by `{generator}`."
    else:
        how = "resumes elsewhere" if difference.step == 1 else "goes another way"
        sentence = f"The data {how}: step {step:,} gets other inputs than in the fresh run."
    earlier = _step_that_had(check, difference)
    return sentence if earlier is None else f"{sentence} They are those of step {earlier:,}."


def _step_that_had(check: RankCheck, difference: Difference) -> int | None:
    """The step of the fresh run whose inputs the first resumed step got."""
    done, save, got = check.fresh.steps_done, check.fresh.save, check.resumed.updates[0].inputs
    if difference.step > 1 or not got:
        return None
    known = {done + update.step: update.inputs for update in check.fresh.updates}
    if save:
        known |= {done: save.last_inputs, 1: save.first_inputs}
    return next((step for step, inputs in known.items() if inputs == got), None)
