"""Runs a user's fresh and resume commands, and gathers the evidence that the judge needs."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis import allocator
from ...analysis.advice import NO_STEP_ADVICE
from ...analysis.comparability import (
    loads_of_its_own,
    other_sign_of_resuming,
    outcome,
    restored_optimizer_at,
    why_not_comparable,
)
from ...analysis.config_diff import RunPair
from ...analysis.load_findings import Resume, load_findings
from ...analysis.memory_diff.forecast import left_over_at, resume_loads
from ...analysis.memory_diff.host import EXTRA_HOST_MEMORY, extra_host_memory, host_memory_of_loads
from ...analysis.memory_diff.subtraction import ledger_of, peaks_of
from ...analysis.need.crash import may_expand
from ...analysis.need.replayed import Forecast, search_notes
from ...analysis.processes import (
    by_machine,
    by_rank,
    checkpoint_loads,
    device_of,
    node_host_peak,
    noticeable_bytes,
    over_ranks,
    took_host_memory,
)
from ...analysis.run.killed import killed_while_loading
from ...analysis.saved_settings import settings_from_the_checkpoint
from ...analysis.tolerance import tolerance
from ...base.errors import RunError, UsageError
from ...base.findings import Finding, finding
from ...base.results import Trial
from ...base.secrets import command_text
from ...base.strategies import AS_WRITTEN, FRESH
from ...base.text import MIB, format_size, listing
from ...launch.recorded import Run
from ...recording.events import Fault, Load, OutOfMemory, Setup, StateLoad, Step
from ...recording.memory_events import TRAINING, TrainingConfig
from ...recording.reader import Process, Recording
from .causes import against_fresh, shares_against_fresh, with_later_need
from .command_runs import CommandRuns, process_of
from .evidence import Evidence, Measured, forecast_from, measure_command

_SAY_NOTHING_OF_A_FAILURE = ("checkpoint-retained", "load-peak", "step-on-device")
_MUST_EXIST = (
    "The checkpoint must exist already, since the resume command does not see what the fresh command saves. If it "
    "is missing, train and save once first."
)
_FORECAST_NOTE = (
    "The fresh start was not run. It is forecast from the resumed run's own allocations, without the load, so it "
    "cannot show what else the script does only on resuming. Add --fresh to measure that."
)
# How Python, checkpoint-doctor, frameworks and scripts' own checks say that a checkpoint is not there.
_SAYS_MISSING = re.compile(
    r"FileNotFoundError|does(n't| not) exist|\b(no|find)( \w+){0,2} checkpoint|(checkpoint|ckpt|\.pth?\b).*not found",
    re.IGNORECASE,
)
_WORTH_EXPANDING = 0.05
# Of all the copies but one.
_NOTICEABLE_BYTES = 128 * MIB


def compare_commands(runs: CommandRuns, fresh_words: list[str] | None, resume_words: list[str]) -> tuple[Evidence, Run]:
    """Also gives the run of the resume command. Without `fresh_words`, the fresh start is a forecast."""
    if any("{checkpoint}" in word for word in resume_words):
        raise UsageError(f"{{checkpoint}} is for check-resume. Put the checkpoint's own path there. {_MUST_EXIST}")
    # The resume command goes first, to learn which files must not change.
    written = runs.resume(resume_words, None)
    row = _row(runs, AS_WRITTEN, "resume", written)
    resumed = {rank: measure_command(row, process) for rank, process in by_rank(written.recording).items()}
    if fresh_words is None:
        baselines = _forecast_baselines(written, resumed, resume_words)
    else:
        baselines = _measured_baselines(runs.start(FRESH, fresh_words, None), runs, written, resumed, resume_words)
    findings = baselines.findings
    if killed := killed_while_loading(written.recording):
        findings.append(killed)
    if row.status == "failed" and all(item.code in _SAY_NOTHING_OF_A_FAILURE for item in findings):
        raise RunError(_resume_failed(row.reason))
    # The same checkpoint, as a note.
    on_host = {item.location for item in findings if item.code == EXTRA_HOST_MEMORY}
    findings = [item for item in findings if not (_is_retained(item, "info") and item.location in on_host)]

    rank = max(resumed, key=lambda rank: _claim(resumed[rank].process, baselines.by_rank[rank].process))
    fresh = baselines.by_rank[rank]
    findings += settings_from_the_checkpoint(fresh.process, resumed[rank].process)
    setup = fresh.process.last(Setup)
    evidence = Evidence(
        device=measurable_device(fresh.process if setup else resumed[rank].process),
        workload=command_text(resume_words),
        memory_limit_bytes=runs.limit,
        environment=setup.environment if setup else {},
        fresh=with_later_need(fresh, resumed[rank]),
        resumes=[resumed[rank]],
        not_comparable=why_not_comparable(fresh.process, resumed[rank].process),
        findings=findings,
        notes=baselines.notes,
    )
    evidence.notes += search_notes(resumed[rank].process, "every figure but nvidia-smi's")
    evidence.notes += _expandable_note(fresh.process)
    if len(resumed) > 1:
        evidence.notes.append(f"The figures are those of rank {rank}, where resuming adds the most.")
    return evidence, written


class _Baselines(NamedTuple):
    """The fresh start, and what the resumed run shows against it."""

    by_rank: dict[int, Measured]
    findings: list[Finding]
    notes: list[str]


def _measured_baselines(
    fresh: Run, runs: CommandRuns, written: Run, resumed: dict[int, Measured], resume_words: list[str]
) -> _Baselines:
    row = _row(runs, FRESH, "fresh", fresh)
    if places := restored_optimizer_at(fresh.recording):
        raise RunError(
            f"The fresh command restores optimizer state at {places[0]}, so it is not a fresh start. "
            "If it resumes by itself, point it at an empty folder, or leave --fresh out."
        )
    notes = node_notes(written.recording, fresh.recording)
    both_trained = row.status == "ok" and _trained(resumed)
    if both_trained and not loads_of_its_own(written.recording, fresh.recording):
        sign = other_sign_of_resuming(written.recording, fresh.recording)
        if sign is None:
            raise RunError(_did_not_resume(written, resume_words))
        notes.append(f"The resume command made no known call to load a checkpoint. It counts as resumed, since {sign}.")
    baselines = {rank: measure_command(row, process_of(fresh, rank)) for rank in resumed}
    pairs = [_resume(measured, baselines[rank]) for rank, measured in resumed.items()]
    findings = [*load_findings(pairs), *host_copies(written.recording, fresh.recording)]
    if both_trained:
        findings += over_ranks([(resume.pair.run.rank, extra_host_memory(resume.pair)) for resume in pairs])
    return _Baselines(baselines, findings, notes)


def _forecast_baselines(written: Run, resumed: dict[int, Measured], resume_words: list[str]) -> _Baselines:
    processes = [measured.process for measured in resumed.values()]
    if _trained(resumed) and not any(checkpoint_loads(process) or process.all(StateLoad) for process in processes):
        raise RunError(
            f"The resume command made no known call to load a checkpoint. Check its arguments: "
            f"{command_text(resume_words)}. If it reads the file in a way of its own, give --fresh too."
        )
    baselines = {rank: forecast_from(measured.process) for rank, measured in resumed.items()}
    pairs = [_resume(measured, baselines[rank]) for rank, measured in resumed.items()]
    # A forecast has the run's own set-up, so the run is judged by itself.
    findings = load_findings([dataclasses.replace(resume, pair=RunPair(resume.pair.run)) for resume in pairs])
    if _trained(resumed):
        left_over = {location for process in processes for location in left_over_at(process)}
        findings = [
            _as_shared(item) if _is_retained(item, "warning") and item.location not in left_over else item
            for item in findings
        ]
        findings += over_ranks([(one.rank, host_memory_of_loads(one, resume_loads(one))) for one in processes])
    notes, has_counted = [_FORECAST_NOTE], any(setup.steps_done_before for one in processes for setup in one.all(Setup))
    if _trained(resumed) and not restored_optimizer_at(written.recording) and not has_counted:
        files = dict.fromkeys(load.path or f"a file at {load.location}" for load in _loads(written))
        notes.insert(
            0, f"It loaded {listing(files, 3) or 'weights'}, and no optimizer state. Check that this is the checkpoint."
        )
    return _Baselines(baselines, [*findings, *host_copies(written.recording, None)], notes)


def _expandable_note(fresh: Process) -> list[str]:
    """A real fresh start may do other work first, such as an evaluation, and get a better layout by that."""
    run = fresh.replay if isinstance(fresh, Forecast) and may_expand(fresh) else None
    if run is None:
        return []
    needed = allocator.find_need(allocator.with_expandable_segments(run.requests)).needed_bytes
    if needed > (1 - _WORTH_EXPANDING) * run.need.needed_bytes:
        return []
    return [
        f"Even without the load, {format_size(run.need.needed_bytes - needed)} of the forecast is the allocator's "
        "layout, which a real fresh start may not share. If run is not enough, try run --expandable-segments: it is "
        f"forecast to need {format_size(needed)}."
    ]


def _trained(ranks: dict[int, Measured]) -> bool:
    return all(measured.trial.status == "ok" for measured in ranks.values())


def _is_retained(item: Finding, severity: str) -> bool:
    return item.code == "checkpoint-retained" and item.severity == severity


def _as_shared(item: Finding) -> Finding:
    reason = "It is taken for pretrained weights, or for state in use, which a fresh start has too. --fresh can tell."
    return dataclasses.replace(item, severity="info", message=f"{item.message} {reason}")


def _resume(measured: Measured, fresh: Measured) -> Resume:
    """One rank against the same rank of the fresh run, or by itself where that has nothing to subtract."""
    process, baseline = measured.process, fresh.process
    can_subtract = baseline.rank == process.rank and ledger_of(baseline, TRAINING) and baseline.last(TrainingConfig)
    if fresh.trial.status != "ok" or not can_subtract:
        return Resume(RunPair(process), tries_edits=True, is_declared=True)
    trial = against_fresh(measured, fresh)
    has_gap = not trial.removes_extra or (trial.extra_reserved_bytes or 0) > tolerance(fresh.trial)
    shares = shares_against_fresh(measured, fresh)
    return Resume(RunPair(process, baseline), shares, has_gap, tries_edits=True, is_declared=True)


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
    """Raises where the command did not train, unless it lacked memory, or is a resume that died once it loaded."""
    status, reason = outcome(run.recording, run.failure, runs.steps, runs.limit)
    has_loaded = _loads(run) or killed_while_loading(run.recording)
    is_comparable = which == "resume" and run.failure and has_loaded and not run.recording.last(Fault)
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


def measurable_device(process: Process) -> str:
    # A load can fill the GPU before any step has shown which device trains.
    has_reserved = any(failure.reserved_bytes is not None for failure in process.all(OutOfMemory))
    device = (device_of(process) or ("cuda" if has_reserved else "cpu")).partition(":")[0]
    if device not in ("cpu", "cuda"):
        raise RunError(f"The script trains on {device}, whose memory cannot be measured. Only CUDA and the CPU can.")
    return device


def host_copies(resumed: Recording, fresh: Recording | None) -> Iterator[Finding]:
    in_fresh = _copies_by_file(fresh) if fresh else {}
    for path, copies in _copies_by_file(by_machine(resumed)[0]).items():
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
        for load in checkpoint_loads(process):
            if load.path and took_host_memory(process, load, load.bytes.get("cpu", 0)):
                copies.setdefault(load.path, {})[rank] = load
    return copies


def node_notes(resumed: Recording, fresh: Recording) -> list[str]:
    ranks, peak, fresh_peak = len(by_rank(by_machine(resumed)[0])), node_host_peak(resumed), node_host_peak(fresh)
    if ranks < 2 or not peak or not fresh_peak:
        return []
    return [
        f"The host peaks of this node's {ranks} ranks add up to {format_size(peak)} when resumed, and to "
        f"{format_size(fresh_peak)} when fresh."
    ]
