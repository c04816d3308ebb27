"""Tries the fixes of a user's resume command."""

import os
from collections.abc import Callable, Mapping, Sequence

from ..core.results import Comparison, Trial
from ..core.secrets import hide_secrets, without_secrets
from ..core.strategies import select
from ..diagnose.compare.advice import best_edit, helps, reconcile
from ..diagnose.compare.evidence import Evidence
from ..diagnose.compare.extra import against_fresh
from ..diagnose.compare.judge import judge
from ..diagnose.compare.tolerance import tolerance
from ..diagnose.compare.trials import Measured, measure_command
from ..diagnose.processes import node_host_peak
from ..fixes.empty_cache import EmptyCache
from ..fixes.expandable_segments import SETTING, ExpandableSegments, allocator_settings
from ..fixes.fix import Fix
from ..fixes.late_placement import LatePlacement
from ..fixes.release import Release
from ..fixes.run import Run, RunExpandable
from ..fixes.source.script import Script
from ..fixes.table import FIXES, RESUME_FIXES
from ..launch import recorded
from ..launch.commands import as_command
from ..recording.events import Step
from .command_runs import CommandRuns, process_of
from .compare_commands import compare_commands
from .proposals import Proposal, propose, script_of, working_folder
from .reruns import Reruns


def compare_and_fix(
    runs: CommandRuns,
    fresh: str | Sequence[str],
    resume: str | Sequence[str],
    chosen: list[str],
    on_diagnosis: Callable[[Comparison], None] | None = None,
) -> Comparison:
    fresh_words, resume_words = as_command(fresh), as_command(resume)
    known = [fix.name for fix in RESUME_FIXES]
    fixes = [FIXES[name] for name in select(chosen, known, known, always=[])]
    runs.expected = 2 + len(fixes)
    evidence, written = compare_commands(runs, fresh_words, resume_words)
    as_written = against_fresh(evidence.resumes[0], evidence.fresh)
    can_compare = evidence.fresh.trial.status == "ok" and as_written.status != "failed" and not evidence.not_comparable
    if not can_compare or (as_written.removes_extra and not chosen):
        return reconcile(judge(evidence))
    if on_diagnosis:
        on_diagnosis(without_secrets(reconcile(judge(evidence))))

    script = script_of(evidence.resumes[0].process, evidence.fresh.process)
    proposals = in_order_of_effort([_proposal(fix, script, resume_words, evidence.device) for fix in fixes])
    _Trials(runs, resume_words, evidence, written).try_each(proposals, script, every_one=bool(chosen))
    result = judge(evidence)
    # Only an edit that needs nothing else, and that `patch` will take in the working folder.
    patches = {
        proposal.fix.name: proposal.patch.text
        for proposal in proposals
        if proposal.patch and not proposal.command and proposal.patch.folder == working_folder()
    }
    # With its secret left out it would not apply.
    patches = {name: text for name, text in patches.items() if hide_secrets(text) == text}
    if edit := best_edit(result, patches):
        result.patch = patches[edit.strategy]
    return reconcile(result)


def _proposal(fix: Fix, script: Script, resume: list[str], device: str) -> Proposal:
    if fix.needs_cuda and device != "cuda":
        return Proposal(fix, impossible="needs a CUDA GPU")
    return propose(fix, script, resume)


def in_order_of_effort(proposals: list[Proposal]) -> list[Proposal]:
    """A variable alone asks less than `run` with that variable, and either asks less than any edit."""

    def effort(proposal: Proposal) -> int:
        if type(proposal.fix) is Run:
            return 0
        if isinstance(proposal.fix, ExpandableSegments) and proposal.command and not proposal.patch:
            return 1
        return 2

    return sorted(proposals, key=effort)


