"""The findings and verdict of one recording."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ...core.finding import Finding, by_importance, finding
from ...core.results import Rank, RunReport
from ...core.secrets import hide_in_command
from ...core.text import first_sentences, listing
from ...recording.contents import Process, Recording
from ...recording.events import (
    Ending,
    Fault,
    OutOfMemory,
    Setup,
)
from ..growth import findings as growth_findings
from ..growth.trends import ENOUGH_STEPS
from ..processes import node_host_peak, training_processes
from . import evaluation_findings, need, peak_sentences, resume_findings, training_findings
from .summary import measured_figures, summarise

Check = Callable[[Process, Rank], Iterator[Finding]]
CHECKS: list[Check] = [
    *resume_findings.CHECKS,
    *growth_findings.CHECKS,
    *training_findings.CHECKS,
    *evaluation_findings.CHECKS,
    *need.CHECKS,
]
NO_STEP_ADVICE = (
    "Check that the command trains with a torch.optim.Optimizer, under Python 3.10 or newer, and not with -I, -E or "
    "-S, or inside a container or on another machine."
)


def findings_of(recording: Recording, checks: Sequence[Check]) -> list[Finding]:
    processes = training_processes(recording)
    return by_importance(_by_rank(processes, [measured_figures(process) for process in processes], checks))


def _by_rank(processes: list[Process], ranks: list[Rank], checks: Sequence[Check]) -> list[Finding]:
    """What several ranks share is said once."""
    merged: dict[tuple[object, ...], tuple[Finding, list[int]]] = {}
    for process, rank in zip(processes, ranks, strict=True):
        for item in (item for check in checks for item in check(process, rank)):
            merged.setdefault((item.code, item.severity, item.location, item.holder), (item, []))[1].append(rank.rank)
    every = {rank.rank for rank in ranks}
    return [
        item
        if set(on) == every
        else dataclasses.replace(item, message=f"{item.message} (On rank {listing(sorted(set(on)), 8)}.)")
        for item, on in merged.values()
    ]


def diagnose_run(recording: Recording) -> RunReport:
    processes = training_processes(recording)
    ranks = [summarise(process) for process in processes]
    ending, setup = recording.ending or Ending(status=None), recording.last(Setup)
    status = ending.status
    result = RunReport(
        script=hide_in_command(recording.header.command),
        ranks=ranks,
        node_host_peak_bytes=node_host_peak(recording),
        exit_status=128 - status if status and status < 0 else status,
        stopped_because=ending.stopped_because,
        environment=dict(setup.environment) if setup else {},
    )
    findings = [*_by_rank(processes, ranks, CHECKS), *training_findings.rank_imbalance(ranks)]
    if setup and ranks and ranks[0].batch_size:
        result.global_batch_size = _global_batch(ranks, setup.world_size)
    if fault := recording.last(Fault):
        findings.append(
            finding(
                "nothing-recorded",
                f"The probe failed, so the rest of the run is missing: {fault.message}",
                "Please report this, with the recording.",
            )
        )
    elif not any(rank.steps for rank in ranks) and not recording.last(OutOfMemory):
        findings.append(finding("nothing-recorded", "No optimizer step was seen.", NO_STEP_ADVICE))
    result.findings = by_importance(findings)
    result.notes = _notes(ranks) + peak_sentences.limits_of_the_measurement(processes, ranks)
    result.verdict = _verdict(result, recording)
    return result


def _global_batch(ranks: list[Rank], world_size: int) -> int:
    """Ranks on other machines are taken to be like these."""
    sizes = {rank.rank: rank.batch_size or 0 for rank in ranks}
    return sum(sizes.values()) * max(world_size, len(sizes)) // len(sizes)


def _notes(ranks: list[Rank]) -> list[str]:
    notes = []
    if any(rank.device == "cpu" for rank in ranks):
        notes.append("Measured on the CPU: sizes are tensor bytes, without an operator's own scratch space.")
    if unknown := {rank.device for rank in ranks if rank.device and not rank.device.startswith(("cpu", "cuda"))}:
        notes.append(f"Peaks on {listing(sorted(unknown))} cannot be measured.")
    if 0 < max((rank.steps for rank in ranks), default=0) < ENOUGH_STEPS:
        notes.append(f"Growth needs at least {ENOUGH_STEPS} steps to judge.")
    return notes


def _verdict(result: RunReport, recording: Recording) -> str:
    sentences = []
    if recording.ending and (name := recording.ending.signal):
        sentences.append(
            f"The script was killed by {name}."
            + (" Linux does that when host memory runs out." if name == "SIGKILL" else "")
        )
    elif result.exit_status:
        sentences.append(f"The script failed with status {result.exit_status}.")
    elif not recording.ending:
        sentences.append("The recording has no end: the run was killed, or is still going.")
    elif result.timed_out:
        sentences.append(f"The script was stopped: {result.stopped_because}.")
    serious = [item for item in result.findings if item.severity != "info"]
    undecided = any(item.code == "memory-growth" for item in result.findings)
    processes = training_processes(recording)
    not_seen = []
    if serious:
        sentences.append(f"{first_sentences(serious[0].message)}.")
    elif undecided:
        sentences.append("Something grows, but too slowly or too briefly to call it a leak.")
    elif not sentences:
        sentences.append("No problem found.")
        not_seen = peak_sentences.not_seen(recording, processes, result.ranks)
    return " ".join([*sentences, *peak_sentences.highest_point(processes, result.ranks), *not_seen])
