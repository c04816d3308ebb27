"""The runs of check-resume: the fresh command past a save, and the resume command from that save."""

import dataclasses
import functools
import os
import tempfile
import time
from dataclasses import dataclass, field

from ...analysis.state_diff.ranks import RankCheck, pair_ranks
from ...analysis.training_state import tracked_ranks
from ...base.results import Progress
from ...fixes.table import FIXES
from ...launch.commands import Launcher
from ...launch.hidden_files import hide
from ...launch.recorded import Run
from ...recording.check_events import SaveInterval, ShortLoader
from ...recording.events import Load
from ...recording.plan import FILES_AT_SAVE, ProbePlan, ResumePlan
from ...recording.state_events import FileUse, Save, Update
from . import saved_files
from .compared_steps import first_steps_of, is_worth_more_steps, steps_to_resume
from .failures import raise_if_the_probe_failed

# By rank, the values to put into a resumed run, as ResumePlan.transplants has them.
Overrides = dict[str, list[list[str]]]
_STEPS_ALONE = 3


@dataclass(frozen=True)
class Conditions:
    """How the fresh command is run. ResumePlan says what most of them mean."""

    shortens: bool = False
    patience: float | None = None
    lowers: bool = False
    wanted_paths: tuple[str, ...] = ()
    copied_after: int | None = None
    # The changes that it starts with, in which an earlier run's checkpoint is hidden.
    starts_from: str | None = None
    # The name of a fix for both commands.
    fix: str | None = None


@dataclass
class Fresh:
    run: Run
    conditions: Conditions
    # What it shares with its resumed runs.
    folder: str

    @property
    def files_at_save(self) -> str:
        return os.path.join(self.folder, FILES_AT_SAVE)

    @property
    def saved_files(self) -> list[str]:
        return sorted({file for save in self.run.recording.all(Save) for file in save.files})

    @property
    def loaded_files(self) -> list[str]:
        return [load.path for load in self.run.recording.all(Load) if load.path]

    @property
    def lowered(self) -> list[SaveInterval]:
        return [item for item in self.run.recording.all(SaveInterval) if item.lowered_to is not None]

    @property
    def is_shortened(self) -> bool:
        return bool(self.run.recording.last(ShortLoader))


@dataclass
class Pair:
    """A fresh run and its resume, both cut to the steps that are compared."""

    fresh: Fresh
    resumed: Run
    # The resume command as it ran, and its plan for any further run.
    command: list[str]
    plan: ResumePlan
    seconds: float
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def checks(self) -> list[RankCheck]:
        return pair_ranks(self.fresh.run.recording, self.resumed.recording)

    @property
    def has_loaded(self) -> bool:
        return any(use.is_saved for use in self.resumed.recording.all(FileUse))

    @property
    def looked_for(self) -> list[str]:
        return list(dict.fromkeys(use.path for use in self.resumed.recording.all(FileUse) if not use.is_saved))