def why_needless(
    proposal: Proposal, script: Script, tried: Mapping[str, Trial], written: Trial, fresh: Trial
) -> str | None:
    """Each trial costs a start-up of the user's trainer. This says why one cannot tell anything new, if so."""
    fix = proposal.fix
    for name, trial in tried.items():
        # Once a command has closed the gap, the smallest edit that does so is still worth knowing.
        is_edit = FIXES[name].command([]) is None
        if trial.removes_extra and (is_edit or proposal.command):
            return f"{name} closes the gap, and asks less"
    if isinstance(fix, ExpandableSegments | RunExpandable) and SETTING in (allocator_settings(os.environ) or ""):
        return "expandable segments are on already"
    if isinstance(fix, LatePlacement) and (run := tried.get(Run.name)) and not run.removes_extra:
        helping = [name for name, trial in tried.items() if trial.status == "ok" and helps(trial, written, fresh)]
        # Where a library loads, this is the only edit there is, so it is worth having even if it only helps.
        if Run.name not in helping or any(FIXES[name].command([]) is None for name in helping):
            return f"it does what {Run.name} does, which does not close the gap"
    if isinstance(fix, EmptyCache):
        if not any(load.is_to_gpu for load in script.loads):
            return "nothing is loaded to the GPU"
        released = tried.get(Release.name)
        if released and (released.status == "failed" or (released.extra_allocated_bytes or 0) > tolerance(fresh)):
            return f"an empty cache cannot help where {Release.name} does not"
    return None


class _Trials:
    def __init__(self, runs: CommandRuns, resume: list[str], evidence: Evidence, written: recorded.Run) -> None:
        self._runs, self._resume, self._evidence = runs, resume, evidence
        self._edited: dict[Fix, dict[str, bytes]] = {}
        # Losses are compared with those of the run that has this fix, and at first with the unchanged run's.
        self._reference: Fix | None = None
        self._has_losses = bool(evidence.resumes[0].process.all(Step))
        self._reruns = self._reruns_against(written)

    def _reruns_against(self, reference: recorded.Run) -> Reruns:
        def start(fix: Fix | None) -> recorded.Run:
            if fix is None:
                return self._runs.resume(self._resume, self._reference)
            return self._runs.resume(self._resume, fix, self._edited[fix])

        return Reruns(reference, start, self._runs.steps, self._runs.limit)

    def try_each(self, proposals: list[Proposal], script: Script, every_one: bool) -> None:
        """Adds a row for each to the evidence."""
        evidence = self._evidence
        written = against_fresh(evidence.resumes[0], evidence.fresh)
        tried: dict[str, Trial] = {}

        def why_skipped(proposal: Proposal) -> str | None:
            if proposal.impossible or every_one:
                return proposal.impossible
            return why_needless(proposal, script, tried, written, evidence.fresh.trial)

        for number, proposal in enumerate(proposals):
            fix = proposal.fix
            self._runs.expected = self._runs.done + sum(not why_skipped(later) for later in proposals[number:])
            if reason := why_skipped(proposal):
                evidence.fixes.append(Measured(Trial(fix.name, "skipped", fix.summary, reason=reason)))
            else:
                evidence.fixes.append(self._try(proposal))
                tried[fix.name] = against_fresh(evidence.fixes[-1], evidence.fresh)
        evidence.notes += self._reruns.notes
        if not self._has_losses and any(trial.status == "ok" for trial in tried.values()):
            compared = f"those of {self._reference.name}" if self._reference else "nothing"
            evidence.notes.append(
                f"The resume command took no step, so the fixes' losses were compared with {compared}."
            )

    def _try(self, proposal: Proposal) -> Measured:
        fix = proposal.fix
        self._edited[fix] = proposal.edited
        rerun = self._reruns.with_fix(fix)
        if rerun.status == "ok" and isinstance(fix, Run) and not self._has_losses and self._reference is None:
            self._reference, self._reruns = fix, self._reruns_against(rerun.run)
        # An edit that broke the script is not shown, so that nobody applies it.
        code = proposal.code if rerun.status == "ok" else ""
        row = Trial(fix.name, rerun.status, fix.summary, code, rerun.reason, state_matches=rerun.same_losses)
        row.node_host_peak_bytes = node_host_peak(rerun.run.recording)
        return measure_command(row, process_of(rerun.run, self._evidence.resumes[0].process.rank))
