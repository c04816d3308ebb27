"""check-resume: run a command past a save, resume from that save, and compare the two."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...analysis.processes import step_seconds
from ...analysis.state_diff.ranks import RankCheck, pair_ranks
from ...analysis.training_state import tracked_ranks
from ...base.errors import RunError, UsageError
from ...base.findings import finding
from ...base.results import Progress, ResumeCheck
from ...base.secrets import hiding_secrets
from ...base.text import listing
from ...checkpoints.storage.paths import temporary_folder
from ...launch.commands import as_command
from ...launch.guard.trials import Guard
from ...launch.recorded import Run
from ...recording.state_events import Stretch, Update
from .losses import losses_of
from .runs import ResumeRuns, failure_of, has_loaded, looked_for
from .value_trials import ValueTrials
from .verdict import judge

_STEPS, _MORE_STEPS = 5, 40
# Where nothing differs, both commands run again for more steps if that should take less than this.
_SPARE_SECONDS = 60


@dataclass
class _BothRuns:
    fresh: Run
    resumed: Run

    @functools.cached_property
    def checks(self) -> list[RankCheck]:
        return pair_ranks(self.fresh.recording, self.resumed.recording)


@hiding_secrets
def check_resume(
    fresh: str | Sequence[str],
    resume: str | Sequence[str],
    *,
    steps: int | None = None,
    timeout: float | None = None,
    allow_writes: bool = False,
    progress: Progress | None = None,
) -> ResumeCheck:
    """Find out whether a resume continues the run that saved it, and name what it lost.

    Both commands run under the write guard, so your files stay as they are.

    Args:
        fresh: The command that trains and saves a checkpoint, as text or as a list of words.
        resume: The command that resumes from that checkpoint.
        steps: How many optimizer steps to compare after the save. By default 5, and then 40 if those show no
            effect and more are quick.
        timeout: The seconds after which any one run is stopped. By default there is no limit.
        allow_writes: Go on where the kernel cannot guard your files, so that a trial may change them.
        progress: Called with a label, the runs done and the runs expected.
    """
    if (steps is not None and steps < 1) or (timeout is not None and timeout <= 0):
        raise UsageError("--steps and --timeout must be above zero.")
    with temporary_folder() as scratch:
        commands = as_command(fresh), as_command(resume)
        runs = ResumeRuns(*commands, Guard.strongest(scratch, allow_writes), steps or _STEPS, timeout, progress)
        began = time.monotonic()
        pair = _BothRuns(*runs.save_and_resume())
        late_note = None
        if copy := resumed_copy(pair.checks):
            late_note = copy.note
            pair = _line_up_with(copy.updates, runs, pair)
        if steps is None:
            pair = _look_further(runs, pair, time.monotonic() - began)
        result = _check(runs, pair)
        result.notes += [late_note] if late_note else []
        result.saved_files = [_short(path) for path in runs.saved_files]
        runs.guard.sign(result)
        return result


def _line_up_with(updates: int, runs: ResumeRuns, at_write: _BothRuns) -> _BothRuns:
    """Compares from the step that the saved weights are of, unless the rest of the save is of the later step."""
    runs.copied_after = updates
    at_copy = _BothRuns(*runs.save_and_resume())
    if fits_better(at_copy.checks, at_write.checks):
        return at_copy
    # The files of the first runs are gone.
    runs.copied_after = None
    return _BothRuns(*runs.save_and_resume())


def _look_further(runs: ResumeRuns, pair: _BothRuns, seconds_so_far: float) -> _BothRuns:
    """Some faults act only later, as in the next epoch. Gives the runs to judge, which may be longer ones."""
    checks = pair.checks
    if failure_of(pair.resumed) or any(check.state_diff.lost or check.divergence for check in checks):
        return pair
    a_step = max((step_seconds(check.resumed.process) or math.inf for check in checks), default=math.inf)
    has_more = pair.fresh.reached_steps and pair.resumed.reached_steps
    is_cheap = seconds_so_far + 2 * _MORE_STEPS * a_step < _SPARE_SECONDS
    # Rounding grows with every step, and would hide what more steps could show.
    if has_more and is_cheap and not any(check.differences for check in checks):
        longer = runs.try_more_steps(_MORE_STEPS, _SPARE_SECONDS)
        return _BothRuns(*longer) if longer else pair
    return pair


def _short(path: str) -> str:
    with contextlib.suppress(ValueError):
        if "://" not in path and not (relative := os.path.relpath(path)).startswith(".."):
            return relative
    return path


def _check(runs: ResumeRuns, pair: _BothRuns) -> ResumeCheck:
    fresh, resumed = pair.fresh, pair.resumed
    failure = failure_of(resumed)
    if not has_loaded(resumed):
        return _not_resumed(runs, fresh, resumed)
    if not failure and not resumed.recording.last(Update):
        raise RunError(
            "The resume command loaded the checkpoint, but never took an optimizer step. A run that has already "
            "reached its last step does that: give it more steps or epochs."
        )
    if not pair.checks or (failure and resumed.ending.status is None):
        raise RunError(f"The resume command failed: {failure or 'it has none of the ranks of the fresh command'}")
    trials = ValueTrials(runs, pair.checks)
    if not failure:
        trials.find_what_matters()
    result = judge(trials.checks, failure, trials.repeats)
    result.notes += trials.notes
    if failure_of(fresh):
        result.notes.append(f"The fresh command failed after its save: {failure_of(fresh)}")
    sizes = [len(tracked_ranks(run.recording)) for run in (fresh, resumed)]
    if sizes[0] != sizes[1] and not failure:
        ranks = f"The fresh run has {sizes[0]} ranks and the resumed run {sizes[1]}. Only shared ranks were compared."
        result.notes.append(ranks)
        if result.exact:
            result.exact, result.verdict = None, f"Whether the resume is exact cannot be told. {ranks}"
    return result


def _not_resumed(runs: ResumeRuns, fresh: Run, resumed: Run) -> ResumeCheck:
    saved = listing(map(_short, runs.saved_files))
    message = f"The resume command read none of the files that the fresh command saved: {saved}."
    if wanted := looked_for(resumed):
        message += f" It looked for {listing(map(_short, wanted))}."
    if failure := failure_of(resumed):
        raise RunError(f"{message} It failed: {failure}")
    fix = "Point it at that checkpoint. If it takes the latest one in a folder, use a folder that has none yet."
    stretch = fresh.recording.last(Stretch)
    return ResumeCheck(
        verdict="The resume command does not resume from the fresh command's checkpoint.",
        findings=[finding("state-lost", message, fix)],
        exact=False,
        saved_at_step=stretch.steps_done if stretch else None,
    )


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
                copied, written = earlier[value.digest], check.fresh.steps_done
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
        for item in check.state_diff.lost
        for pair in item.pairs
    )
    return bool(at_copy) and has_weights and _faults(at_copy) < _faults(at_write)


def _faults(checks: list[RankCheck]) -> int:
    other_batches = sum(item.in_batch and item.step == 1 for check in checks for item in check.differences)
    return other_batches + sum(item.lost.kind != "data" for check in checks for item in losses_of(check, checks))