@dataclass
class Trials:
    """Starts the two commands, no more often than the user allows."""

    fresh_command: list[str]
    resume_command: list[str]
    launcher: Launcher
    # The steps that are always compared, and those that are while they are quick and show nothing.
    steps: int
    most_steps: int | None
    allowed: int
    progress: Progress | None
    done: int = 0

    @property
    def left(self) -> int:
        return self.allowed - self.done

    @property
    def varies_hash_seed(self) -> bool:
        return "PYTHONHASHSEED" not in self.launcher.environment

    def fresh(self, conditions: Conditions, why: str = "until it has saved") -> Fresh:
        folder = os.path.realpath(tempfile.mkdtemp(prefix="check", dir=self.launcher.scratch))
        launcher = dataclasses.replace(
            self.launcher, starts_from=conditions.starts_from, keeps_files_in=os.path.join(folder, FILES_AT_SAVE)
        )
        plan = ResumePlan(
            True,
            folder,
            self.steps,
            self.most_steps,
            conditions.shortens,
            conditions.patience,
            conditions.lowers,
            saved_files.named_paths(self.resume_command, self.fresh_command),
            list(conditions.wanted_paths),
            conditions.copied_after,
        )
        run = self._run(f"the fresh command, {why}", launcher, self.fresh_command, plan, conditions.fix)
        return Fresh(run, conditions, folder)

    def resume(self, fresh: Fresh) -> Pair:
        command, notes = saved_files.pointed_at_save(self.resume_command, self.fresh_command, fresh.run)
        self._hide_later_checkpoints(fresh, command)
        ranks = tracked_ranks(fresh.run.recording)
        plan = ResumePlan(
            False,
            fresh.folder,
            self.steps,
            steps_to_resume(fresh.run, self.steps, self.most_steps),
            fresh.is_shortened,
            saved_files=fresh.saved_files,
            intervals={item.key: item.lowered_to for item in fresh.lowered if item.lowered_to is not None},
            gradients={str(rank): [item.gradients for item in ranks[rank].all(Update)] for rank in ranks},
        )
        began = time.monotonic()
        launcher = self._resuming(fresh, same_seed=False)
        resumed = self._run("the resume command", launcher, command, plan, fresh.conditions.fix)
        seconds, steps = time.monotonic() - began, self.steps
        if plan.most_steps and is_worth_more_steps(fresh.run, resumed, steps):
            steps = plan.most_steps
        if self.most_steps:
            fresh = dataclasses.replace(fresh, run=first_steps_of(fresh.run, steps, keeps_all=steps > self.steps))
            resumed = first_steps_of(resumed, steps, keeps_all=steps > self.steps)
        plan = dataclasses.replace(plan, steps=steps, most_steps=None, gradients={})
        return Pair(fresh, resumed, command, plan, seconds, notes)

    def resume_again(self, pair: Pair, overrides: Overrides, same_seed: bool) -> Run:
        """With `same_seed` it has the fresh run's hash seed."""
        # A value that was set from outside could leave a loop with no end.
        limit = 5 * pair.seconds + 30
        launcher = self._resuming(pair.fresh, same_seed)
        launcher.timeout = min(limit, launcher.timeout or limit)
        plan = dataclasses.replace(pair.plan, transplants=overrides)
        label = "the resume command again, to see which differences matter"
        return self._run(label, launcher, pair.command, plan, pair.fresh.conditions.fix)

    def resume_alone(self) -> Run:
        """From the user's own checkpoint."""
        self._announce("the resume command alone")
        # What follows a step, such as an EMA's update, shows only in the next.
        steps = _STEPS_ALONE if self.most_steps else max(2, self.steps)
        run = self.launcher.run(self.resume_command, ProbePlan(steps_after_load=steps))
        raise_if_the_probe_failed(run)
        return run

    def _announce(self, label: str) -> None:
        if self.progress:
            self.progress(label, self.done, max(self.done + 1, 2 if self.fresh_command else 1))

    def _hide_later_checkpoints(self, fresh: Fresh, command: list[str]) -> None:
        """A resume that takes the latest in a folder would take an earlier run's."""
        folder = self.launcher.working_folder
        in_use = [*fresh.loaded_files, *saved_files.named_paths(command, []), folder]
        later = saved_files.later_checkpoints(fresh.run, [os.path.join(folder, path) for path in in_use])
        if self.launcher.guard and os.path.isdir(fresh.files_at_save):
            hide(later, self.launcher.guard.level, fresh.files_at_save)

    def _resuming(self, fresh: Fresh, same_seed: bool) -> Launcher:
        # A real resume has another hash seed, and so another order in each set of names.
        seed = {"PYTHONHASHSEED": "1"} if self.varies_hash_seed and not same_seed else {}
        return dataclasses.replace(self.launcher, starts_from=fresh.files_at_save, variables=seed)

    def _run(self, label: str, launcher: Launcher, command: list[str], plan: ResumePlan, fix: str | None) -> Run:
        self._announce(f"{label}, {FIXES[fix].summary}" if fix else label)
        self.done += 1
        run = launcher.run(command, ProbePlan(check_resume=plan, fix=fix))
        raise_if_the_probe_failed(run)
        return run
