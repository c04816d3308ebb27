"""Asks before trials run where the kernel cannot guard the user's files."""

import sys
import textwrap
from collections.abc import Callable
from typing import TypeVar

import typer

from ..core.errors import UnguardedError, UsageError
from .output import terminal_width

Result = TypeVar("Result")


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
