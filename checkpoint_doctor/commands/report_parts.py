"""What the commands' reports have in common: figures in cells, findings, notes, causes, the allocator and the setup."""

import dataclasses
import itertools

from ..analysis.tolerance import NOT_OF_RESUMING, tolerance
from ..base.results import AllocatorView, Cause, Comparison, Rank, Result, RunReport
from ..base.text import GIB, MIB, format_size
from ..render.document import Block, Document, Facts, Findings, Heading, Paragraph, SegmentChart, Table, TraceChart

_MOST_LINES = 8
_FORECAST_LEGEND = "saved-kept is a plain torch.load. cuda-del and cpu-del load to that device, and delete the dict."


def mebibytes(nbytes: int | None, signed: bool = False, digits: int = 0) -> str:
    if nbytes is None:
        return "-"
    return f"{round(nbytes / 2**20, digits) + 0.0:{'+' if signed else ''},.{digits}f}"


def digits_for(largest_bytes: int | None) -> int:
    """Decimals that keep a table of MiB readable."""
    if (largest_bytes or 0) >= GIB:
        return 0
    return 1 if (largest_bytes or 0) >= 16 * MIB else 2


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if value < 1 else f"{value:.2f}"


def findings(result: Result) -> list[Block]:
    shown = result.findings[:1] + [
        dataclasses.replace(item, fix="The same.") if item.fix == before.fix else item
        for before, item in itertools.pairwise(result.findings)
    ]
    return [Heading("Findings"), Findings(shown)] if shown else []


def notes(result: Result) -> list[Block]:
    return [Heading("Notes"), *map(Paragraph, result.notes)] if result.notes else []


def setup(subject: str, environment: dict[str, object]) -> list[Block]:
    versions = ", ".join(
        str(value) if name == "hardware" else f"{name.replace('_', ' ')} {value}"
        for name, value in environment.items()
        if value
    )
    return [Heading("Setup"), Paragraph("; ".join(filter(None, [subject, versions])) + ".")]


def without_empty_columns(table: Table) -> Table:
    keep = [at for at in range(len(table.headers)) if any(row[at] not in ("-", "") for row in table.rows)]
    return Table(
        [table.headers[at] for at in keep],
        [[row[at] for at in keep] for row in table.rows],
        "".join(table.align[at] for at in keep),
    )


def need_blocks(result: RunReport) -> list[Block]:
    replayed = [rank for rank in result.ranks if rank.needed_bytes is not None]
    if not replayed:
        reasons = dict.fromkeys(rank.not_replayed for rank in result.ranks if rank.not_replayed)
        return [Paragraph(reason) for reason in reasons]
    rank = max(replayed, key=lambda rank: rank.needed_bytes or 0)
    who = f"Rank {rank.rank}" if len(result.ranks) > 1 else "This run"
    blocks: list[Block] = [
        Heading("Need"),
        Paragraph(
            f"{who} needs {format_size(rank.needed_bytes)}, plus the CUDA context. That is from a replay of its "
            "start-up and first steps."
        ),
    ]
    if rank.resume_forecast:
        rows = [
            [
                item.strategy,
                format_size(item.needed_bytes),
                format_size(item.needed_bytes - (rank.needed_bytes or 0), True),
            ]
            for item in rank.resume_forecast
        ]
        blocks += [Table(["forecast: resuming by", "needs", "extra"], rows, "lrr"), Paragraph(_FORECAST_LEGEND)]
    return [*blocks, *allocator_charts({"this run": rank.allocator})]


def allocator_charts(views: dict[str, AllocatorView | None], moment: str = "the peak") -> list[Block]:
    known = {name: view for name, view in views.items() if view}
    if not known:
        return []
    charts: list[Block] = [
        SegmentChart(f"Segments at {moment}", {}, {name: view.segments for name, view in known.items()})
    ]
    for name, view in known.items():
        series = {
            "tensors": [(float(position), tensors) for position, tensors, _ in view.timeline],
            "reserved": [(float(position), reserved) for position, _, reserved in view.timeline],
        }
        marks = {"checkpoint loaded": float(view.loads_at[0])} if view.loads_at else {}
        charts.append(TraceChart(f"Every allocation of {name}", series, marks=marks))
    return charts


def snapshot_document(result: RunReport) -> Document:
    (rank,) = result.ranks
    sizes = {
        "peak of tensors": rank.peak_allocated_bytes,
        "peak reserved": rank.peak_reserved_bytes,
        "need, by replay": rank.needed_bytes,
    }
    failed = any(item.code == "out-of-memory" for item in result.findings)
    blocks = [
        *findings(result),
        Heading("Memory"),
        Facts([(name, format_size(nbytes)) for name, nbytes in sizes.items() if nbytes is not None]),
        *allocator_charts({"this run": rank.allocator}, "the failed request" if failed else "the peak"),
        *notes(result),
    ]
    return Document("ckpt-doctor report", result.verdict, blocks)


def cause_blocks(result: Comparison) -> list[Block]:
    subject = result.trial(result.subject)
    if subject is None:
        return []
    # The verdict has these apart.
    causes = [cause for cause in subject.causes if not (subject.needed_later_bytes and cause.code in NOT_OF_RESUMING)]
    return cause_lines(causes, tolerance(result.trials[0]))


def cause_lines(causes: list[Cause], least_bytes: int) -> list[Block]:
    """The largest causes, and one line for the rest where that is not small."""
    ranked = sorted(causes, key=lambda cause: -abs(cause.bytes))
    shown = [cause for cause in ranked[:_MOST_LINES] if abs(cause.bytes) > least_bytes]
    rows = [
        (format_size(cause.bytes, signed=True), cause.description or cause.code)
        for cause in sorted(shown, key=lambda cause: -cause.bytes)
    ]
    rest = ranked[len(shown) :]
    if abs(nbytes := sum(cause.bytes for cause in rest)) > least_bytes:
        rows.append((format_size(nbytes, signed=True), f"{len(rest)} smaller differences"))
    return [Facts(rows)] if rows else []


def timeline_series(rank: Rank, column: int) -> list[tuple[float, int]]:
    return [(point[0], value) for point in rank.timeline if (value := point[column]) is not None]
