"""Tries the fixes of a user's resume command."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...analysis.processes import checkpoint_loads, device_of, last_retained, node_host_peak, noticeable_bytes
from ...analysis.run.killed import KILLED_WHILE_LOADING
from ...analysis.tolerance import tolerance
from ...base.results import Comparison, Trial
from ...base.secrets import LEFT_OUT, command_text, hide_in_command, hide_secrets, without_secrets
from ...base.strategies import select
from ...fixes.edits.files import NoEdit
from ...fixes.edits.patch import Patch, patch_of, rewritten
from ...fixes.edits.script import Script, ScriptLoad
from ...fixes.fix import Fix, Outcome
from ...fixes.table import FIXES, RESUME_FIXES
from ...launch import recorded
from ...recording.events import CallStack, OutOfMemory, Setup, Step
from ...recording.reader import Process
from ..reruns import Reruns
from .causes import against_fresh
from .command_runs import CommandRuns, process_of
from .commands import compare_commands, measurable_device
from .evidence import Evidence, Measured, forecast_from, measure_command
from .verdict import best_edit, helps, judge, reconcile


@dataclass
class Proposal:
    fix: Fix
    # What the user would type in place of the resume command.
    command: list[str] | None = None
    # The new contents of each file that it changes, by path.
    edited: dict[str, bytes] = field(default_factory=dict)
    patch: Patch | None = None
    # Why it cannot be tried.
    impossible: str | None = None

    def code(self, working_folder: str) -> str:
        """As the report shows it. `patch` skips the lines before a diff."""
        lines = [command_text(self.command)] if self.command else []
        text = self.patch.text if self.patch else ""
        if hide_secrets(text) != text or (self.command and hide_in_command(self.command) != self.command):
            lines.append(LEFT_OUT)
        if self.patch:
            if self.patch.folder != working_folder:
                lines.append(f"# Paths are relative to {self.patch.folder}")
            lines.append(self.patch.text)
        return "\n".join(lines)


def propose(fix: Fix, script: Script, resume: list[str], device: str) -> Proposal:
    if fix.needs_cuda and device != "cuda":
        return Proposal(fix, impossible="needs a CUDA GPU")
    proposal = Proposal(fix, fix.command(resume))
    try:
        if proposal.command is None and not script.loads:
            raise NoEdit("no call of torch.load or safetensors was seen to load the checkpoint")
        changes = fix.edit(script)
        if changes:
            edited = rewritten(changes)
            proposal.edited = {file.path: data for file, data in edited.items()}
            proposal.patch = patch_of(edited, script.working_folder)
    except NoEdit as reason:
        proposal.impossible = str(reason)
    return proposal


def script_of(resumed: Process, fresh: Process, working_folder: str) -> Script:
    """From the two unchanged runs. The fresh one shows where training begins if the other never got there."""
    backward = [stack for process in (fresh, resumed) for stack in process.all(CallStack) if stack.call == "backward"]
    loads = _loads_of(resumed)
    # Pretrained weights that both runs load are no part of the resume.
    common = {(load.stack.location, load.stack.path) for load in _loads_of(fresh)}
    own = [load for load in loads if (load.stack.location, load.stack.path) not in common]
    setup = fresh.last(Setup) or resumed.last(Setup)
    return Script(
        own or loads, backward[-1] if backward else None, working_folder, setup.environment if setup else None
    )


def _loads_of(process: Process) -> list[ScriptLoad]:
    stacks = [stack for stack in process.all(CallStack) if stack.call != "backward"]
    loads = []
    for event in checkpoint_loads(process):
        stack = next((item for item in stacks if (item.location, item.path) == (event.location, event.path)), None)
        if stack is None:
            continue
        load = ScriptLoad(stack, is_to_gpu=any(device != "cpu" for device in event.bytes))
        kept = last_retained(process, event)
        if kept and kept.bytes.get(device_of(process) or "", 0) >= noticeable_bytes(process):
            load.kept_bytes, load.holders = sum(kept.bytes.values()), kept.holders
        loads.append(load)
    # A load that itself ran out of memory has a stack, but no event.
    failure = process.last(OutOfMemory)
    is_unrecorded = stacks and not any(load.stack is stacks[-1] for load in loads)
    if failure and is_unrecorded and stacks[-1].location == failure.location:
        loads.append(ScriptLoad(stacks[-1], is_to_gpu=True))
    return loads


def compare_and_fix(
    runs: CommandRuns,
    fresh_words: list[str] | None,
    resume_words: list[str],
    chosen: list[str],
    on_diagnosis: Callable[[Comparison], None] | None = None,
) -> Comparison:
    known = [fix.name for fix in RESUME_FIXES]
    fixes = [FIXES[name] for name in select(chosen, known, known, always=[])]
    runs.expected = (2 if fresh_words else 1) + len(fixes)
    evidence, written = compare_commands(runs, fresh_words, resume_words)
    as_written = against_fresh(evidence.resumes[0], evidence.fresh)
    has_fresh = evidence.fresh.trial.status == "ok" or evidence.fresh.trial.is_forecast
    was_killed = any(item.code == KILLED_WHILE_LOADING for item in evidence.findings)
    can_compare = has_fresh and (as_written.status != "failed" or was_killed) and not evidence.not_comparable
    if not can_compare or (as_written.removes_extra and not chosen):
        return reconcile(judge(evidence))
    if on_diagnosis:
        on_diagnosis(without_secrets(reconcile(judge(evidence))))

    if was_killed and not chosen:
        # Any other would fill the host's memory again.
        fixes = [fix for fix in fixes if fix.saves_host_memory]
    script = script_of(evidence.resumes[0].process, evidence.fresh.process, runs.launcher.working_folder)
    proposals = in_order_of_effort([propose(fix, script, resume_words, evidence.device) for fix in fixes])
    _Trials(runs, resume_words, evidence, written).try_each(proposals, script, every_one=bool(chosen))
    result = judge(evidence)
    # Only an edit that needs nothing else, and that `patch` will take in the working folder.
    patches = {
        proposal.fix.name: proposal.patch.text
        for proposal in proposals
        if proposal.patch and not proposal.command and proposal.patch.folder == script.working_folder
    }
    # With its secret left out it would not apply.
    patches = {name: text for name, text in patches.items() if hide_secrets(text) == text}
    if edit := best_edit(result, patches):
        result.patch = patches[edit.strategy]
    return reconcile(result)


def in_order_of_effort(proposals: list[Proposal]) -> list[Proposal]:
    """A small change of the command asks less than any edit. The rest keep the table's order."""
    return sorted(proposals, key=lambda item: not (item.fix.asks_little and item.command and not item.patch))


