"""The report of compare-resume."""

import shlex
from functools import partial

from ...base.results import Comparison, Trial
from ...base.strategies import AS_WRITTEN, FRESH
from ...base.text import capitalised, format_size, listing
from ...fixes.release import Release
from ...render.document import BarChart, Block, Code, Document, Heading, LineChart, Paragraph, Table
from ..report_parts import (
    allocator_charts,
    cause_blocks,
    digits_for,
    findings,
    mebibytes,
    notes,
    seconds,
    setup,
    without_empty_columns,
)
from .verdict import memory_name


def comparison_document(
    result: Comparison, show_code: bool = False, patch_file: str | None = None, were_named: bool = False
) -> Document:
    """`patch_file` is where the patch is saved, if it is. `were_named` says that the user chose the trials."""
    ran = [trial for trial in result.trials if trial.status != "skipped"]
    blocks: list[Block] = [
        *cause_blocks(result),
        *fix_blocks(result, patch_file),
        *findings(result),
        Heading(f"{capitalised(memory_name(result.device))}, MiB"),
        _device_table(ran),
        *_footnotes(result.trials if were_named else _worth_a_footnote(result)),
        *_charts(result),
        *allocator_charts(
            {trial.strategy: trial.allocator for trial in ran if trial.strategy in (FRESH, result.subject)}
        ),
        Heading("Host memory (MiB) and time (s)"),
        _host_table([trial for trial in ran if not trial.is_forecast]),
        *_searches(ran),
    ]
    if show_code:
        for trial in ran:
            blocks += [Heading(f"{trial.strategy}: {trial.summary}"), Code(trial.code)] if trial.code else []
    limit = f"; memory limit {format_size(result.memory_limit_bytes)}" if result.memory_limit_bytes else ""
    blocks += [*notes(result), *setup(result.workload + limit, result.environment)]
    return Document("ckpt-doctor compare-resume", result.verdict, blocks)


def _name(trial: Trial) -> str:
    return f"{trial.strategy} (forecast)" if trial.is_forecast else trial.strategy


def _device_table(trials: list[Trial]) -> Table:
    size = partial(
        mebibytes,
        digits=digits_for(
            max((trial.peak_allocated_bytes or trial.load_peak_bytes or 0 for trial in trials), default=0)
        ),
    )
    # The extra is that of the need where there is one, and there is no room for every extra.
    has_need = any(trial.extra_needed_bytes is not None for trial in trials)
    rows = [
        [
            _name(trial) + ("*" if trial.caveat else ""),
            size(trial.needed_bytes),
            size(trial.extra_needed_bytes, signed=True),
            size(trial.load_peak_bytes),
            size(trial.peak_allocated_bytes) if trial.status == "ok" else trial.status,
            size(None if has_need else trial.extra_allocated_bytes, signed=True),
            size(trial.peak_reserved_bytes),
            size(None if has_need else trial.extra_reserved_bytes, signed=True),
            size(trial.nvidia_smi_bytes),
        ]
        for trial in trials
    ]
    headers = ["\nstrategy", "\nneed", "\nextra", "load\npeak", "peak\nallocated", "\nextra", "peak\nreserved"]
    return without_empty_columns(Table([*headers, "\nextra", "\nnvidia-smi"], rows, "lrrrrrrrr"))


def _host_table(trials: list[Trial]) -> Table:
    size = partial(mebibytes, digits=digits_for(max((trial.host_peak_bytes or 0 for trial in trials), default=0)))
    rows = [
        [
            trial.strategy,
            *map(
                size,
                (
                    trial.host_peak_anonymous_bytes,
                    trial.host_peak_file_bytes,
                    trial.host_kept_anonymous_bytes,
                    trial.host_kept_file_bytes,
                ),
            ),
            size(trial.host_peak_bytes if trial.host_peak_anonymous_bytes is None else None),
            size(trial.node_host_peak_bytes if trial.node_host_peak_bytes != trial.host_peak_bytes else None),
            seconds(trial.load_seconds),
            seconds(trial.step_seconds),
            {True: "yes", False: "NO", None: "-"}[trial.state_matches],
        ]
        for trial in trials
    ]
    headers = [
        "\nstrategy",
        "peak\nanon",
        "peak\nfile",
        "kept\nanon",
        "kept\nfile",
        "host\npeak",
        "whole\nnode",
        "\nload",
        "\nstep",
        "\nexact",
    ]
    return without_empty_columns(Table(headers, rows, "lrrrrrrrrl"))


def _searches(trials: list[Trial]) -> list[Block]:
    rows = [
        [
            trial.strategy,
            "-" if trial.max_batch_size is None else f"{trial.max_batch_size:,}",
            mebibytes(trial.min_memory_limit_bytes),
        ]
        for trial in trials
    ]
    table = without_empty_columns(Table(["strategy", "largest batch", "smallest limit, MiB"], rows, "lrr"))
    return [Heading("What still trains"), table] if len(table.headers) > 1 else []


def _worth_a_footnote(result: Comparison) -> list[Trial]:
    """Once a fix has closed the gap, what was skipped matters only as the reason why no edit is offered."""
    best = result.trial(result.recommended)
    if best is None or not best.removes_extra:
        return result.trials
    return [trial for trial in result.trials if trial.status != "skipped" or trial.strategy == Release.name]


