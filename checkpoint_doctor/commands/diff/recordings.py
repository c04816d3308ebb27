"""Why one recorded run needs more memory than another."""

import dataclasses
from collections.abc import Iterator

from ...analysis.config_diff import RunPair
from ...analysis.load_findings import change_findings
from ...analysis.memory_diff.shares import Peaks, Share, shares_between
from ...analysis.memory_diff.subtraction import ledger_of, peaks_of
from ...analysis.need.replayed import without_searches
from ...analysis.processes import (
    batch_shapes,
    by_rank,
    checkpoint_loads,
    most_common,
    noticeable_bytes,
    training_processes,
)
from ...analysis.run.summary import CATEGORIES
from ...analysis.run.training_findings import phase_name
from ...analysis.run.verdict import diagnose_run
from ...base.errors import UsageError
from ...base.findings import Finding, by_importance, finding
from ...base.results import Diff, Difference, Rank, RunReport
from ...base.secrets import hiding_secrets
from ...base.text import MIB, first_sentences, format_size
from ...checkpoints.storage.paths import PathLike, local_path
from ...recording.events import Setting, Setup, Step
from ...recording.memory_events import FIRST_STEP, OTHER, TRAINING
from ...recording.reader import Process, Recording, read_recording
from .divergence import find_divergence


def _settings(process: Process, rank: Rank) -> dict[str, Setting]:
    setup = process.setup
    shape = most_common(batch_shapes(process.all(Step)))
    facts: dict[str, Setting] = {
        "device": (rank.device or "").partition(":")[0],
        "world size": setup.world_size,
        "batch shape": list(shape) if shape else None,
        "accumulation": rank.accumulation,
    }
    return {**setup.environment, **facts, **setup.settings}


def _fullest(recording: Recording, report: RunReport) -> tuple[Process, Rank]:
    stepped = [pair for pair in zip(training_processes(recording), report.ranks, strict=True) if pair[1].steps]
    if not stepped:
        raise UsageError(
            f"{recording.path} has no optimizer step, so there is nothing to compare. ckpt-doctor report shows "
            "what it has."
        )
    return max(stepped, key=lambda pair: pair[1].peak_allocated_bytes or 0)


def diagnose_pair(first: Recording, second: Recording) -> Diff:
    first, second = without_searches(first), without_searches(second)
    reports = [diagnose_run(first), diagnose_run(second)]
    (process_a, a), (process_b, b) = _fullest(first, reports[0]), _fullest(second, reports[1])
    settings_a, settings_b = _settings(process_a, a), _settings(process_b, b)
    result = Diff(
        paths=[first.path, second.path],
        runs=[a, b],
        differences=[
            Difference(name, settings_a.get(name), settings_b.get(name))
            for name in settings_a | settings_b
            if settings_a.get(name) != settings_b.get(name)
        ],
        memory=[Difference(name, a.categories.get(name), b.categories.get(name)) for name in CATEGORIES],
        phases=[
            Difference("startup", a.startup_peak_bytes, b.startup_peak_bytes),
            *(
                Difference(phase, a.phases.get(phase), b.phases.get(phase))
                for phase in ("forward", "backward", "optimizer")
            ),
            Difference("evaluation", a.evaluation_peak_bytes, b.evaluation_peak_bytes),
        ],
        environment=reports[0].environment,
    )
    ranks_b = by_rank(second)
    pairs = [(process, ranks_b[rank]) for rank, process in by_rank(first).items() if rank in ranks_b]
    versions = first.header.format_version, second.header.format_version
    divergence = find_divergence(pairs or [(process_a, process_b)], versions)
    result.divergence, result.step_offset = divergence.sentence, divergence.offset
    result.first_divergent_step, result.diverged_first = divergence.step, divergence.cause
    result.steps_compared = divergence.steps_compared
    multiplied = list(_multiplied_batch([(a, process_a.setup), (b, process_b.setup)]))
    comparable = settings_a["device"] == settings_b["device"]
    findings = [*multiplied, *divergence.findings, *_one_sided(reports)]
    shares: list[Share] = []
    if comparable and ledger_of(process_a, TRAINING) and ledger_of(process_b, TRAINING):
        shares, sign = _account((process_a, a), (process_b, b))
        result.causes = [dataclasses.replace(share, bytes=sign * share.bytes).as_cause() for share in shares]
        findings += _accounted_findings(process_a, process_b, shares, findings)
    result.findings = by_importance(findings)
    sentences = [
        _explain(a, b, noticeable_bytes(process_a), has_ledgers=bool(shares))
        if comparable
        else "The runs are on different kinds of device, so their memory is not comparable."
    ]
    # A multiplied batch changes what is trained, which matters more than any gap in memory.
    sentences = [*(f"{first_sentences(item.message)}." for item in multiplied), *_need_gap(a, b), *sentences]
    sentences += _largest_share(shares, noticeable_bytes(process_a))
    result.verdict = " ".join([*sentences, *([result.divergence] if result.steps_compared else [])])
    if divergence.scope:
        result.notes.append(divergence.scope)
    if min(a.steps, b.steps) < 2:
        result.notes.append(
            "A run of one step has no optimizer state during its forward pass, and peaks lower than it later would."
        )
    return result


