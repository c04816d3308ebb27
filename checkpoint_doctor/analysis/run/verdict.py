"""The findings and verdict of one recording."""

import statistics
from collections.abc import Callable, Iterable, Iterator

from ...base.findings import SEVERITY_ORDER, Finding, by_importance, finding, other_losses
from ...base.results import Rank, RunReport
from ...base.secrets import hide_in_command
from ...base.text import MIB, capitalised, counted, first_sentences, format_size, listing
from ...recording.events import Census, Ending, Exit, Fault, Setup, Split, Step
from ...recording.memory_events import EvaluationBatches, Garbage
from ...recording.reader import Process, Recording
from ..advice import NO_STEP_ADVICE
from ..config_diff import RunPair
from ..growth import findings as growth_findings
from ..growth.held import largest_holder
from ..growth.trends import ENOUGH_STEPS
from ..load_findings import Resume, load_findings
from ..need.replayed import search_notes, without_searches
from ..processes import checkpoint_loads, node_host_peak, noticeable_bytes, over_ranks, training_processes
from . import evaluation_findings, need, training_findings
from .killed import killed_while_loading
from .summary import summarise
from .training_findings import phase_name

Check = Callable[[Process, Rank], Iterator[Finding]]
CHECKS: list[Check] = [
    *growth_findings.CHECKS,
    *training_findings.CHECKS,
    *evaluation_findings.CHECKS,
    *need.CHECKS,
]
_END_A_RUN = ("out-of-memory", "keys-unmatched", "groups-differ")
_STATE_LOST = "state-lost"
_STANDS_OUT = 1.25


def diagnose_run(recording: Recording) -> RunReport:
    recording = without_searches(recording)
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
    by_rank = [(rank.rank, _checked(process, rank)) for process, rank in zip(processes, ranks, strict=True)]
    findings = load_findings([Resume(RunPair(process)) for process in processes])
    findings += [*over_ranks(by_rank), *training_findings.rank_imbalance(ranks)]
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
    elif killed := killed_while_loading(recording):
        findings.append(killed)
    elif not any(rank.steps for rank in ranks) and not any(item.code in _END_A_RUN for item in findings):
        advice = "Mend the script's own error first." if status else NO_STEP_ADVICE
        findings.append(finding("nothing-recorded", "No optimizer step was seen.", advice))
    # Lost state spoils the run, while a memory finding only makes it larger.
    result.findings = sorted(
        by_importance(findings), key=lambda item: (-SEVERITY_ORDER[item.severity], item.code != _STATE_LOST)
    )
    result.notes = _notes(ranks) + limits_of_the_measurement(processes, ranks)
    result.notes += [note for process in processes[:1] for note in search_notes(process, "the peaks and the need")]
    result.verdict = _verdict(result, recording)
    return result


def _checked(process: Process, rank: Rank) -> Iterable[Finding]:
    return [item for check in CHECKS for item in check(process, rank)]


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
        lost = [item for item in serious if item.code == _STATE_LOST][:1]
        other = [item for item in serious if item.code != _STATE_LOST][:1]
        for item in (item for item in serious if item in lost + other):
            sentences += [f"{first_sentences(item.message)}.", *other_losses(item, serious)]
    elif undecided:
        sentences.append("Something grows, but too slowly or too briefly to call it a leak.")
    elif not sentences:
        sentences.append("No problem found.")
        not_seen = what_was_not_seen(recording, processes, result.ranks)
    return " ".join([*sentences, *highest_point(processes, result.ranks), *not_seen])


def highest_point(processes: list[Process], ranks: list[Rank]) -> list[str]:
    trained = [pair for pair in zip(processes, ranks, strict=True) if pair[1].peak_allocated_bytes is not None]
    if not trained:
        return []
    process, rank = max(trained, key=lambda pair: pair[1].highest_bytes or 0)
    sentences = []
    if (rank.highest_bytes or 0) > (rank.peak_allocated_bytes or 0) + noticeable_bytes(process):
        sentences.append(
            f"The run's highest point was {format_size(rank.highest_bytes)}, in {phase_name(rank.highest_phase)}."
        )
    process, rank = max(trained, key=lambda pair: pair[1].peak_allocated_bytes or 0)
    measured = f" ({rank.measured_steps:,} of them measured)" if rank.measured_steps < rank.steps else ""
    phase = phase_name(max(rank.phases, key=rank.phases.__getitem__, default=None))
    sentences.append(
        f"Over {counted(rank.steps, 'step')}{measured}, training peaked at "
        f"{format_size(rank.peak_allocated_bytes)} allocated, in {phase}."
    )
    if largest := largest_holder(process):
        sentences.append(f"{capitalised(largest.description)} held at least {largest.share:.0%} of that.")
    elif not rank.growth and not process.all(Garbage):
        sentences += _spike(process)
    sentences += [
        f"On {device} it peaked at {format_size(peaks['peak_allocated_bytes'])}."
        for device, peaks in rank.other_devices.items()
    ]
    return sentences


def _spike(process: Process) -> list[str]:
    """The first step is left out: it often differs, by a compiler or a search for the fastest kernel."""
    peaks = {step.step: step.peak_allocated_bytes for step in process.all(Step) if step.peak_allocated_bytes}
    at, usual = max(peaks, key=peaks.__getitem__, default=1), statistics.median_low(peaks.values() or [0])
    if at == 1 or peaks[at] < _STANDS_OUT * usual + MIB:
        return []
    location = next((split.peak_location for split in process.all(Split) if split.step == at), None)
    where = f", mostly at {location}" if location else ""
    return [f"That was in step {at:,}{where}; a usual step peaks at {format_size(usual)}."]


def what_was_not_seen(recording: Recording, processes: list[Process], ranks: list[Rank]) -> list[str]:
    """What "No problem found" does not cover."""
    missing = []
    if not any(map(checkpoint_loads, processes)):
        missing.append("a resume")
    evaluated = [rank.evaluation_peak_bytes for rank in ranks] + [each.last(EvaluationBatches) for each in processes]
    if not any(evaluated):
        missing.append("an evaluation")
    if (ending := recording.last(Exit)) and ending.stopped:
        missing.append(f"the steps after {ending.steps:,}")
    return [f"Not seen: {listing(missing)}."] if missing else []


def limits_of_the_measurement(processes: list[Process], ranks: list[Rank]) -> list[str]:
    notes = []
    if any(not census.search_complete for process in processes for census in process.all(Census)):
        notes.append("The script holds too many objects to search them all, so its longest containers were sampled.")
    rises = [step for process in processes for step in process.all(Step) if step.unmeasured_rise_bytes]
    if step := max(rises, key=lambda step: step.unmeasured_rise_bytes or 0, default=None):
        notes.append(
            f"Step {step.step:,} was not measured, and in it the process's resident memory rose "
            f"{format_size(step.unmeasured_rise_bytes)} above its earlier record."
        )
    for process, rank in zip(processes, ranks, strict=True):
        if rank.steps and rank.device != "cpu" and "cpu" in process.setup.devices:
            return [*notes, "A part of the model is on the host, where only the process's memory is measured."]
    return notes
