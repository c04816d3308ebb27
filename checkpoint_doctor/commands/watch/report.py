"""The report of watch and of report."""

import shlex
from functools import partial

from ...analysis.run.summary import CATEGORIES, by_category_name
from ...analysis.run.training_findings import phase_name
from ...base.results import Rank, RunReport
from ...base.text import format_size, listing
from ...render.document import BarChart, Block, Document, Facts, Heading, LineChart, Paragraph, Table
from ..report_parts import (
    digits_for,
    findings,
    mebibytes,
    need_blocks,
    notes,
    seconds,
    setup,
    timeline_series,
    without_empty_columns,
)

_SHOWN_LOADS = 8


def run_document(result: RunReport) -> Document:
    blocks: list[Block] = [*findings(result), *_fixes(result)]
    if result.ranks:
        fullest = max(result.ranks, key=lambda rank: rank.peak_allocated_bytes or 0)
        blocks += [
            *_ranks(result),
            *_host(result),
            *_categories(fullest, len(result.ranks) > 1),
            *_charts(result, fullest),
            *need_blocks(result),
            *_loads(fullest),
        ]
    blocks += [*notes(result), *setup(shlex.join(result.script), result.environment)]
    return Document(f"ckpt-doctor {result.command}", result.verdict, blocks)


def _ranks(result: RunReport) -> list[Block]:
    size = partial(
        mebibytes,
        digits=digits_for(max(rank.peak_allocated_bytes or rank.startup_peak_bytes or 0 for rank in result.ranks)),
    )
    rows = [
        [
            str(rank.rank),
            rank.device or "-",
            f"{rank.batch_size or '-'}"
            + (f"x{rank.accumulation}" if rank.batch_size and (rank.accumulation or 1) > 1 else ""),
            *map(
                size,
                (
                    rank.startup_peak_bytes,
                    rank.peak_allocated_bytes,
                    rank.evaluation_peak_bytes,
                    rank.peak_reserved_bytes,
                ),
            ),
            seconds(rank.step_seconds),
        ]
        for rank in result.ranks
    ]
    rows += [
        [
            str(rank.rank),
            device,
            *"--",
            size(peaks["peak_allocated_bytes"]),
            "-",
            size(peaks["peak_reserved_bytes"]),
            "-",
        ]
        for rank in result.ranks
        for device, peaks in rank.other_devices.items()
    ]
    table = Table(["rank", "device", "batch", "start-up", "training", "eval", "reserved", "s/step"], rows, "rlrrrrrr")
    blocks: list[Block] = [Heading("Peaks, MiB"), without_empty_columns(table)]
    if result.global_batch_size and result.global_batch_size != result.ranks[0].batch_size:
        buckets = (
            f" Each rank has {format_size(result.ranks[0].bucket_bytes)} of gradient buckets."
            if result.ranks[0].bucket_bytes
            else ""
        )
        blocks.append(Paragraph(f"The batch is {result.global_batch_size:,} in all, over the ranks.{buckets}"))
    return blocks


def _host(result: RunReport) -> list[Block]:
    if not result.node_host_peak_bytes:
        return []
    parts = []
    in_a_rank = max(rank.host_peak_bytes or 0 for rank in result.ranks)
    if len(result.ranks) > 1 and in_a_rank < result.node_host_peak_bytes:
        parts.append(f"up to {format_size(in_a_rank)} in each rank")
    if workers := max(rank.workers_peak_bytes or 0 for rank in result.ranks):
        each = "up to {} in a rank's" if len(result.ranks) > 1 else "{} in the"
        parts.append(f"{each.format(format_size(workers))} data loader's workers")
    detail = f": {listing(parts)}" if parts else ""
    where = " on one node" if len(result.ranks) > 1 else ""
    return [Paragraph(f"Host memory peaked at {format_size(result.node_host_peak_bytes)}{where}{detail}.")]


def _categories(rank: Rank, among_several: bool) -> list[Block]:
    if not rank.categories:
        return []
    weights = rank.categories["parameters"]
    size = partial(mebibytes, digits=digits_for(sum(nbytes or 0 for nbytes in rank.categories.values())))
    rows = [
        [CATEGORIES[name], size(nbytes), f"{nbytes / weights:.2f}" if weights and nbytes is not None else "-"]
        for name, nbytes in rank.categories.items()
        if nbytes or (nbytes is None and rank.device != "cpu")
    ]
    title = f"At the peak, in {phase_name(rank.peak_phase)}" + (f" of rank {rank.rank}" if among_several else "")
    bars = {phase: by_category_name(split) for phase, split in rank.phase_categories.items()}
    return [Heading(title), Table(["", "MiB", "x weights"], rows, "lrr"), BarChart("Each phase's peak", bars)]


def _charts(result: RunReport, fullest: Rank) -> list[Block]:
    series = {
        name: points
        for column, name in enumerate(["peak allocated", "allocated between steps", "peak reserved"], 1)
        if (points := timeline_series(fullest, column))
    }
    if not series:
        return []
    if fullest.startup_peak_bytes is not None:
        series["peak allocated"].insert(0, (0, fullest.startup_peak_bytes))
    charts: list[Block] = [
        LineChart("Memory over time", series, marks={"checkpoint loaded": 0} if fullest.loads else {})
    ]
    if fullest.growth:
        charts.append(
            LineChart(
                "What grew",
                {name: [(step, nbytes) for step, nbytes in points] for name, points in fullest.growth.items()},
            )
        )
    if len(result.ranks) > 1:
        charts.append(
            BarChart(
                "Each rank's peak",
                {f"rank {rank.rank}": by_category_name(rank.categories) for rank in result.ranks},
            )
        )
    return charts


def _loads(rank: Rank) -> list[Block]:
    rows = []
    for load in rank.loads[:_SHOWN_LOADS]:
        sizes = listing(f"{format_size(nbytes)} to {device}" for device, nbytes in load["bytes"].items())
        rows.append(
            (
                load["location"] or "unknown line",
                f"{load['kind']} of {load['path'] or 'a buffer'}{f': {sizes}' if sizes else ''}, in "
                f"{seconds(load['seconds'])} s",
            )
        )
    return [Heading("Checkpoints loaded"), Facts(rows)] if rows else []


def _fixes(result: RunReport) -> list[Block]:
    rows = []
    for fix in result.fixes:
        sizes = [
            f"{format_size(change, signed=True)} {name}"
            for name, change in (("allocated", fix.allocated_change_bytes), ("reserved", fix.reserved_change_bytes))
            if change is not None
        ]
        outcome = (
            ", ".join([*sizes, f"{1000 * (fix.step_seconds_change or 0):+.1f} ms a step"])
            if fix.status == "ok"
            else f"failed: {fix.reason}"
        )
        rows.append((fix.name, f"{fix.summary}: {outcome}"))
    return [Heading("Fixes, measured"), Facts(rows)] if rows else []
