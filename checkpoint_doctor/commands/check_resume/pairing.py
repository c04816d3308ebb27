"""Gets a fresh run that has saved, and a resume from that save. It starts a command again only where it must."""

import dataclasses
import os
import re

from ...analysis.advice import NO_STEP_ADVICE
from ...analysis.state_diff.ranks import RankCheck
from ...base.errors import RunError
from ...base.text import counted, listing
from ...launch.guard.trials import Guard
from ...launch.hidden_files import hide
from ...recording.check_events import GaveUp, PassedSave, SaveInterval, ShortLoader
from ...recording.events import Load, StateLoad, Step
from ...recording.guard_plan import is_within
from ...recording.saved_paths import real_path, with_slashes
from ...recording.state_events import Save, Update
from . import saved_files
from .failures import failure_of
from .losses import losses_of
from .runs import Conditions, Fresh, Pair, Trials

# The seconds of training after which the save is overdue.
_PATIENCE = 10


class NoPairError(Exception):
    """The two commands cannot be compared, though the resume command may be checked alone."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"{reason} {advice}")


def first_conditions(wait_for_save: bool) -> Conditions:
    return Conditions() if wait_for_save else Conditions(shortens=True, patience=_PATIENCE, lowers=True)


def save_and_resume(trials: Trials, guard: Guard, conditions: Conditions) -> Pair:
    pair = trials.resume(_until_saved(trials, guard, conditions))
    if not pair.has_loaded and trials.left >= 2 and (wanted := _may_be_saved_later(trials, pair)):
        # A name with a number in it comes only at the script's own interval.
        lowers = conditions.lowers and not any(re.search(r"\d", os.path.basename(path)) for path in wanted)
        waiting = dataclasses.replace(pair.fresh.conditions, wanted_paths=tuple(wanted), lowers=lowers)
        later = trials.fresh(waiting, "until it has saved what the resume command reads")
        if _has_saved(later):
            pair = trials.resume(later)
    # The resume would then be judged on a file that the fresh command was kept from writing.
    refusals = pair.fresh.run.refusals
    missed = [item for item in refusals if item.target in pair.looked_for]
    if missed or (refusals and not pair.has_loaded):
        raise guard.error(missed or refusals, "So the resume command did not get the fresh run's files.")
    if doubt := _may_be_our_doing(pair):
        if trials.left < 2:
            raise NoPairError(doubt, "Raise --max-trials, or give --wait-for-save.")
        return save_and_resume(trials, guard, dataclasses.replace(pair.fresh.conditions, shortens=False))
    return _at_the_copy(trials, pair)


def _has_saved(fresh: Fresh) -> bool:
    return bool(fresh.run.recording.last(Save)) and not fresh.run.recording.last(GaveUp)


def _until_saved(trials: Trials, guard: Guard, conditions: Conditions) -> Fresh:
    fresh = trials.fresh(conditions)
    while trials.left >= 2 and (retry := _next_try(trials, guard, fresh)):
        fresh, earlier = trials.fresh(*retry), fresh
        # That was no better: the run needs the file that was hidden, or fails at the other interval.
        needs_file = fresh.conditions.starts_from == earlier.files_at_save and not fresh.run.recording.last(Step)
        if needs_file or (_has_saved(earlier) and failure_of(fresh.run)):
            fresh = earlier
            break
    if not _has_saved(fresh):
        if fresh.run.refusals:
            raise guard.error(fresh.run.refusals, "No save was seen, which may be why.")
        raise _no_save(fresh)
    return fresh


def _next_try(trials: Trials, guard: Guard, fresh: Fresh) -> tuple[Conditions, str] | None:
    """Where the run did not train past a save, the conditions under which it may, and their description."""
    run, conditions = fresh.run, fresh.conditions
    if run.recording.last(Update) or run.recording.last(GaveUp) or run.ending.status is None:
        return None
    has_resumed = not run.failure or any(load.target == "optimizer" for load in run.recording.all(StateLoad))
    is_finished = has_resumed and not run.recording.last(Step) and not conditions.starts_from
    if is_finished and (own := _own_checkpoint(trials, fresh)):
        hide(own, guard.level, fresh.files_at_save)
        return dataclasses.replace(conditions, starts_from=fresh.files_at_save), "without the earlier checkpoint"
    can_lower = conditions.lowers and run.recording.last(SaveInterval) and not fresh.lowered
    if (can_lower or run.recording.last(PassedSave)) and conditions.patience != 0 and not run.failure:
        return dataclasses.replace(conditions, patience=0), "until its first save"
    if fresh.is_shortened:
        return dataclasses.replace(conditions, shortens=False), "with its loaders as they are"
    return None


def _own_checkpoint(trials: Trials, fresh: Fresh) -> list[str]:
    """What a command that resumes by itself has loaded, and the others like it that it would load next."""
    folder = trials.launcher.working_folder
    loaded = [real_path(folder, path) for path in fresh.loaded_files if "://" not in path]
    named = saved_files.named_paths(trials.fresh_command, [])
    if not loaded or loaded[-1] in (real_path(folder, word) for word in named):
        return []
    parent = os.path.dirname(loaded[-1])
    if re.search(r"\d", os.path.basename(parent)) and not is_within(with_slashes(folder), parent):
        return saved_files.named_alike(parent)
    return [other for path in loaded if os.path.dirname(path) == parent for other in saved_files.named_alike(path)]


def _no_save(fresh: Fresh) -> RunError | NoPairError:
    run = fresh.run
    steps = max((step.step for step in run.recording.all(Step)), default=0)
    sooner = "For the full check, lower its save interval, or give --wait-for-save."
    if gave_up := run.recording.last(GaveUp):
        waited = f"{counted(gave_up.steps, 'step')} and {gave_up.seconds:,.0f} s of training"
        return NoPairError(f"The fresh command had not saved after {waited}, and could not be made to.", sooner)
    if run.ending.status is None and steps:
        reason = f"The fresh command had saved no checkpoint when {run.failure}."
        return NoPairError(reason, "For the full check, lower its save interval.")
    if run.failure:
        return RunError(f"The fresh command failed: {run.failure}")
    if not steps and (load := run.recording.last(Load)):
        return RunError(
            f"The fresh command loaded {load.path or 'a file'}, and then took no optimizer step. If it resumes by "
            "itself, give it a folder that has no checkpoint yet."
        )
    if not steps:
        return RunError(f"The fresh command never took an optimizer step. {NO_STEP_ADVICE}")
    return NoPairError(
        f"The fresh command ended after step {steps:,}, and had written no weights since its first step, with "
        "torch.save, save_checkpoint, safetensors, torch.distributed.checkpoint or pickle. A save by a child process, "
        "or into a database, is not seen.",
        "For the full check, lower its save interval.",
    )


def _may_be_saved_later(trials: Trials, pair: Pair) -> list[str]:
    """The first save may be of `best.pt`, or of an earlier step than the one that the script itself names."""
    folders = {os.path.dirname(file) for file in pair.fresh.saved_files}
    return [
        path
        for path in wanted_by_resume(trials, pair)
        if not os.path.lexists(path) or any(is_within(path, folder) for folder in folders)
    ]


def wanted_by_resume(trials: Trials, pair: Pair) -> list[str]:
    """What it looked for besides the save, and besides such files as pretrained weights, which both commands load."""
    folder = trials.launcher.working_folder
    shared = {real_path(folder, path) for path in pair.fresh.loaded_files}
    return [path for path in pair.looked_for if path not in shared]


def _may_be_our_doing(pair: Pair) -> str | None:
    """Why what was found might not be there with the loaders at their real length."""
    ours, theirs = pair.fresh.run.recording.all(ShortLoader), pair.resumed.recording.all(ShortLoader)
    if not ours:
        return None
    if not pair.has_loaded:
        return None if failure_of(pair.resumed) else _changed("the resume command did not read the save")
    kinds = {item.lost.kind for check in pair.checks for item in losses_of(check, pair.checks)}
    took_steps = bool(pair.resumed.recording.last(Update))
    differs = bool(kinds) or any(check.divergence for check in pair.checks)
    by_chance = "rng" in kinds and not kinds & {"scheduler", "optimizer-settings"}
    if took_steps and not failure_of(pair.resumed) and (by_chance or not differs):
        return None
    if theirs and theirs[0].items not in {item.items for item in ours}:
        return _changed("the resume command made one of another length")
    if name := next((name for check in pair.checks for name in _real_lengths(check, ours)), None):
        return _changed(f"`{name}` still had the real length of an epoch")
    return None


def _changed(what: str) -> str:
    return f"With the loaders shortened, {what}."


def _real_lengths(check: RankCheck, loaders: list[ShortLoader]) -> list[str]:
    lengths = {str(item.batches + rounding) for item in loaders for rounding in (-1, 0, 1)}
    return [
        entry.name
        for entry in check.fresh.first.values()
        if entry.holder.is_users and entry.is_count and entry.value.digest in lengths
    ]


def changes_made(fresh: Fresh) -> list[str]:
    """A note for each kind of change to the user's job."""
    notes = []
    shortened = dict.fromkeys(
        f"the loader at {item.location} had {item.new_batches:,} batches in place of {item.batches:,}"
        for item in fresh.run.recording.all(ShortLoader)
    )
    lowered = dict.fromkeys(f"`{item.name}` was {item.lowered_to:g} in place of {item.value}" for item in fresh.lowered)
    if changes := [*shortened, *lowered]:
        notes.append(f"To bring the save forward, in both runs {listing(changes, 8)}. --wait-for-save changes nothing.")
    if fresh.conditions.starts_from:
        notes.append("The fresh command resumed from an earlier run's checkpoint, so that was hidden from both runs.")
    return notes


