"""ckpt-doctor inspect"""

import os
import shlex
from typing import Annotated

import typer

from ...base.errors import UnreadableError, UsageError
from ..options import FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile
from ..output import Output, checked_outputs
from ..progress import percent_lines, progress_bar


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint: a file, a folder or a URL.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read all data: check checksums, find NaN and Inf.")] = False,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    pattern: Annotated[
        str | None,
        typer.Option(
            "--filter", metavar="TEXT", help="List the tensors whose name contains this, or matches it as a glob."
        ),
    ] = None,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Say what a checkpoint holds, what is wrong with it, and what resuming it will cost. Needs no GPU, and runs
    none of the file's code.

    \b
    Examples:
      ckpt-doctor inspect last.pt
      ckpt-doctor inspect out/checkpoint-500 --verify
      ckpt-doctor inspect last.pt --tensors --filter '*.exp_avg'
    """
    from ...analysis.checkpoint.inspection import inspect_checkpoint
    from .report import inspection_document

    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, [path]), fail_on.value)
    with progress_bar(percent_lines() if verify else None) as progress:
        listed = tensors if pattern is None else pattern
        try:
            result = inspect_checkpoint(path, verify=verify, tensors=listed, progress=progress)
        except UnreadableError:
            _refuse_a_recording(path)
            raise
    return output.emit(result, lambda: inspection_document(result))


def _refuse_a_recording(path: str) -> None:
    from ...recording.reader import is_recording

    if os.path.isfile(path) and is_recording(path):
        raise UsageError(
            f"{path} is a recording, not a checkpoint. Read it with: ckpt-doctor report {shlex.quote(path)}"
        )
