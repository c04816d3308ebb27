"""The report of diff."""

from functools import partial

from ...analysis.run.summary import CATEGORIES, by_category_name
from ...base.results import Diff, Difference
from ...render.document import BarChart, Block, Document, Facts, Heading, LineChart, Paragraph, Table
from ..report_parts import allocator_charts, cause_lines, digits_for, findings, mebibytes, notes, setup, timeline_series


def diff_document(result: Diff) -> Document:
    size = partial(mebibytes, digits=digits_for(max(run.peak_allocated_bytes or 0 for run in result.runs)))

    def table(title: str, items: list[Difference]) -> Table:
        rows = [
            [
                CATEGORIES.get(item.name, item.name),
                size(item.a),
                size(item.b),
                size(None if None in (item.a, item.b) else item.b - item.a, signed=True),
            ]
            for item in items
            if item.a or item.b
        ]
        return Table([title, "A", "B", "B - A"], rows, "lrrr")

    shifts = max(0, -result.step_offset), max(0, result.step_offset)
    series = {
        name: [(step + shift, nbytes) for step, nbytes in timeline_series(run, 1)]
        for name, run, shift in zip("AB", result.runs, shifts, strict=True)
    }
    bars = {name: by_category_name(run.categories) for name, run in zip("AB", result.runs, strict=True)}
    marks = {f"{name} loaded": shift for name, run, shift in zip("AB", result.runs, shifts, strict=True) if run.loads}
    settings = [
        [item.name, *("-" if value is None else str(value) for value in (item.a, item.b))]
        for item in result.differences
    ]
    need = Difference("need", *(run.needed_bytes for run in result.runs))
    blocks: list[Block] = [
        Facts(list(zip("AB", result.paths, strict=True))),
        *_causes(result),
        *findings(result),
        Heading("Memory, MiB"),
        *([table("by replay", [need])] if need.a or need.b else []),
        table("at the peak", result.memory),
        table("peak of phase", result.phases),
        BarChart("What each peak is made of", bars),
        LineChart("Peak allocated over time", series, marks=dict(marks)),
        *allocator_charts({name: run.allocator for name, run in zip("AB", result.runs, strict=True)}),
        Heading("Settings that differ"),
        Table(["setting", "A", "B"], settings, "lll") if settings else Paragraph("None that are recorded."),
    ]
    # Where steps were compared, the verdict has it.
    if not result.steps_compared:
        blocks += [Heading("Divergence"), Paragraph(result.divergence)]
    differing = {item.name for item in result.differences}
    shared = {name: value for name, value in result.environment.items() if name not in differing}
    blocks += [*notes(result), *setup("", shared)]
    return Document("ckpt-doctor diff", result.verdict, blocks)


def _causes(result: Diff) -> list[Block]:
    least = max(run.peak_allocated_bytes or 0 for run in result.runs) // 200
    lines = cause_lines(result.causes, least)
    return [Heading("Why the peaks of training differ, as B less A"), *lines] if lines else []
