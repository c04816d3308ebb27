"""The guard of one command's trials: which level the host allows, and each trial under it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...base.errors import RunError, UnguardedError, UsageError
from ...base.file_copies import copy_tree, remove_tree
from ...base.results import TrialsResult
from ...recording.guard_plan import GUARD_VARIABLE, TRIAL_MARK, GuardPlan, Level, Refusal
from ..children import Start, cannot_run
from ..start_up_hook import with_start_up_hook
from .caches import find_caches
from .programs import LAUNCHERS, STORAGE_CLIENTS, refusing_code
from .refusals import explain, explain_launcher, may_explain_failure, read_refusals
from .strays import StrayCheck

# The strongest level to use, where that is not the strongest that the host allows.
LEVEL_VARIABLE = "CKPT_DOCTOR_MAX_GUARD"
_TEST_SECONDS = 60
# They name runs that exist only on the tracker's real server.
_OF_THE_SERVER = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI")
_AT_RISK = (
    "Only what Python itself writes would go to scratch. Shell commands, other programs and compiled code could "
    "overwrite or delete your real files, checkpoints included."
)


@dataclass(kw_only=True)
class Trial(Start):
    plan: GuardPlan


@dataclass
class Guard:
    scratch: str
    level: Level = "none"
    why_no_view: str = ""
    start_ups: int = 0
    # Those of the runs that trained all the same.
    refusals: list[Refusal] = field(default_factory=list)

    @classmethod
    def strongest(cls, scratch: str, allow_writes: bool = False) -> "Guard":
        """Raises UnguardedError where the kernel cannot help, unless `allow_writes`."""
        first = os.environ.get(LEVEL_VARIABLE) or "view"
        if first not in ("view", "restricted", "python"):
            raise UsageError(f"{LEVEL_VARIABLE} is {first!r}. Set it to view, restricted or python, or unset it.")
        guard = cls(os.path.realpath(scratch))
        reason = f"{LEVEL_VARIABLE} is {first}" if sys.platform == "linux" else "that needs Linux"
        if sys.platform == "linux" and first == "view":
            guard.level = "view"
            if not (reason := guard._why_not()):
                return guard
        guard.why_no_view = reason
        if sys.platform == "linux" and first != "python":
            guard.level = "restricted"
            if not (reason := guard._why_not()):
                return guard
        guard.level = "python"
        if not allow_writes:
            raise UnguardedError(f"The kernel cannot guard your files here ({reason}). {_AT_RISK}")
        return guard

    def _why_not(self) -> str:
        folder = tempfile.mkdtemp(prefix="test", dir=self.scratch)
        try:
            with self._entered(self._plan(folder, []), [], dict(os.environ)) as trial:
                done = subprocess.run(
                    trial.command,
                    env=trial.environment,
                    pass_fds=trial.descriptors,
                    capture_output=True,
                    timeout=_TEST_SECONDS,
                )
        except _KernelRefusedError as error:
            return error.reason
        except subprocess.TimeoutExpired:
            return "a mounted filesystem does not answer"
        finally:
            remove_changes(folder, f"{folder}-overlay")
        return "a trial's calls cannot be answered" if done.returncode else ""

    def _plan(self, folder: str, caches: list[str]) -> GuardPlan:
        outside = os.readlink("/proc/self/ns/mnt") if self.level == "view" else ""
        return GuardPlan(self.level, f"{folder}-overlay", folder, [self.scratch, *caches], outside)

    @contextlib.contextmanager
    def trial(
        self,
        folder: str,
        command: list[str],
        starts_from: str | None = None,
        keeps_files_in: str | None = None,
        cwd: str = os.curdir,
        environment: Mapping[str, str] = os.environ,
    ) -> Iterator[Trial]:
        """It starts with the changes in `starts_from`. Its own are kept in `keeps_files_in` if nothing is there yet."""
        if (name := os.path.basename(command[0])) in LAUNCHERS:
            raise UsageError(explain_launcher(name))
        program = os.path.join(cwd, command[0]) if os.path.dirname(command[0]) else command[0]
        if not shutil.which(program, path=environment.get("PATH", os.defpath)):
            raise cannot_run(command[0], cwd=cwd)
        caches, variables = find_caches(environment, self.scratch, cwd)
        plan = self._plan(os.path.realpath(folder), caches)
        self.start_ups += 1
        try:
            os.mkdir(plan.overlay)
            if starts_from and os.path.exists(starts_from):
                copy_tree(starts_from, plan.overlay)
            with self._entered(plan, command, self._environment(plan, command, environment) | variables, cwd) as trial:
                yield trial
            if keeps_files_in and not os.path.exists(keeps_files_in):
                os.rename(plan.overlay, keeps_files_in)
        finally:
            remove_changes(plan.overlay, os.path.join(folder, "work"))

    def _environment(self, plan: GuardPlan, command: list[str], users: Mapping[str, str]) -> dict[str, str]:
        checks = {name: refusing_code(name, plan) for name in (*LAUNCHERS, *STORAGE_CLIENTS)}
        environment = with_start_up_hook(command, plan.folder, checks, users)
        environment["PYTHONPATH"] += os.pathsep + os.path.join(plan.folder, TRIAL_MARK)
        environment.setdefault("PYTHONHASHSEED", "0")
        if self.level != "view":
            os.makedirs(temporary := os.path.join(self.scratch, "tmp"), exist_ok=True)
            # Xet downloads with compiled code, which could not write into a cache that is not free.
            environment |= {"TMPDIR": temporary, "PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_DISABLE_XET": "1"}
        return {
            name: value for name, value in environment.items() if name not in _OF_THE_SERVER
        } | plan.tracker_switches

    @contextlib.contextmanager
    def _entered(
        self, plan: GuardPlan, command: list[str], environment: dict[str, str], cwd: str = os.curdir
    ) -> Iterator[Trial]:
        if self.level == "none":
            yield Trial(command, environment, plan=plan)
            return
        trial = Trial(command, {**environment, GUARD_VARIABLE: plan.to_json()}, StrayCheck(plan), plan=plan)
        if self.level == "python":
            yield trial
            return
        from .kernel import KernelGuard

        kernel = KernelGuard(plan, command, environment, cwd)
        trial.command, trial.descriptors = kernel.command, (kernel.descriptor,)
        with kernel.running():
            yield trial
        if kernel.failure:
            raise _KernelRefusedError(kernel.failure)

    def judge(self, plan: GuardPlan, log: str, failure: str | None) -> list[Refusal]:
        """Raises if the run failed after a refusal that no run has got past. Gives that run's refusals."""
        refusals = read_refusals(plan, log)
        new = [item for item in refusals if item not in self.refusals]
        if failure and new and may_explain_failure(plan, new, log):
            raise self.error(new, f"The command then failed, which may be our doing and no fault of its own: {failure}")
        self.refusals += new
        return refusals

    def error(self, refusals: list[Refusal], consequence: str) -> RunError:
        explanation = explain(refusals, self.level, self.why_no_view)
        if any(item.kind in ("launcher", "daemon") for item in refusals):
            return RunError(explanation)
        return RunError(f"{explanation} Leave that out of the command for this check. {consequence}")

    def sign(self, result: TrialsResult) -> None:
        result.guard, result.start_ups = self.level, self.start_ups
        if self.refusals:
            result.notes.append(f"{explain(self.refusals, self.level, self.why_no_view)} The command went on.")


class _KernelRefusedError(RunError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The command was not started, because the kernel could not guard it: {reason}.")
        self.reason = reason


def remove_changes(*folders: str) -> None:
    """The kernel leaves folders there that even their owner may not list."""
    for folder in folders:
        if os.name == "posix":
            remove_tree(folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)
