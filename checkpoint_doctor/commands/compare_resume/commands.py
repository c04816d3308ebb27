"""Runs a user's fresh and resume commands, and gathers the evidence that the judge needs."""

import re
from collections.abc import Iterator

from ...analysis.comparability import (
    loads_of_its_own,
    other_sign_of_resuming,
    outcome,
    restored_optimizer_at,
    why_not_comparable,
)
from ...analysis.config_diff import RunPair
from ...analysis.load_findings import Resume, load_findings
from ...analysis.memory_diff.subtraction import ledger_of, peaks_of
from ...analysis.processes import by_rank, checkpoint_loads, device_of, node_host_peak, noticeable_bytes
from ...analysis.run.verdict import NO_STEP_ADVICE
from ...analysis.tolerance import tolerance
from ...base.errors import RunError
from ...base.findings import Finding, finding
from ...base.results import Trial
from ...base.secrets import command_text
from ...base.strategies import AS_WRITTEN, FRESH
from ...base.text import MIB, format_size, listing
from ...launch.recorded import Run
from ...recording.events import Fault, Load, Setup, Step
from ...recording.memory_events import TRAINING, LoadHost, TrainingConfig
from ...recording.reader import Process, Recording
from .causes import against_fresh, shares_against_fresh
from .command_runs import CommandRuns, process_of
from .evidence import Evidence, measure_command

_SAY_NOTHING_OF_A_FAILURE = ("checkpoint-retained", "load-peak", "step-on-device")
_MUST_EXIST = (
    "The checkpoint must exist already, since the resume command does not see what the fresh command saves. If it "
    "is missing, train and save once first."
)
# How Python, checkpoint-doctor, frameworks and scripts' own checks say that a checkpoint is not there.
_SAYS_MISSING = re.compile(
    r"FileNotFoundError|does(n't| not) exist|\b(no|find)( \w+){0,2} checkpoint|(checkpoint|ckpt|\.pth?\b).*not found",
    re.IGNORECASE,
)
# Of all the copies but one.
_NOTICEABLE_BYTES = 128 * MIB


def compare_commands(runs: CommandRuns, fresh_words: list[str], resume_words: list[str]) -> tuple[Evidence, Run]:
    """Also gives the run of the resume command."""
    # The resume command goes first, to learn which files must not change.
    written = runs.resume(resume_words, None)
    written_row = _row(runs, AS_WRITTEN, "resume", written)
    fresh = runs.start(FRESH, fresh_words, None)
    fresh_row = _row(runs, FRESH, "fresh", fresh)
    if places := restored_optimizer_at(fresh.recording):
        raise RunError(
            f"The fresh command restores optimizer state at {places[0]}, so it is not a fresh start. "
            "If it resumes by itself, point it at an empty folder."
        )
    notes = node_notes(written.recording, fresh.recording)
    if written_row.status == fresh_row.status == "ok" and not loads_of_its_own(written.recording, fresh.recording):
        sign = other_sign_of_resuming(written.recording, fresh.recording)
        if sign is None:
            raise RunError(_did_not_resume(written, resume_words))
        notes.append(f"The resume command made no known call to load a checkpoint. It counts as resumed, since {sign}.")
    ranks, baselines = by_rank(written.recording), by_rank(fresh.recording)
    findings = load_findings([_resume(written_row, ranks[rank], fresh_row, baselines.get(rank)) for rank in ranks])
    if written_row.status == "failed" and all(item.code in _SAY_NOTHING_OF_A_FAILURE for item in findings):
        raise RunError(_resume_failed(written_row.reason))

    rank = max(ranks, key=lambda rank: _claim(ranks[rank], process_of(fresh, rank)))
    baseline, setup = process_of(fresh, rank), fresh.recording.last(Setup)
    evidence = Evidence(
        device=_measurable_device(baseline),
        workload=command_text(resume_words),
        memory_limit_bytes=runs.limit,
        environment=setup.environment if setup else {},
        fresh=measure_command(fresh_row, baseline),
        resumes=[measure_command(written_row, ranks[rank])],
        not_comparable=why_not_comparable(baseline, ranks[rank]),
        findings=[*findings, *host_copies(written.recording, fresh.recording)],
        notes=notes,
    )
    if len(ranks) > 1:
        evidence.notes.append(f"The figures are those of rank {rank}, where resuming adds the most.")
    return evidence, written


def _resume(row: Trial, process: Process, fresh_row: Trial, baseline: Process | None) -> Resume:
    """One rank against the same rank of the fresh run, or by itself where that has nothing to subtract."""
    if not (fresh_row.status == "ok" and baseline and ledger_of(baseline, TRAINING) and baseline.last(TrainingConfig)):
        return Resume(RunPair(process), tries_edits=True)
    measured, fresh = measure_command(row, process), measure_command(fresh_row, baseline)
    trial = against_fresh(measured, fresh)
    has_gap = not trial.removes_extra or (trial.extra_reserved_bytes or 0) > tolerance(fresh.trial)
    return Resume(RunPair(process, baseline), shares_against_fresh(measured, fresh), has_gap, tries_edits=True)


