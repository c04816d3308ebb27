"""The reports of repair, convert, and the diff of two checkpoints."""

from collections.abc import Iterable

from ..analysis.names import shared_start
from ..base.results import CheckpointDiff, CheckpointDifference, Mended
from ..base.text import listing
from ..render.document import Block, Document, Facts, Findings, Heading, Paragraph, Table
from . import report_parts

_SHOWN_LINES = 20
_SHOWN_PER_KIND = 12
_MORE = "more, listed by --json"


def mended_document(result: Mended) -> Document:
    blocks = [
        *_listed("Dropped", ((item.name, item.reason) for item in result.dropped)),
        *_listed(
            "Changed, as your script may notice", ((item.name, item.change) for item in result.changed if item.noticed)
        ),
        *_listed("Changed", ((item.name, item.change) for item in result.changed if not item.noticed)),
        *report_parts.findings(result),
        *report_parts.notes(result),
    ]
    return Document(f"ckpt-doctor {result.command}", result.verdict, blocks)


def _listed(title: str, items: Iterable[tuple[str, str]]) -> list[Block]:
    """The names of which the same is said go on one line."""
    names: dict[str, list[str]] = {}
    for name, text in items:
        names.setdefault(text, []).append(name or "(whole file)")
    rows = [("-", f"{listing(found, 4)}: {text}") for text, found in names.items()]
    if rest := rows[_SHOWN_LINES:]:
        rows[_SHOWN_LINES:] = [("-", f"{len(rest):,} {_MORE}")]
    return [Heading(title), Facts(rows)] if rows else []


def checkpoint_diff_document(result: CheckpointDiff) -> Document:
    blocks: list[Block] = [Facts(list(zip("AB", result.paths, strict=True)))]
    if damage := [item for item in result.findings if item.severity == "error"]:
        blocks.append(Findings(damage))
    in_both = [item for item in result.differences if item.a is not None and item.b is not None]
    groups = {
        "Shapes, dtypes and settings": [item for item in in_both if item.a != item.b],
        "Only in A": _by_section([item for item in result.differences if item.kind == "only-a"]),
        "Only in B": _by_section([item for item in result.differences if item.kind == "only-b"]),
        "Values, by the largest gap": sorted(
            (item for item in in_both if item.a == item.b), key=lambda item: -(item.largest or 0)
        ),
    }
    for title, items in groups.items():
        rows = [
            [
                item.name or "(whole file)",
                item.a or "",
                item.b or "",
                "" if item.largest is None else f"{item.largest:.3g}",
            ]
            for item in items[:_SHOWN_PER_KIND]
        ]
        if rows:
            table = report_parts.without_empty_columns(Table(["name", "A", "B", "largest gap"], rows, "lllr"))
            blocks += [Heading(title), table]
        if rest := items[_SHOWN_PER_KIND:]:
            blocks.append(Paragraph(f"And {len(rest):,} {_MORE}."))
    return Document("ckpt-doctor diff", result.verdict, [*blocks, *report_parts.notes(result)])


def _by_section(items: list[CheckpointDifference]) -> list[CheckpointDifference]:
    """Where one file has too many of its own to list, those under one key become one row."""
    sections: dict[str, list[CheckpointDifference]] = {}
    for item in items:
        sections.setdefault(item.name.partition(".")[0] if len(items) > _SHOWN_PER_KIND else item.name, []).append(item)

    def summed_up(first: CheckpointDifference, *others: CheckpointDifference) -> CheckpointDifference:
        start, count = shared_start(item.name.split(".") for item in (first, *others)), f"{1 + len(others):,} entries"
        return CheckpointDifference(".".join([*start, "*"]), first.kind, a=first.a and count, b=first.b and count)

    return [summed_up(*section) if section[1:] else section[0] for section in sections.values()]
