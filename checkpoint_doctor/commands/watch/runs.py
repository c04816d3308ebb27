"""watch: run a command with the probe inside it, and again with each fix."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from ...analysis.advice import TRY_IT
from ...analysis.processes import Number, highest, is_on_gpu, settings_of, training_processes
from ...analysis.run.verdict import diagnose_run
from ...base.errors import UsageError
from ...base.results import Progress, Rank, RunReport, TriedFix, WatchReport
from ...base.secrets import hiding_secrets
from ...base.strategies import AS_WRITTEN
from ...base.text import parse_size
from ...checkpoints.storage.paths import temporary_folder
from ...fixes.fix import Fix
from ...fixes.table import suggested_by
from ...launch.commands import Launcher, as_command
from ...launch.guard.trials import Guard
from ...launch.nodes.agreement import Nodes
from ...launch.recorded import Run
from ...recording.plan import ProbePlan
from ..reruns import Rerun, Reruns
from .recordings import diagnose_job

_STEPS_FOR_FIXES = 30


@hiding_secrets
def watch(
    command: str | Sequence[str],
    *,
    steps: int | None = None,
    output: str | None = None,
    fingerprint: bool = False,
    snapshot: str | None = None,
    try_fixes: bool = False,
    timeout: float | None = None,
    memory_limit: str | int | None = None,
    allow_writes: bool = False,
    script_output: str = "terminal",
    progress: Progress | None = None,
) -> WatchReport:
    if (steps is not None and steps < 1) or (timeout is not None and timeout <= 0):
        raise UsageError("--steps and --timeout must be above zero.")
    words = as_command(command)
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):
        words = as_command(words[0])
    limit = None if memory_limit is None else parse_size(memory_limit)
    steps = steps or (_STEPS_FOR_FIXES if try_fixes else None)
    plan = ProbePlan(steps=steps, fingerprint=fingerprint, memory_limit=limit)
    with Nodes(words, is_real_run=not steps) as nodes, temporary_folder() as scratch:
        # A run that we cut short was never meant to be kept.
        guard = Guard.strongest(scratch, allow_writes) if steps else None
        if progress:
            progress(AS_WRITTEN, 0, 1)
        run = Launcher(scratch, timeout, guard, script_output, nodes=nodes).run(words, plan, output, snapshot)
        result = WatchReport(**vars(diagnose_job(run.recording)))
        if limit and not any(map(is_on_gpu, training_processes(run.recording))):
            result.notes.append("--memory-limit had no effect: it caps CUDA's allocator, and nothing trained on CUDA.")
        if snapshot:
            result.notes += _snapshot_notes(run)
        if try_fixes:
            launcher = Launcher(scratch, timeout, guard, nodes=nodes)

            def start(fix: Fix | None) -> Run:
                return launcher.run(words, dataclasses.replace(plan, fix=fix.name if fix else None))

            reruns = Reruns(run, start, min((rank.steps for rank in result.ranks), default=0), limit=None)
            suggested = _suggested(result, run)
            for number, fix in enumerate(suggested):
                if progress:
                    progress(fix.name, 1 + number, 1 + len(suggested))
                result.fixes.append(_tried(fix, result, reruns.with_fix(fix)))
            result.findings = [dataclasses.replace(item, fix=item.fix.removesuffix(TRY_IT)) for item in result.findings]
            result.notes += reruns.notes
            if not suggested:
                result.notes.append("No finding suggests a fix that can be applied from outside.")
        result.start_ups = 1
        if guard:
            guard.sign(result)
        nodes.sign(result)
    return result


def _snapshot_notes(run: Run) -> list[str]:
    notes = [f"Open {', '.join(run.snapshots)} in PyTorch's memory viewer."] if run.snapshots else []
    notes += [f"No snapshot was saved to {path}, because another file is there." for path in run.snapshots_refused]
    return notes or ["No snapshot was saved: that needs a run on CUDA, and not with cudaMallocAsync."]


def _suggested(result: RunReport, run: Run) -> list[Fix]:
    processes = training_processes(run.recording)
    fixes = dict.fromkeys(fix for item in result.findings for fix in suggested_by(item.code))
    return [fix for fix in fixes if any(fix.applies_to(settings_of(rank), is_on_gpu(rank)) for rank in processes)]


def _tried(fix: Fix, before: RunReport, rerun: Rerun) -> TriedFix:
    if rerun.status != "ok":
        return TriedFix(fix.name, fix.summary, "failed", rerun.reason)
    after = diagnose_run(rerun.run.recording)

    def change(figure: Callable[[Rank], Number | None]) -> Number | None:
        old, new = highest(map(figure, before.ranks)), highest(map(figure, after.ranks))
        return None if old is None or new is None else new - old

    return TriedFix(
        fix.name,
        fix.summary,
        "ok",
        allocated_change_bytes=change(lambda rank: rank.peak_allocated_bytes),
        reserved_change_bytes=change(lambda rank: rank.peak_reserved_bytes),
        step_seconds_change=change(lambda rank: rank.step_seconds),
    )
