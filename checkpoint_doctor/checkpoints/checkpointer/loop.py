"""Checkpointer: the saving, rotating and resuming that a long training loop needs."""

import contextlib
import numbers
import signal
import time
from concurrent.futures import Future
from types import TracebackType
from typing import Any

import torch

from ...base.errors import CheckpointError, UsageError
from ...base.warn import warn
from .. import pending_save
from ..formats.names import Saved
from ..index import Role
from ..live.ranks import RankGroup
from ..live.targets import targets_of
from ..resume import restore
from ..resume.job import Resumed
from ..save.checkpoint import Request, save
from ..save.collect import RankState, check_names
from ..save.destination import fixed_location
from ..save.snapshot import release_kept_memory
from ..save.zip_writer import Writing
from ..storage.paths import PathLike
from . import preemption
from .folder import STEP_KEY, RunFolder, is_trial
from .last_step import LastStep
from .non_finite import first_non_finite
from .plan import SharedPlan
from .resuming import checkpoints_in, resume_newest

# After this many failures in a row the next save is made in the foreground, where another one is raised.
_MOST_FAILURES = 2


class Checkpointer:
    """Saves a training run as it goes, keeps its last checkpoints, and resumes from the newest.

        with Checkpointer("runs/a", model, optimizer, every_steps=1000, keep_last=3) as checkpoints:
            checkpoints.resume()
            for step in range(checkpoints.step, total):
                train_one_step()
                checkpoints.after_step()

    Inside the block, SIGTERM or SIGUSR1 makes the next `after_step` save, wait for the write, and raise SystemExit.
    Where no step ends, as in an evaluation, the last finished one is saved if the model has not changed since.
    Leaving the block waits for the last write, and puts the earlier signal handlers back.

    Args:
        folder: A folder or a URL for this run's checkpoints. It need not exist yet.
        model: The module to save and restore.
        optimizer: An optimizer, or a list of them.
        scheduler: A learning-rate scheduler, or a list of them.
        scaler: A GradScaler.
        others: Other objects that have `state_dict` and `load_state_dict`, by name, such as `{"ema": ema}`.
        every_steps: Save whenever the number of finished steps is a multiple of this.
        every_seconds: Save when this long has passed since the last save, or since the first step.
        keep_last: How many checkpoints to keep. None keeps all.
        background: Whether training goes on while a checkpoint is written.
        check_finite: Whether state with NaN or Inf is set apart, so that it pushes out nothing and is not resumed from.
        collective: Whether every rank has this Checkpointer, and makes each call on it.

    Attributes:
        step: The number of finished steps. `resume` sets it, and `after_step` adds one. After it is set back, the
            later checkpoints are set aside.
    """

    def __init__(
        self,
        folder: PathLike,
        model: torch.nn.Module | None = None,
        optimizer: object = None,
        *,
        scheduler: object = None,
        scaler: object = None,
        others: dict[str, Any] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep_last: int | None = None,
        background: bool = True,
        check_finite: bool = True,
        collective: bool = True,
    ) -> None:
        _check_positive("every_steps", every_steps, whole=True)
        _check_positive("every_seconds", every_seconds, whole=False)
        _check_positive("keep_last", keep_last, whole=True)
        self._objects: dict[Role, Any] = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "scaler": scaler,
        }
        # A mistake should show now, and not hours later at the first save.
        check_names(targets_of(self._objects, others), None)
        self.step = 0
        self._folder = RunFolder(fixed_location(folder) or fixed_location("."))
        self._others, self._collective = others, collective
        self._every_steps, self._every_seconds, self._keep_last = every_steps, every_seconds, keep_last
        self._background, self._check_finite = background, check_finite
        self._has_resumed = False
        # These are set inside the block.
        self._preemption: preemption.Preemption | None = None
        self._member: preemption.Member | None = None
        # These are set at the first step.
        self._plan: SharedPlan | None = None
        self._writes = False
        self._saved_at = 0.0
        # `step` as this class last left it, and the step of the last save that was started or resumed from.
        self._counted = self._saved_step = 0
        self._saved_extras: set[str] = set()
        self._write: Future[None] | None = None
        # How many saves in a row have failed, which is the same on every rank, and the error that is yet to be raised.
        self._failures = 0
        self._failure: CheckpointError | None = None
        self._warned_of: CheckpointError | None = None

    def __enter__(self) -> "Checkpointer":
        ranks = RankGroup(self._collective)
        is_alone = ranks.world_size > 1 and not ranks.together
        self._member = preemption.Member(self._is_saved, self._save_last_step, is_alone, self._plan)
        self._preemption = preemption.join(self._member)
        if self._preemption is None:
            warn(
                "Checkpointer was entered outside the main thread, where Python gives no signals. SIGTERM will end "
                "the process without a save."
            )
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        stopping, stopped_on = self._preemption, 0
        try:
            if stopping is not None and self._member is not None:
                stopped_on = stopping.leave(self._member, error)
                if error is not None and not stopping.members:
                    # The write may be waiting for a rank that has died, so SIGTERM must be able to end this process.
                    stopping.close()
            failure = self._finish_writing(may_try_again=error is None)
        finally:
            self._preemption = self._member = None
            self._folder.release()
            if stopping is not None and not stopping.members:
                stopping.close()
        if failure is not None and (error is None or isinstance(error, SystemExit)):
            raise failure
        if failure is not None and failure is not self._warned_of:
            warn(str(failure))
        if stopped_on:
            warn(f"After the signal, the loop raised {error!r}. No finished step is lost.")
            raise SystemExit(preemption.SIGNALLED_STATUS + stopped_on) from error
        if stopping is not None and not stopping.members and stopping.signals.received and error is None:
            # No step came after it. It now does what it would have done without this block.
            signal.raise_signal(stopping.signals.received)

    def resume(self, **options: Any) -> Resumed | None:
        """Restore the objects and `step` from the newest whole checkpoint. A damaged one is passed over with a warning.

        Args:
            options: Arguments for safe_resume, such as `keep=["lr"]` or `strict=False`.

        Returns:
            What safe_resume returned, or None where the folder has no checkpoint.

        Raises:
            CheckpointError: The folder has checkpoints but none is usable, it cannot be read, or the newest checkpoint
                does not fit the objects.
        """
        self.wait()
        resumed = None
        if found := checkpoints_in(self._folder, self._collective):
            arguments: dict[str, Any] = dict(self._objects.items())
            arguments.update({"others": self._others, "collective": self._collective, **options})
            if self._objects["optimizer"] is None:
                arguments.setdefault("rng", True)
            saved, resumed = resume_newest(
                self._folder,
                found,
                lambda path: restore.safe_resume(path, **arguments),
                self._collective,
                self._check_finite,
            )
            self.step = self._counted = self._saved_step = saved.step
        self._has_resumed = True
        return resumed

    def after_step(self, extras: dict[str, Any] | None = None) -> bool:
        """Count a finished step, and save if it is time to. Call it last in the step, after the scheduler.

        Args:
            extras: Plain values to save too, such as `{"epoch": 3}`. They come back in the `extras` of `resume()`.

        Returns:
            Whether a save was started.

        Raises:
            SystemExit: After SIGTERM or SIGUSR1, once this step is on disk. Its status is 128 plus the signal's number.
            CheckpointError: This save failed. In the background, that is the third failure in a row: the first two
                are warnings. At the first step, also if the folder cannot be written or another live job has it.
        """
        with pending_save.own_turn():
            plan = self._started()
            self.step += 1
            self._counted = self.step
            if self._member is not None:
                self._member.steps += 1
            self._note_step(extras, looks_afresh=self._saved_step == self.step - 1)
            if self._write is not None and self._write.done():
                self._warn_of_failure()
            stopping = self._preemption
            is_planned, stop_signal = plan.after_step(
                self._wants_save(extras), stopping.signals.received if stopping else 0
            )
            if stopping is not None and self._member is not None:
                stop_signal = stopping.signal_to_stop_on(self._member, stop_signal)
            if stop_signal:
                self._save_before_stopping(extras)
                if stopping is None or self._member is None:
                    raise SystemExit(preemption.SIGNALLED_STATUS + stop_signal)
                stopping.exit_if_last(self._member)
                return True
            if is_planned or (self._every_steps and self.step % self._every_steps == 0):
                self._save(extras, self._background)
                return True
            return False

    def save(self, extras: dict[str, Any] | None = None) -> None:
        """Save now, between two steps, as at the end of the run. `extras` are as for `after_step`."""
        with pending_save.own_turn():
            self._started()
            self._note_step(extras, looks_afresh=True)
            self._save(extras, self._background)

    def wait(self) -> None:
        """Return when the last checkpoint is on disk, and raise CheckpointError if it could not be written."""
        with pending_save.own_turn():
            self._end_write()
            failure, self._failure = self._failure, None
            if failure := failure or pending_save.take_failure():
                raise failure

    def _started(self) -> SharedPlan:
        """Takes the folder at the first step, and follows a `step` that was set back."""
        if self._plan is None or self.step < self._counted:
            self._warn_of_failure()
            ranks = RankGroup(self._collective)
            with ranks.all_or_none():
                if ranks.writes:
                    self._take_folder()
        if self._plan is None:
            self._plan, self._writes, self._saved_at = SharedPlan(ranks), ranks.writes, time.monotonic()
        if self._member is not None:
            self._member.plan = self._plan
        if self.step != self._counted:
            self._counted, self._saved_step = self.step, -1
        return self._plan

    def _take_folder(self) -> None:
        if self._plan is None and not self._has_resumed and (found := self._folder.newest_first()):
            raise UsageError(
                f"{self._folder.path} already holds a run, up to step {found[0].step:,}, which this one would "
                "overwrite. Call resume() before the first step, or give another folder."
            )
        self._folder.hold()
        self._folder.set_aside_after(self.step, self._check_finite)

    def _wants_save(self, extras: dict[str, Any] | None) -> bool:
        if not self._writes:
            return False
        # One more try comes at once. It must not lack the extras that a resume will look for.
        if self._failures == 1 and self._write is None and self._saved_extras <= set(extras or ()):
            return True
        return self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds

    def _note_step(self, extras: dict[str, Any] | None, looks_afresh: bool) -> None:
        # A trial is ended by SIGKILL, and the copies would show in what it measures.
        if self._member is None or is_trial():
            return
        # Looking at the objects afresh once for each save follows a model that grows.
        if self._member.last_step is None or looks_afresh:
            self._member.last_step = LastStep(targets_of(self._objects, self._others))
        self._member.last_step.note(extras)

    def _is_saved(self) -> bool:
        write = self._write
        is_written = not self._failures if write is None else write.done() and write.exception() is None
        return is_written and self._saved_step == self._counted

    def _save_last_step(self) -> None:
        self._warn_of_failure()
        if not self._is_saved():
            assert self._member is not None
            self._save_before_stopping(None, self._member.last_step)

    def _save_before_stopping(self, extras: dict[str, Any] | None, earlier: LastStep | None = None) -> None:
        if failure := pending_save.take_failure():
            warn(str(failure))
        self._save(extras, background=False, earlier=earlier)

    def _end_write(self) -> bool:
        """Wait for this Checkpointer's write in the background. Returns whether it failed."""
        if self._write is None:
            return False
        self._failure, self._write = pending_save.failure_of(self._write), None
        self._failures = self._failures + 1 if self._failure else 0
        return self._failure is not None

    def _warn_of_failure(self) -> None:
        if self._end_write():
            self._warned_of = self._failure
            warn(f"{self._failure} It will be tried again.")

    def _finish_writing(self, may_try_again: bool) -> CheckpointError | None:
        with pending_save.own_turn():
            self._end_write()
            if self._failures and may_try_again and self._member is not None and self._member.last_step is not None:
                failure = self._failure
                with contextlib.suppress(CheckpointError):
                    self._save_last_step()
                    if failure is not None:
                        warn(f"{failure} Step {self._counted:,} has now been saved.")
            failure, self._failure = self._failure, None
            others_failure = pending_save.take_failure()
            release_kept_memory()
            return failure or others_failure

    def _save(self, extras: dict[str, Any] | None, background: bool, earlier: LastStep | None = None) -> None:
        self._warn_of_failure()
        saved = Saved(int(self._counted))

        def choose_path(own: RankState, ranks: RankGroup, writing: Writing) -> str:
            nonlocal saved
            if ranks.writes:
                self._folder.hold()
            # The ranks meet here, so none writes before the folder is known to be this job's.
            if name := ranks.first((first_non_finite(own, writing.most_threads) or "") if self._check_finite else ""):
                saved = Saved(saved.step, is_finite=False)
                warn(
                    f"{name} holds NaN or Inf at step {saved.step:,}. The state is saved as {saved.name}, which "
                    "pushes out no good checkpoint, and which resume() passes over."
                )
            self._folder.note_writing(saved)
            return self._folder.path_of(saved)

        def committed() -> None:
            self._folder.note_written(saved)
            self._folder.remove_old(saved, self._keep_last)

        request = Request(
            self._folder.path_of(saved),
            self._objects,
            self._others,
            extras,
            self._collective,
            background and self._failures < _MOST_FAILURES,
            header={STEP_KEY: saved.step},
            choose_path=choose_path,
            committed=committed,
            has_owner=True,
            earlier=earlier,
        )
        self._write = save(request)
        if self._write is None:
            self._failures, self._failure = 0, None
        self._saved_at, self._saved_step, self._saved_extras = time.monotonic(), saved.step, set(extras or ())


def _check_positive(name: str, value: object, whole: bool) -> None:
    if value is None:
        return
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (is_number and value > 0):  # type: ignore[operator]
        raise UsageError(f"{name} must be a {'whole ' if whole else ''}number above 0, or None, and not {value!r}.")
