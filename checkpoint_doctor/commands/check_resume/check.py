"""check-resume: run a command past a save, resume from that save, and compare the two."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

from ...analysis.load_misfits import misfit_findings
from ...analysis.processes import over_ranks
from ...analysis.state_diff.ranks import RankCheck
from ...analysis.training_state import tracked_ranks
from ...base.errors import RunError, UsageError
from ...base.findings import Finding, finding
from ...base.results import Lost, Progress, ResumeCheck
from ...base.secrets import hiding_secrets
from ...base.text import listing, quoted
from ...checkpoints.storage.paths import temporary_folder
from ...fixes.run_exact import RunExact
from ...launch.commands import Launcher, as_command
from ...launch.guard.trials import Guard
from ...launch.nodes.agreement import Nodes
from ...launch.recorded import Run
from ...recording.places import short_path
from ...recording.state_events import Stretch, Update
from . import pairing
from .exact_trial import RUN_EXACT, add_outcome, is_worth_trying_exact
from .failures import failure_of
from .ignored import Ignored
from .losses import losses_of
from .no_steps import does_nothing
from .pairing import NoPairError
from .resume_alone import judge_alone
from .runs import Overrides, Pair, Trials
from .saved_files import PLACEHOLDER, has_placeholder
from .value_trials import ValueTrials
from .verdict import first_verdict, judge

_STEPS, _MORE_STEPS = 5, 40
_EXACT_RUNS = 2
_ONE_NODE = (
    "The full check needs all ranks on one node. Check the checkpoint that you have with `check-resume --resume` "
    "alone, which works across nodes."
)


@hiding_secrets
def check_resume(
    fresh: str | Sequence[str] | None = None,
    resume: str | Sequence[str] | None = None,
    *,
    steps: int | None = None,
    ignore: str | Sequence[str] = (),
    max_trials: int = 6,
    wait_for_save: bool = False,
    timeout: float | None = None,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str | None] | None = None,
    allow_writes: bool = False,
    progress: Progress | None = None,
    on_verdict: Callable[[str], None] | None = None,
) -> ResumeCheck:
    """Find out whether a resume continues the run that saved it, and name what it lost.

    The commands run under the write guard, so your files stay as they are.

    Args:
        fresh: The command that trains and saves a checkpoint, as text or as a list of words. Without it, your own
            checkpoint is held against the live objects in one start-up, which cannot show that a resume is exact.
        resume: The command that resumes. `{checkpoint}` in it stands for what the fresh command saved.
        steps: How many optimizer steps to compare after the save. By default 5, and up to 40 while they are quick
            and agree.
        ignore: Names, as in `lost`, of differences that you accept.
        max_trials: How often your commands may be started in all.
        wait_for_save: Shorten no loader and lower no interval, and wait for the save however long it takes.
        timeout: The seconds after which any one run is stopped. By default there is no limit.
        cwd: The folder to run the commands in.
        env: Variables to add to this process's environment for them. None unsets one.
        allow_writes: Go on where the kernel cannot guard your files, so that a trial may change them.
        progress: Called with a label, the runs done and the runs expected.
        on_verdict: Called with what the first two runs show, before more are spent on the cause.
    """
    if resume is None:
        raise UsageError("There is no resume command. Give one, such as: python train.py --resume last.pt")
    if (steps is not None and steps < 1) or (timeout is not None and timeout <= 0):
        raise UsageError("--steps and --timeout must be above zero.")
    fresh_command, resume_command = [] if fresh is None else as_command(fresh), as_command(resume)
    if max_trials < (2 if fresh_command else 1):
        raise UsageError("--max-trials counts every start of your commands. Each of them must start once.")
    if has_placeholder(fresh_command or resume_command):
        raise UsageError(f"{PLACEHOLDER} is for --resume, and stands for what --fresh saved. Name a file in its place.")
    nodes = Nodes(fresh_command or resume_command, env, refusal=_ONE_NODE if fresh_command else None)
    with nodes, temporary_folder() as scratch:
        guard = Guard.strongest(scratch, allow_writes)
        launcher = Launcher(guard.scratch, timeout, guard, cwd=cwd, env=env, nodes=nodes)
        most_steps = None if steps else _MORE_STEPS
        trials = Trials(fresh_command, resume_command, launcher, steps or _STEPS, most_steps, max_trials, progress)
        check = _Check(trials, guard, Ignored(ignore), on_verdict)
        result = check.both(wait_for_save) if fresh_command else check.alone()
        result.notes += check.ignored.notes()
        guard.sign(result)
        nodes.sign(result)
        return result


@dataclasses.dataclass
class _Check:
    trials: Trials
    guard: Guard
    ignored: Ignored
    on_verdict: Callable[[str], None] | None
    # The values that a trial has shown harmless, which the next pair of runs need not try again.
    harmless: set[str] = dataclasses.field(default_factory=set)

    def both(self, wait_for_save: bool) -> ResumeCheck:
        try:
            pair = pairing.save_and_resume(self.trials, self.guard, pairing.first_conditions(wait_for_save))
            result = self._judged(pair) if pair.has_loaded else self._not_resumed(pair)
        except NoPairError as error:
            return self._in_place_of_both(error)
        if self._tries_exact(result.lost):
            self._try_exact(pair, result)
        result.notes = [*pairing.changes_made(pair.fresh), *pair.notes, *result.notes]
        result.saved_files = list(map(self._short, pair.fresh.saved_files))
        return result

    def alone(self) -> ResumeCheck:
        result = judge_alone(self.trials.resume_alone())
        if self.ignored.leave_out(result):
            lost = quoted(item.name for item in result.lost)
            if lost:
                result.verdict = f"The resume loses state: {lost}."
            elif all(item.severity != "error" for item in result.findings):
                result.exact = None
                result.verdict = "Nothing is lost but what --ignore accepts. Only the full check can call it exact."
        return result

    def _in_place_of_both(self, error: NoPairError) -> ResumeCheck:
        if has_placeholder(self.trials.resume_command):
            raise RunError(f"{error} Or leave out --fresh, and name a checkpoint of yours in place of {PLACEHOLDER}.")
        if self.trials.left < 1:
            raise RunError(str(error))
        try:
            result = self.alone()
        except RunError as second:
            raise RunError(f"{error} The resume command could not be checked alone either. {second}") from None
        # That is no fault of the command's: there may be no checkpoint yet.
        if not result.saved_files and not result.lost:
            raise RunError(f"{error} The resume command read no checkpoint of yours, so it was not checked alone.")
        result.notes.insert(0, f"Only the resume command was checked, from your own checkpoint. {error}")
        return result

    def _judged(self, pair: Pair) -> ResumeCheck:
        fresh, resumed = pair.fresh.run, pair.resumed
        failure = failure_of(resumed)
        if not failure and not resumed.recording.last(Update):
            if pair.checks and pair.checks[0].fresh.updates:
                return does_nothing(pair.checks[0])
            raise RunError(
                "The fresh command ended with its save, so the resume command had no step left to take. Give both "
                "more steps or epochs."
            )
        if not pair.checks or (failure and resumed.ending.status is None):
            raise RunError(f"The resume command failed: {failure or 'it has none of the ranks of the fresh command'}")

        def resume_again(overrides: Overrides, same_seed: bool) -> Run:
            self._tell(first_verdict(pair.checks, self.ignored))
            return self.trials.resume_again(pair, overrides, same_seed)

        trials = self.trials
        search = ValueTrials(
            pair.checks, resume_again, lambda: trials.left, trials.varies_hash_seed, self.ignored, self.harmless
        )
        if not failure:
            search.find_what_matters(
                lambda: trials.left == _EXACT_RUNS + 1 and self._tries_exact(_lost_in(search.checks))
            )
        result = judge(search.checks, resumed, search.repeats, self.ignored, _misfits(pair))
        result.notes += search.notes
        if failure_of(fresh):
            result.notes.append(f"The fresh command failed after its save: {failure_of(fresh)}")
        sizes = [len(tracked_ranks(run.recording)) for run in (fresh, resumed)]
        if sizes[0] != sizes[1] and not failure:
            ranks = f"The fresh run has {sizes[0]} ranks and the resumed run {sizes[1]}."
            result.notes.append(f"{ranks} Only shared ranks were compared.")
            if result.exact:
                result.exact, result.verdict = None, f"Whether the resume is exact cannot be told. {ranks}"
        return result

    def _tries_exact(self, lost: list[Lost]) -> bool:
        lost = [item for item in lost if not self.ignored.covers(item.name)]
        return self.trials.left >= _EXACT_RUNS and is_worth_trying_exact(lost, self.trials.resume_command)

    def _try_exact(self, pair: Pair, result: ResumeCheck) -> None:
        """Both commands run again, since `run --exact` must be there at the save too."""
        self._tell(result.verdict)
        conditions = dataclasses.replace(pair.fresh.conditions, fix=RunExact.name)
        try:
            again = pairing.save_and_resume(self.trials, self.guard, conditions)
            is_diverging = any(check.divergence for check in again.checks)
            # The cause of what is left would cost more runs, and the answer is no already.
            trials = dataclasses.replace(self.trials, allowed=0) if is_diverging else self.trials
            second = dataclasses.replace(self, trials=trials)
            outcome = second._judged(again) if again.has_loaded else self._not_resumed(again)
            commands = [self.trials.fresh_command, self.trials.resume_command]
            add_outcome(result, outcome, commands, ran_out=not self.trials.left)
        except (RunError, NoPairError) as error:
            result.notes.append(f"A trial under {RUN_EXACT} came to nothing. {error}")

    def _tell(self, verdict: str) -> None:
        """Only the first."""
        if self.on_verdict:
            self.on_verdict(verdict)
            self.on_verdict = None

    def _not_resumed(self, pair: Pair) -> ResumeCheck:
        wanted = pairing.wanted_by_resume(self.trials, pair)
        fix = f"Write {PLACEHOLDER} in the resume command, where it takes the checkpoint's path."
        if earlier := [self._short(path) for path in wanted if os.path.isfile(path)]:
            reason = f"The resume command reads {listing(earlier)}, which the fresh run did not write."
            raise NoPairError(reason, f"For the full check: {fix[0].lower()}{fix[1:]}")
        saved = listing(map(self._short, pair.fresh.saved_files))
        message = f"The resume command read none of the files that the fresh command saved: {saved}."
        if wanted:
            message += f" It looked for {listing(map(self._short, wanted))}."
        if failure := failure_of(pair.resumed):
            advice = "" if has_placeholder(self.trials.resume_command) else f" {fix}"
            raise RunError(f"{message}{advice} It failed: {failure}")
        if has_placeholder(self.trials.resume_command):
            fix = "Look at how the script takes the checkpoint's path. It may expect its folder, or only its name."
        stretch = pair.fresh.run.recording.last(Stretch)
        return ResumeCheck(
            verdict="The resume command does not resume from the fresh command's checkpoint.",
            findings=[finding("state-lost", message, fix)],
            exact=False,
            saved_at_step=stretch.steps_done if stretch else None,
        )

    def _short(self, path: str) -> str:
        return short_path(path, self.trials.launcher.working_folder)


def _lost_in(checks: list[RankCheck]) -> list[Lost]:
    return [item.lost for check in checks for item in losses_of(check, checks)]


def _misfits(pair: Pair) -> list[Finding]:
    """Saved keys and parameter groups that do not fit the live ones."""
    fresh = tracked_ranks(pair.fresh.run.recording)
    processes = pair.resumed.recording.processes
    return over_ranks([(item.rank, misfit_findings(item, fresh.get(item.rank))) for item in processes])
