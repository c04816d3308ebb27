"""What the commands' reports have in common: figures in cells, findings, notes and the setup."""

from typing import Any

from ..core.results import Result
from .document import Block, Findings, Heading, Paragraph, Table


def mebibytes(nbytes: int | None, signed: bool = False, digits: int = 0) -> str:
    if nbytes is None:
        return "-"
    return f"{round(nbytes / 2**20, digits) + 0.0:{'+' if signed else ''},.{digits}f}"


def digits_for(largest_bytes: int | None) -> int:
    """Decimals that keep a table of MiB readable."""
    return 0 if (largest_bytes or 0) >= 2**30 else 1 if (largest_bytes or 0) >= 2**24 else 2


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if value < 1 else f"{value:.2f}"


def findings_and_notes(result: Result) -> list[Block]:
    findings: list[Block] = [Heading("Findings"), Findings(result.findings)] if result.findings else []
    return [*findings, Heading("Notes"), *map(Paragraph, result.notes)] if result.notes else findings


def setup(subject: str, environment: dict[str, Any], title: str = "Setup") -> list[Block]:
    versions = ", ".join(
        str(value) if name == "hardware" else f"{name.replace('_', ' ')} {value}"
        for name, value in environment.items()
        if value
    )
    return [Heading(title), Paragraph("; ".join(filter(None, [subject, versions])) + ".")]


def without_empty_columns(table: Table) -> Table:
    keep = [at for at in range(len(table.headers)) if any(row[at] not in ("-", "") for row in table.rows)]
    return Table(
        [table.headers[at] for at in keep],
        [[row[at] for at in keep] for row in table.rows],
        "".join(table.align[at] for at in keep),
    )
