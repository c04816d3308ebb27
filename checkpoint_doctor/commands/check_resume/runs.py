"""The runs of check-resume: the fresh command past a save, and the resume command from that save."""

import contextlib
import dataclasses
import os
import time

from ...analysis.run.verdict import NO_STEP_ADVICE
from ...base.errors import RunError
from ...base.results import Progress
from ...launch.commands import Launcher
from ...launch.guard.trials import Guard, remove_changes
from ...launch.recorded import Run
from ...recording.events import Fault, Load, Step
from ...recording.plan import FILES_AT_SAVE, SAVE_OVERDUE, ProbePlan, ResumePlan
from ...recording.state_events import FileUse, Save, Update

_SAVE_SOONER = (
    "Make it save within its first steps: lower its save interval (save_steps for Trainer, "
    "ModelCheckpoint(every_n_train_steps=...) for Lightning), or shorten its epochs."
)


class ResumeRuns:
    def __init__(
        self,
        fresh: list[str],
        resume: list[str],
        guard: Guard,
        steps: int,
        timeout: float | None,
        progress: Progress | None,
    ) -> None:
        self.fresh_command, self.resume_command, self.steps, self.progress = fresh, resume, steps, progress
        self.guard, self.launcher = guard, Launcher(guard.scratch, timeout, guard)
        self.folder = os.path.join(guard.scratch, "check")
        self.files_at_save = os.path.join(self.folder, FILES_AT_SAVE)
        self.saved_files: list[str] = []
        # The number of updates after which the fresh command copies the state that it saves later, if it does.
        self.copied_after: int | None = None
        # A real resume has another hash seed, and so another order in each set of names.
        self._hash_seed = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "1")}
        self._done = 0
        self._resume_seconds = 0.0

    def _announce(self, label: str) -> None:
        if self.progress:
            self.progress(label, self._done, max(2, self._done + 1))

    def _run(self, label: str, launcher: Launcher, command: list[str], plan: ResumePlan) -> Run:
        self._announce(label)
        run = launcher.run(command, ProbePlan(check_resume=plan))
        self._done += 1
        if fault := run.recording.last(Fault):
            raise RunError(
                f"The probe failed inside your command, so nothing can be said of the resume: {fault.message}"
            )
        return run

    def _warn_if_overdue(self) -> None:
        if os.path.exists(os.path.join(self.folder, SAVE_OVERDUE)) and not os.path.exists(self.files_at_save):
            self._announce(f"The fresh command has not saved yet. {_SAVE_SOONER}")

    def fresh(self, wanted_paths: list[str]) -> Run:
        remove_changes(self.folder)
        os.mkdir(self.folder)
        launcher = dataclasses.replace(
            self.launcher, keeps_files_in=self.files_at_save, while_running=self._warn_if_overdue
        )
        plan = ResumePlan(True, self.folder, self.steps, wanted_paths, self.copied_after)
        run = self._run("the fresh command, until it has saved", launcher, self.fresh_command, plan)
        if saves := [save for process in run.recording.processes for save in process.all(Save)]:
            self.saved_files = sorted({file for save in saves for file in save.files})
        return run

    def resume(self, overrides: dict[str, list[list[str]]] | None = None) -> Run:
        launcher = dataclasses.replace(self.launcher, variables=self._hash_seed)
        if overrides is not None:
            # A value that was set from outside could leave a loop with no end.
            launcher.timeout = 5 * self._resume_seconds + 30
            return self._resume("the resume command again, to see which differences matter", launcher, overrides)
        began = time.monotonic()
        run = self._resume("the resume command", launcher, {})
        self._resume_seconds = time.monotonic() - began
        return run

    def resume_with_the_fresh_hash_seed(self) -> Run:
        return self._resume("the resume command again, with the fresh run's hash seed", self.launcher, {})

    def _resume(self, label: str, launcher: Launcher, overrides: dict[str, list[list[str]]]) -> Run:
        plan = ResumePlan(False, self.folder, self.steps, saved_files=self.saved_files, transplants=overrides)
        launcher = dataclasses.replace(launcher, starts_from=self.files_at_save)
        return self._run(label, launcher, self.resume_command, plan)

    def keep_the_fresh_hash_seed(self) -> None:
        self._hash_seed = {}

    def save_and_resume(self) -> tuple[Run, Run]:
        fresh = self.fresh([])
        if fresh.refusals and not fresh.recording.last(Save):
            raise self.guard.error(fresh.refusals, "No save was seen, which may be why.")
        _require_save(fresh)
        resumed = self.resume()
        # The first save may be of `best.pt`, or of an earlier step than the one that the resume command names.
        if not has_loaded(resumed) and (wanted := looked_for(resumed)):
            later = self.fresh(wanted)
            if later.recording.last(Save):
                fresh, resumed = later, self.resume()
        # The resume would then be judged on a file that the fresh command was kept from writing.
        missed = [item for item in fresh.refusals if item.target in looked_for(resumed)]
        if missed or (fresh.refusals and not has_loaded(resumed)):
            raise self.guard.error(missed or fresh.refusals, "So the resume command did not get the fresh run's files.")
        return fresh, resumed

    def try_more_steps(self, steps: int, seconds: float) -> tuple[Run, Run] | None:
        """None where a run takes over `seconds`, or fails other than in a step that the fresh run took."""
        self.steps = steps
        self.launcher.timeout = min(seconds, self.launcher.timeout or seconds)
        with contextlib.suppress(RunError):
            fresh, resumed = self.save_and_resume()
            # What a script does after training may need files that the fresh run wrote after its save.
            ended_early = resumed.ending.status is not None and _updates_in(resumed) < _updates_in(fresh)
            if not failure_of(fresh) and (ended_early or not failure_of(resumed)):
                return fresh, resumed
        return None


def failure_of(run: Run) -> str | None:
    return None if run.reached_steps else run.failure


def _updates_in(run: Run) -> int:
    return sum(len(process.all(Update)) for process in run.recording.processes)


def _require_save(run: Run) -> None:
    if run.recording.last(Save):
        return
    steps = max((step.step for process in run.recording.processes for step in process.all(Step)), default=0)
    if run.ending.status is None and steps:
        raise RunError(f"The fresh command had saved no checkpoint when {run.failure}. {_SAVE_SOONER}")
    if run.failure:
        raise RunError(f"The fresh command failed: {run.failure}")
    if not steps and (load := run.recording.last(Load)):
        raise RunError(
            f"The fresh command loaded {load.path or 'a file'}, and then took no optimizer step. If it resumes by "
            "itself, give it a folder that has no checkpoint yet."
        )
    if not steps:
        raise RunError(f"The fresh command never took an optimizer step. {NO_STEP_ADVICE}")
    raise RunError(
        f"The fresh command ended after step {steps:,}, and had written no weights since its first "
        "step, with torch.save, save_checkpoint, safetensors, torch.distributed.checkpoint or pickle. A save by a "
        "child process, or into a database, is not seen. "
        f"{_SAVE_SOONER}"
    )


def _file_uses(run: Run) -> list[FileUse]:
    return [use for process in run.recording.processes for use in process.all(FileUse)]


def has_loaded(run: Run) -> bool:
    return any(use.is_saved for use in _file_uses(run))


def looked_for(run: Run) -> list[str]:
    return list(dict.fromkeys(use.path for use in _file_uses(run) if not use.is_saved))