def _resume_failed(reason: str | None) -> str:
    message = f"The resume command failed: {reason}"
    return f"{message.rstrip('.')}. {_MUST_EXIST}" if _SAYS_MISSING.search(reason or "") else message


def _did_not_resume(written: Run, resume_words: list[str]) -> str:
    if files := dict.fromkeys(load.path or f"the load at {load.location}" for load in _loads(written)):
        return (
            "Nothing was resumed: the resume command loads only what the fresh command loads too "
            f"({listing(files, 3)}). {_MUST_EXIST} Check its path: {command_text(resume_words)}"
        )
    return (
        "The resume command never loaded a checkpoint, as far as can be seen: it opened no large file and has no "
        f"tensors that the fresh command lacks. {_MUST_EXIST} Check the command's arguments: "
        f"{command_text(resume_words)}"
    )


def _loads(run: Run) -> list[Load]:
    return [load for process in by_rank(run.recording).values() for load in checkpoint_loads(process)]


def _claim(resumed: Process, fresh: Process) -> tuple[int, bool]:
    """The rank with the highest is reported. Of ranks where resuming adds about the same, one that loaded."""
    extra = max(peaks_of(resumed).values(), default=0) - max(peaks_of(fresh).values(), default=0)
    return max(0, extra) // noticeable_bytes(fresh), bool(checkpoint_loads(resumed))


def _row(runs: CommandRuns, name: str, which: str, run: Run) -> Trial:
    """Raises where the command did not train, unless it lacked memory, or is a resume that raised after its load."""
    status, reason = outcome(run.recording, run.failure, runs.steps, runs.limit)
    is_comparable = which == "resume" and run.failure and _loads(run) and not run.recording.last(Fault)
    if status != "failed" or is_comparable:
        on_node = node_host_peak(run.recording)
        return Trial(name, status, f"your {which} command", reason=reason, node_host_peak_bytes=on_node)
    if run.failure or run.recording.last(Fault):
        raise RunError(_resume_failed(reason) if which == "resume" else f"The fresh command failed: {reason}")
    if run.recording.last(Step):
        raise RunError(f"The {which} command is too short to compare: {reason}. Let it train for longer.")
    finished = "A resumed run that has already reached its last step does that. " if which == "resume" else ""
    missing = f"{_MUST_EXIST} " if which == "resume" and not _loads(run) else ""
    raise RunError(f"The {which} command never took an optimizer step. {finished}{missing}{NO_STEP_ADVICE}")


def _measurable_device(process: Process) -> str:
    device = (device_of(process) or "cpu").partition(":")[0]
    if device not in ("cpu", "cuda"):
        raise RunError(f"The script trains on {device}, whose memory cannot be measured. Only CUDA and the CPU can.")
    return device


def host_copies(resumed: Recording, fresh: Recording) -> Iterator[Finding]:
    in_fresh = _copies_by_file(fresh)
    for path, copies in _copies_by_file(resumed).items():
        sizes = [load.bytes["cpu"] for load in copies.values()]
        if path in in_fresh or sum(sizes) - max(sizes) < _NOTICEABLE_BYTES:
            continue
        location = next(iter(copies.values())).location
        yield finding(
            "host-copies",
            f"{len(sizes)} ranks each read their own copy of the checkpoint into host memory, at {location}: "
            f"{format_size(sum(sizes))} on this node, and {format_size(max(sizes))} more with each further rank.",
            "Pass mmap=True, so that the ranks share the file's pages. Or use safe_resume(), which streams it.",
            sum(sizes),
            location,
        )


def _copies_by_file(recording: Recording) -> dict[str, dict[int, Load]]:
    """By path and then by rank, the loads whose tensors took memory of the process's own, as a mapping does not."""
    copies: dict[str, dict[int, Load]] = {}
    for rank, process in by_rank(recording).items():
        grown = {event.load: event.anonymous_bytes for event in process.all(LoadHost)}
        for load in checkpoint_loads(process):
            if load.path and 0 < load.bytes.get("cpu", 0) <= 2 * grown.get(load.number, 0):
                copies.setdefault(load.path, {})[rank] = load
    return copies


def node_notes(resumed: Recording, fresh: Recording) -> list[str]:
    ranks, peak, fresh_peak = len(by_rank(resumed)), node_host_peak(resumed), node_host_peak(fresh)
    if ranks < 2 or not peak or not fresh_peak:
        return []
    return [
        f"The host peaks of this node's {ranks} ranks add up to {format_size(peak)} when resumed, and to "
        f"{format_size(fresh_peak)} when fresh."
    ]
