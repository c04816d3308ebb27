"""A report as blocks, which each output format renders in its own way. All text in it is data, never markup."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..base.findings import Finding


@dataclass
class Heading:
    text: str


@dataclass
class Paragraph:
    text: str


@dataclass
class Facts:
    """Short labels, each with a line of text."""

    rows: list[tuple[str, str]]


@dataclass
class Table:
    headers: list[str]
    rows: list[list[str]]
    # One letter a column: l or r.
    align: str

    @property
    def one_line_headers(self) -> list[str]:
        return [" ".join(header.split()) for header in self.headers]


@dataclass
class Code:
    text: str
    language: str = "python"

    @property
    def lines(self) -> list[str]:
        """Safe to show. Tabs stay, so that a diff that is copied from a report still applies."""
        lines = self.text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        return ["\t".join(map(visible, line.split("\t"))) for line in lines]


@dataclass
class Findings:
    items: list[Finding]


@dataclass
class LineChart:
    title: str
    # Name to (position, bytes).
    series: Mapping[str, Sequence[tuple[float, float]]]
    ticks: list[str] | None = None
    marks: dict[str, float] = field(default_factory=dict)


@dataclass
class BarChart:
    title: str
    # Bar's name to its stacked parts, in bytes.
    bars: dict[str, dict[str, int]]


@dataclass
class SegmentChart(BarChart):
    # For each run, the used and the free bytes of each of the allocator's segments.
    segments: dict[str, list[tuple[int, int]]]


@dataclass
class TraceChart(LineChart):
    """Its positions count the allocator's events, and not steps."""


@dataclass
class LossChart(LineChart):
    """Its values are losses, and not bytes."""


Block = Heading | Paragraph | Facts | Table | Code | Findings | LineChart | BarChart


@dataclass
class Document:
    title: str
    verdict: str
    blocks: list[Block]


def visible(text: str) -> str:
    """Control and direction characters spelled out, so that a name cannot move the cursor or reorder a line."""
    if text.isprintable():
        return text
    return "".join(map(_visible_character, text))


def _visible_character(character: str) -> str:
    if unicodedata.category(character) == "Zs":
        return " "
    return character if character.isprintable() else ascii(character)[1:-1]