def outcome_of(fix: Fix, trial: Trial, written: Trial, fresh: Trial) -> Outcome:
    return Outcome(
        fix,
        closes_gap=bool(trial.removes_extra),
        helps=trial.status == "ok" and helps(trial, written, fresh),
        leaves_tensors=trial.status == "failed"
        or (trial.extra_allocated_bytes or 0) - (trial.needed_later_bytes or 0) > tolerance(fresh),
    )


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
        tried: list[Outcome] = []

        def why_skipped(proposal: Proposal) -> str | None:
            if proposal.impossible or every_one:
                return proposal.impossible
            return proposal.fix.skip_reason(script, tried)

        for number, proposal in enumerate(proposals):
            fix = proposal.fix
            self._runs.expected = self._runs.done + sum(not why_skipped(later) for later in proposals[number:])
            if reason := why_skipped(proposal):
                evidence.fixes.append(Measured(Trial(fix.name, "skipped", fix.summary, reason=reason)))
            else:
                evidence.fixes.append(self._try(proposal))
                self._forecast_if_lacking(evidence.fixes[-1])
                trial = against_fresh(evidence.fixes[-1], evidence.fresh)
                tried.append(outcome_of(fix, trial, written, evidence.fresh.trial))
        evidence.notes += self._reruns.notes
        if not self._has_losses and any(row.trial.status == "ok" for row in evidence.fixes):
            compared = f"those of `{self._reference.name}`" if self._reference else "nothing"
            evidence.notes.append(
                f"The resume command took no step, so the fixes' losses were compared with {compared}."
            )

    def _forecast_if_lacking(self, fixed: Measured) -> None:
        """Where the resume command did not train, the first fix that does shows what a fresh start needs."""
        evidence = self._evidence
        if evidence.fresh.trial.status == "skipped" and fixed.trial.status == "ok":
            evidence.fresh, evidence.device = forecast_from(fixed.process), measurable_device(fixed.process)
            evidence.environment = fixed.process.setup.environment
            evidence.notes.append(f"The forecast is from the fix `{fixed.trial.strategy}`, the first that trained.")

    def _try(self, proposal: Proposal) -> Measured:
        fix = proposal.fix
        self._edited[fix] = proposal.edited
        rerun = self._reruns.with_fix(fix)
        if rerun.status == "ok" and fix.is_reference and not self._has_losses and self._reference is None:
            self._reference, self._reruns = fix, self._reruns_against(rerun.run)
        # An edit that broke the script is not shown, so that nobody applies it.
        code = proposal.code(self._runs.launcher.working_folder) if rerun.status == "ok" else ""
        row = Trial(fix.name, rerun.status, fix.summary, code, rerun.reason, state_matches=rerun.same_losses)
        row.node_host_peak_bytes = node_host_peak(rerun.run.recording)
        return measure_command(row, process_of(rerun.run, self._evidence.resumes[0].process.rank))
