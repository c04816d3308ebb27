"""The options that the commands share, and the question that --allow-writes answers."""

import sys
import textwrap
from collections.abc import Callable
from enum import Enum
from typing import Annotated, TypeVar

import typer

from ..base.errors import UnguardedError, UsageError
from .output import terminal_width

Result = TypeVar("Result")
QUOTE_THE_COMMAND = 'Give the command that resumes in quotes, such as: --resume "python train.py --resume last.pt"'
OnlySections = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="NAME", help="Only this section, by key or by role, such as ema. May be repeated."),
]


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


def with_consent(run: Callable[[bool], Result], allow_writes: bool) -> Result:
    """`run` is given whether writes are allowed, and raises before it has started anything."""
    try:
        return run(allow_writes)
    except UnguardedError as error:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise UsageError(f"{error} To go on all the same, add --allow-writes.") from None
        print(textwrap.fill(str(error), terminal_width()), file=sys.stderr)
    if not typer.confirm("Go on all the same?", err=True):
        raise UsageError("Nothing was run.")
    return run(True)