def _at_the_copy(trials: Trials, at_write: Pair) -> Pair:
    """Where the save holds a copy from an earlier step, compares from there, unless the rest of it is of the later."""
    for check in at_write.checks:
        earlier = {item.digest: item for save in check.saves for item in save.earlier_weights or ()}
        for value in (entry.value for entry in check.resumed.first.values()):
            if value.stepped and value.digest in earlier and check.fresh.stretch:
                copied, written = earlier[value.digest], check.fresh.steps_done
                note = (
                    f"The save holds the weights of step {copied.steps_done:,}, and was written after step {written:,}."
                )
                if trials.left < 2:
                    raise RunError(f"{note} Comparing from that step takes two more runs: raise --max-trials.")
                conditions = dataclasses.replace(at_write.fresh.conditions, copied_after=copied.updates)
                fresh = trials.fresh(conditions, "to follow it from the step that its save is of")
                at_copy = trials.resume(fresh) if _has_saved(fresh) else at_write
                pair = at_copy if _fits_better(at_copy.checks, at_write.checks) else at_write
                pair.notes.append(note)
                return pair
    return at_write


def _fits_better(at_copy: list[RankCheck], at_write: list[RankCheck]) -> bool:
    """Whether the resume is more like the fresh run at the step of the copy than at that of the write."""
    has_weights = not any(
        pair.fresh.value.stepped and item.kind == "weights"
        for check in at_copy
        for item in check.state_diff.lost
        for pair in item.pairs
    )
    return bool(at_copy) and has_weights and _faults(at_copy) < _faults(at_write)


def _faults(checks: list[RankCheck]) -> int:
    other_batches = sum(item.in_batch and item.step == 1 for check in checks for item in check.differences)
    return other_batches + sum(item.lost.kind != "data" for check in checks for item in losses_of(check, checks))