def _footnotes(trials: list[Trial]) -> list[Block]:
    """One line for each reason why rows are marked or missing."""
    names: dict[tuple[str, str], list[str]] = {}
    for trial in trials:
        if trial.status == "skipped":
            names.setdefault(("Skipped", trial.reason or ""), []).append(trial.strategy)
        elif trial.caveat:
            names.setdefault(("* Never recommended", trial.caveat), []).append(trial.strategy)
    return [Paragraph(f"{what}: {', '.join(rows)} ({why}).") for (what, why), rows in sorted(names.items())]


def _charts(result: Comparison) -> list[Block]:
    names = [FRESH, AS_WRITTEN, result.subject, result.recommended]
    shown = [trial for trial in result.trials if trial.timeline and (trial.strategy in names or trial.status == "oom")][
        :6
    ]
    if not shown:
        return []
    ticks = [label for label, _, _ in max(shown, key=lambda trial: len(trial.timeline)).timeline]
    charts: list[Block] = []
    for title, column in (("Peak allocated", 1), ("Peak reserved", 2)):
        series = {
            _name(trial): [
                (float(ticks.index(point[0])), int(point[column] or 0))
                for point in trial.timeline
                if point[column] is not None and point[0] in ticks
            ]
            for trial in shown
        }
        if any(series.values()):
            charts.append(
                LineChart(
                    f"{title} over time",
                    series,
                    ticks,
                    {"checkpoint loaded": ticks.index("load")} if "load" in ticks else {},
                )
            )
    bars = {
        trial.strategy: _bytes_by_code(trial) for trial in result.trials[1:] if trial.extra_allocated_bytes is not None
    }
    return [*charts, BarChart("Extra memory by cause", bars)] if any(bars.values()) else charts


def _bytes_by_code(trial: Trial) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for cause in trial.causes:
        sizes[cause.code] = sizes.get(cause.code, 0) + cause.bytes
    return sizes


def fix_blocks(result: Comparison, patch_file: str | None = None) -> list[Block]:
    best = result.trial(result.recommended)
    if best is None or not result.fix:
        return []
    if result.trial(AS_WRITTEN):
        return _blocks_for_commands(result, best, patch_file)
    sentences = [_measured(best, result)]
    if not best.removes_extra:
        sentences.append("That is the least measured, but it does not close the gap.")
    if result.tied:
        memory = memory_name(result.device)
        sentences.append(f"It ties with {listing(result.tied, 8)} on {memory}, and uses the least host memory.")
    return [Heading(f"Fix: {best.strategy}"), Code(result.fix), Paragraph(" ".join(sentences))]


def _blocks_for_commands(result: Comparison, best: Trial, patch_file: str | None) -> list[Block]:
    blocks = _tried("Fix", best, result, patch_file)
    edit = next((trial for trial in result.trials if result.patch and trial.code == result.patch), None)
    if edit is None:
        # An edit of a file outside the working folder is no `patch`, but it is still worth showing.
        edit = next((trial for trial in result.trials if trial.strategy in result.tied and _has_diff(trial.code)), best)
    if edit is not best and (result.patch or not _has_diff(best.code)):
        blocks += _tried("Or edit your code", edit, result, patch_file)
    return blocks


def _tried(title: str, trial: Trial, result: Comparison, patch_file: str | None) -> list[Block]:
    sentences = [_measured(trial, result)]
    if not trial.removes_extra:
        sentences.append("That helps, but it does not close the gap.")
    if trial.state_matches:
        sentences.append("The losses were the same.")
    if trial.code == result.patch:
        sentences.append(_how_to_apply(patch_file))
    heading = f"{title} ({trial.strategy})" + ("" if _has_diff(trial.code) else ", with no edit")
    return [Heading(heading), *_code_blocks(trial.code), Paragraph(" ".join(sentences))]


def _how_to_apply(patch_file: str | None) -> str:
    if patch_file is None:
        return "--patch FILE saves it, for patch -p1."
    return f"To apply it, run: patch -p1 < {shlex.quote(patch_file)}"


def _code_blocks(code: str) -> list[Block]:
    """For a fix of a user's command, which is a command, a diff, or a command and then a diff."""
    command, marker, diff = f"\n{code}".partition("\n--- ")
    blocks: list[Block] = [Code(command.strip(), "shell")] if command else []
    return [*blocks, Code(marker.lstrip() + diff, "diff")] if diff else blocks


def _has_diff(code: str) -> bool:
    return "\n+++ " in code


def _measured(trial: Trial, result: Comparison) -> str:
    if result.trials[0].is_forecast and result.trials[1].peak_allocated_bytes is None:
        # The forecast is then from a fix's own trial, and nothing to measure that against.
        return f"Measured: it trains, and needs {format_size(trial.needed_bytes or trial.peak_allocated_bytes)}."
    extras = {
        "needed": trial.extra_needed_bytes,
        "allocated": trial.extra_allocated_bytes,
        "reserved": trial.extra_reserved_bytes,
    }
    sizes = [f"{format_size(extra, signed=True)} {name}" for name, extra in extras.items() if extra is not None]
    baseline = "the forecast of a fresh start" if result.trials[0].is_forecast else "a fresh start"
    if sizes and not any(extras.values()):
        return f"Measured: no more memory than {baseline}."
    later = (
        f" Any run needs {format_size(trial.needed_later_bytes)} of that by then." if trial.needed_later_bytes else ""
    )
    return f"Measured: {', '.join(sizes)}, against {baseline}.{later}"
