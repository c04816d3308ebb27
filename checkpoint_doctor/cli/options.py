"""The options that every command takes."""

from enum import Enum
from typing import Annotated

import typer


class FailOn(str, Enum):
    warning = "warning"
    error = "error"


JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
HtmlFile = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Also write a self-contained HTML report.")
]
MarkdownFile = Annotated[str | None, typer.Option("--markdown", metavar="FILE", help="Also write a Markdown report.")]
FailLevel = Annotated[FailOn, typer.Option("--fail-on", help="Exit with 1 on a finding of this severity or above.")]
AllowWrites = Annotated[
    bool, typer.Option("--allow-writes", help="Go on where the kernel cannot keep a trial from changing your files.")
]