def _need_gap(a: Rank, b: Rank) -> list[str]:
    if a.needed_bytes is None or b.needed_bytes is None:
        return []
    low, high = sorted([a.needed_bytes, b.needed_bytes])
    if high - low <= max(2 * MIB, low // 200):
        return [f"Both runs need about {format_size(high)}."]
    more, less = ("B", "A") if b.needed_bytes == high else ("A", "B")
    return [f"{more} needs {format_size(high - low)} more than {less}, which needs {format_size(low)}."]


def _pair(process_a: Process, process_b: Process, subject: str) -> RunPair:
    return RunPair(process_b, process_a, "B", "A") if subject == "B" else RunPair(process_a, process_b, "A", "B")


def _account(a: tuple[Process, Rank], b: tuple[Process, Rank]) -> tuple[list[Share], int]:
    """The shares of the run that peaks higher, largest first. With them comes 1 if that is B, and -1 if it is A."""
    is_b = (b[1].peak_allocated_bytes or 0) >= (a[1].peak_allocated_bytes or 0)
    pair = _pair(a[0], b[0], "B" if is_b else "A")
    return shares_between(pair, _step_peaks(pair.run), _step_peaks(pair.baseline)), 1 if is_b else -1


def _step_peaks(process: Process) -> Peaks:
    return {span: peak for span, peak in peaks_of(process).items() if span in (FIRST_STEP, TRAINING)}


def _largest_share(shares: list[Share], noticeable: int) -> list[str]:
    if sum(share.bytes for share in shares) <= noticeable:
        return []
    return [f"The largest part is {format_size(shares[0].bytes)}: {shares[0].what}."]


def _accounted_findings(a: Process, b: Process, shares: list[Share], known: list[Finding]) -> list[Finding]:
    """Two runs may be meant to differ in their set-up. That is a finding only where one of them resumed."""
    least = noticeable_bytes(a)
    # Where the batches differ, so does every variable that holds one.
    same_batch = most_common(batch_shapes(a.all(Step))) == most_common(batch_shapes(b.all(Step)))
    found = [
        share.as_finding()
        for share in shares
        if share.code == "extra-tensors" and share.category == OTHER and share.bytes > least
        if same_batch or share.is_one_sided
    ]
    if sum(share.bytes for share in shares) <= least:
        found = []
    files_a, files_b = ({load.path for load in checkpoint_loads(process)} for process in (a, b))
    if files_a < files_b or files_b < files_a:
        found += change_findings(_pair(a, b, "B" if files_a < files_b else "A"), shares)
    said = {(item.code, item.location) for item in known} | {item.holder for item in known if item.holder}
    return [item for item in found if (item.code, item.location) not in said and item.holder not in said]


def _one_sided(reports: list[RunReport]) -> Iterator[Finding]:
    """What only one of the runs shows."""
    for name, report, other in zip("AB", reports, reversed(reports), strict=True):
        shared = {(item.code, item.holder) for item in other.findings}
        for item in report.findings:
            if (item.code, item.holder) not in shared:
                yield dataclasses.replace(item, message=f"Only in {name}: {item.message}")


def _explain(a: Rank, b: Rank, noticeable: int, has_ledgers: bool) -> str:
    if a.peak_allocated_bytes is None or b.peak_allocated_bytes is None:
        return "The runs' memory could not be measured."
    gap = b.peak_allocated_bytes - a.peak_allocated_bytes
    cache_gap = (b.peak_reserved_bytes or 0) - (a.peak_reserved_bytes or 0)
    if abs(gap) <= noticeable:
        sentence = f"The runs allocate the same memory, about {format_size(a.peak_allocated_bytes)}."
        if abs(cache_gap) > 2 * noticeable:
            more = "B" if cache_gap > 0 else "A"
            sentence += f" {more} reserves {format_size(abs(cache_gap))} more, as allocator cache."
        return sentence
    (more, high), (less, low) = (("B", b), ("A", a)) if gap > 0 else (("A", a), ("B", b))
    changes = {
        CATEGORIES[name]: (high.categories.get(name) or 0) - (low.categories.get(name) or 0)
        for name in CATEGORIES
        if name not in ("allocator_cache", "cuda_context")
    }
    # With ledgers, the causes account for the whole gap.
    if not has_ledgers:
        changes["unexplained"] = abs(gap) - sum(changes.values())
    parts = [
        f"{name} {format_size(change, signed=True)}"
        for name, change in sorted(changes.items(), key=lambda item: -abs(item[1]))
        if abs(change) > noticeable // 2
    ]
    phases = (
        ""
        if high.peak_phase == low.peak_phase
        else f" {more} peaks in {phase_name(high.peak_phase)}, and {less} in {phase_name(low.peak_phase)}."
    )
    return (
        f"{more} allocates {format_size(abs(gap))} (+{100 * abs(gap) / (low.peak_allocated_bytes or 1):.0f}%) more "
        f"than {less}{': ' if parts else ''}{', '.join(parts)}.{phases}"
    )


def _multiplied_batch(runs: list[tuple[Rank, Setup]]) -> Iterator[Finding]:
    (single, one), (spread, many) = sorted(runs, key=lambda run: run[1].world_size)
    if many.world_size == one.world_size or one.world_size != 1 or not single.batch_size or not spread.batch_size:
        return
    ranks = many.world_size
    before, after = (
        single.batch_size * (single.accumulation or 1),
        spread.batch_size * (spread.accumulation or 1) * ranks,
    )
    if after > before:
        how = (
            "DataParallel splits the batch that it is given among its GPUs"
            if one.settings.get("parallel") == "DataParallel"
            else "One process takes the whole batch"
        )
        matching = before / (ranks * (spread.accumulation or 1))
        yield finding(
            "per-rank-batch",
            f"The global batch was multiplied by {after / before:g}, from {before:,} to {after:,}. {how}; under "
            f"DDP each of the {ranks} ranks takes {spread.batch_size:,} for itself.",
            f"Give each rank a batch of {max(1, round(matching)):,} to match"
            + ("." if matching == int(matching) else ", as nearly as a whole number can."),
        )


@hiding_secrets
def diff_recordings(a: PathLike, b: PathLike) -> Diff:
    return diagnose_pair(read_recording(local_path(a)), read_recording(local_path(b)))
