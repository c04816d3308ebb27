"""check-resume with the resume command alone: one run, which holds the checkpoint against the live objects."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from ...analysis.advice import NO_STEP_ADVICE, RUN_FIX
from ...analysis.arrivals import outcomes
from ...analysis.arrivals.outcomes import file_name
from ...analysis.arrivals.rank import Arrivals
from ...analysis.arrivals.saved import COUNTER, COUNTER_NAME, OTHER, Part
from ...analysis.checkpoint.inspection import inspect_checkpoint
from ...analysis.load_misfits import is_explained, misfit_findings
from ...analysis.processes import over_ranks
from ...analysis.values import number_of
from ...base.errors import CheckpointError, RunError
from ...base.findings import Finding, by_importance, finding
from ...base.results import ResumeCheck, SavedPart
from ...base.text import first_sentences, listing, quoted
from ...launch.recorded import Run
from ...recording.events import Load, StateLoad
from ...recording.places import short_path
from ...recording.reader import Process
from ...recording.resume_events import LiveState, LoadFailed, Misfit
from ...recording.state_events import GENERATOR, OPTIMIZER, Raised
from .failures import SEE_THE_ERROR, failure_finding, failure_of
from .losses import lost_over_ranks

_NOT_EXACT = "One run cannot show that the resume is exact: add --fresh for that."
_FLAG = re.compile(r"\d+\.(\w+=(?:True|False))")


def judge_alone(run: Run) -> ResumeCheck:
    """Raises RunError if the run shows nothing of a resume."""
    failure = failure_of(run)
    if failure and any(map(_finds_no_file, run.recording.processes)):
        raise RunError(f"The resume command failed: {failure}")
    every = sorted(run.recording.processes, key=lambda item: item.rank)
    processes = [item for item in every if item.all(LiveState)]
    processes = processes or [item for item in every if Load in item.events or Misfit in item.events]
    ranks = [Arrivals(process, processes) for process in processes]
    result = ResumeCheck(findings=over_ranks([(process.rank, misfit_findings(process)) for process in processes]))
    files = [file for rank in ranks for file in rank.evidence.checkpoint]
    result.saved_files = list(dict.fromkeys(map(file_name, files)))
    if not any(rank.evidence.at_update for rank in ranks):
        return _without_a_step(result, run, failure)
    if not result.findings and (ranks[0].looks_pretrained or not (files or any(rank.lost for rank in ranks))):
        return _without_a_checkpoint(run, ranks[0])
    _gather(result, ranks)
    if failure and not any(item.code == "groups-differ" for item in result.findings):
        _note_failure(result, run, failure, ranks[0])
    result.findings = by_importance(result.findings)
    result.exact = False if any(item.severity == "error" for item in result.findings) else None
    result.verdict = _verdict(result, ranks[0])
    result.notes.append(_full_check(run))
    return result


def _finds_no_file(process: Process) -> bool:
    failed, raised = process.last(LoadFailed), process.last(Raised)
    return bool(failed and raised and failed.raised == "FileNotFoundError" and raised.location == failed.location)


def _full_check(run: Run) -> str:
    where = ", on one node" if run.recording.node else ""
    return (
        "Only the full check can tell whether the save holds all that training needs and the right values, and whether "
        f"the batches and the random numbers go on as they would have. It needs a --fresh command that saves{where}."
    )


# A run that shows its first step.


def _gather(result: ResumeCheck, ranks: list[Arrivals]) -> None:
    result.lost = lost_over_ranks({rank.rank: [item.as_lost() for item in rank.lost] for rank in ranks})
    result.findings += over_ranks([(rank.rank, list(_findings(rank, result.findings))) for rank in ranks], by_fix=True)
    first = ranks[0]
    parts: dict[tuple[str | None, str], SavedPart] = {}
    for part in (part for rank in ranks for part in _parts(rank)):
        known = parts.setdefault((part.file, part.name), part)
        parts[part.file, part.name] = max(known, part, key=lambda item: outcomes.FATES.index(item.fate))
    result.parts = list(parts.values())
    result.compared = list(dict.fromkeys(item.name for item in first.outcomes if item.fate != outcomes.NOT_COMPARED))
    counts = (number_of(part.value("step")) for part in first.evidence.saved(OPTIMIZER))
    result.saved_at_step = next((int(count) for count in counts if count), None)
    result.notes += dict.fromkeys(note for rank in ranks for note in _notes(rank))


def _findings(rank: Arrivals, misfits: list[Finding]) -> Iterator[Finding]:
    serious = [item for item in rank.outcomes if item.cause or item.is_suspect]
    yield from (item.finding() for item in serious if not is_explained(item, misfits))
    for live in rank.afresh:
        if live.is_average and live.first.digest == "0" and rank.is_resume:
            message = (
                f"`{live.name}` counts from 0 again: training changes it, and it did not come from the checkpoint."
            )
            fix = f"If the average's decay depends on it, save `{live.name}`, and set it again when resuming."
            yield dataclasses.replace(finding("state-lost", message, fix, holder=live.name), severity="warning")


def _parts(rank: Arrivals) -> Iterator[SavedPart]:
    for part in rank.evidence.checkpoint_parts:
        if part.role != OTHER and not _is_empty_count(part):
            worst = rank.fate_of(part)
            yield SavedPart(part.key, part.file.path and short_path(part.file.path), worst.fate, worst.name or None)


def _is_empty_count(part: Part) -> bool:
    """Any number of things are 0."""
    return part.role == COUNTER and part.values[0].value.digest == "0"


def _notes(rank: Arrivals) -> list[str]:
    evidence = rank.evidence
    notes = [
        f"{item.message} {item.fix}" for item in rank.outcomes if item.message and not (item.cause or item.is_suspect)
    ]
    if names := [live.name for live in rank.afresh if live.holder.role == GENERATOR]:
        notes.append(
            f"Training draws from {quoted(names)}, and the checkpoint holds no generator. Unless the script seeds "
            "them anew as it goes, the resumed run gets other random numbers."
        )
    if names := [live.name for live in rank.afresh if live.holder.role != GENERATOR]:
        notes.append(f"Training changes these too, and they did not come from the checkpoint: {quoted(names, 8)}.")
    counts = [part for part in evidence.saved(COUNTER) if not _is_empty_count(part)]
    if rank.lost and counts and all(rank.fate_of(part).fate == outcomes.NOT_FOUND for part in counts):
        saved = listing(f"`{part.key}` ({part.values[0].value.digest})" for part in counts)
        notes.append(
            f"No count of the script's was seen to go on from the saved {saved}, so its progress may be lost too."
        )
    if names := [item.name for item in rank.outcomes if item.fate == outcomes.NOT_COMPARED and not item.message]:
        shown = quoted(names, 8)
        notes.append(
            f"Not compared with the file, as what is sharded, converted or already updated cannot be: {shown}."
        )
    others = [
        file for file in evidence.files if id(file) not in map(id, evidence.checkpoint) and rank.has_weights(file)
    ]
    if others:
        notes.append(f"Loaded too, and not taken for the checkpoint: {listing(dict.fromkeys(map(file_name, others)))}.")
    if rank.lost and not rank.is_resume:
        notes.append("If what it loads is only pretrained weights, then the command did not find its checkpoint.")
    return notes


def _note_failure(result: ResumeCheck, run: Run, failure: str, rank: Arrivals | None) -> None:
    if run.ending.status is None or (rank and rank.evidence.steps):
        result.notes.append(f"The resume command did not finish its first steps: {failure}")
        return
    fix = SEE_THE_ERROR
    flags = dict.fromkeys(match[1] for match in map(_FLAG.fullmatch, rank.evidence.loaded_at if rank else ()) if match)
    if result.lost:
        fix = f"Put `{result.lost[0].name}` right first. {fix}"
    elif flags:
        fix = f"The load gave the optimizer the saved {listing(flags)}, in place of the script's own. {fix}"
    elif run.ending.signal == "SIGKILL":
        fix = RUN_FIX
    result.findings.append(failure_finding(run, fix))


def _verdict(result: ResumeCheck, rank: Arrivals) -> str:
    if result.lost:
        return f"The resume loses state: {quoted(item.name for item in result.lost)}."
    if result.findings:
        first = f"{first_sentences(result.findings[0].message)}."
        return first if result.exact is False else f"{first} {_NOT_EXACT}"
    parts = [part for part in rank.evidence.checkpoint_parts if part.role != COUNTER]
    reached = [item.name for item in rank.outcomes if item.fate == outcomes.REACHED and item.part in parts]
    sentences = [f"No loss of state was seen{f': the checkpoint reaches {quoted(reached, 8)}' if reached else ''}."]
    if changed := [item.name for item in rank.outcomes if item.fate == outcomes.CHANGED]:
        sentences.append(f"Changed after the load: {quoted(changed)}.")
    return " ".join([*sentences, _NOT_EXACT])


# A run that does not.


def _without_a_checkpoint(run: Run, rank: Arrivals) -> ResumeCheck:
    evidence = rank.evidence
    if evidence.loaded_at and not any(map(rank.has_weights, evidence.files)):
        raise RunError(
            f"The resume command loads state at {evidence.process.all(StateLoad)[-1].location}, but by none of "
            'torch.load, safetensors, torch.distributed.checkpoint or pickle.load. Add --fresh "COMMAND" to check it.'
        )
    verdict = "The resume command trains without a checkpoint."
    others = listing(dict.fromkeys(file_name(file) for file in evidence.files if rank.has_weights(file)))
    seen, fix = "It reads none.", "Check its arguments, and that the checkpoint is where it looks."
    if rank.looks_pretrained:
        verdict = "The resume command restores only a part of the model, and no optimizer."
        new = next(live.name for live in evidence.trained if not evidence.sources[live])
        seen = f"It loads {others} as it would pretrained weights, and others such as `{new}` begin anew."
    elif others:
        seen = f"What it loads is pretrained, or is not what it trains: {others}."
    faults = []
    if failed := run.recording.last(LoadFailed):
        seen += f" Its load of {short_path(failed.path)} at {failed.location} raised {failed.raised}, and it went on."
        faults = _file_faults(failed)
    found = finding("state-lost", f"{verdict} {seen}", fix, None, failed.location if failed else None)
    return ResumeCheck(verdict=verdict, findings=[found, *faults], exact=False)


def _without_a_step(result: ResumeCheck, run: Run, failure: str | None) -> ResumeCheck:
    loads = [load for load in run.recording.all(Load) if load.is_checkpoint]
    failed = run.recording.last(LoadFailed)
    is_unread = failed and not any(load.path == failed.path for load in loads)
    result.saved_files = list(dict.fromkeys(short_path(load.path) for load in loads if load.path))
    result.findings += _file_faults(failed) if failed and is_unread else []
    if not result.findings and (not loads or run.ending.status is None):
        raise RunError(
            f"The resume command failed: {failure}"
            if failure
            else f"The resume command loaded no checkpoint, and took no optimizer step. {NO_STEP_ADVICE}"
        )
    if failure:
        if not result.findings:
            _note_failure(result, run, failure, None)
        result.exact = False
        result.verdict = f"The resume fails. {first_sentences(result.findings[0].message)}."
        return result
    message = "The resume command loads its checkpoint, and ends without an optimizer step."
    fix = "Unless that run had finished, see how the first epoch or step is worked out from the saved count."
    state = run.recording.last(LiveState)
    values = [(holder.name, (holder.values or {}).get("")) for holder in (state.holders if state else ())]
    counts = [
        f"`{name}` is {value.digest}"
        for name, value in values
        if value and value.digest.isdecimal() and COUNTER_NAME.search(name)
    ]
    seen = f" As it ends, {listing(counts, 8)}." if counts else ""
    found = finding("resume-does-nothing", message + seen, fix, None, loads[-1].location if loads else None)
    result.findings.append(dataclasses.replace(found, severity="warning"))
    result.verdict, result.notes = message, [_full_check(run)]
    return result


def _file_faults(failed: LoadFailed) -> list[Finding]:
    """What `inspect` finds that keeps a file from being read. Those findings say whether `repair` mends it."""
    with contextlib.suppress(CheckpointError, OSError):
        found = inspect_checkpoint(failed.path).findings
        raises = f"The load of {short_path(failed.path)} at {failed.location} raises {failed.raised}."
        return [
            dataclasses.replace(item, severity="error", message=f"{raises} {item.message}", location=failed.location)
            for item in found
            if item.code == "truncated" or (item.code == "needs-unpickling" and failed.raised == "UnpicklingError")
        ]
    return []
