"""ckpt-doctor repair"""

from typing import Annotated

import typer

from ..options import FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile
from ..output import Output, checked_outputs
from ..progress import percent_lines, progress_bar


def repair(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A checkpoint. It is never changed.")],
    destination: Annotated[str, typer.Argument(metavar="DESTINATION", help="A file that does not exist yet.")],
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Write a copy that a plain torch.load opens, with the same keys, and with what inspect finds mended. Of a cut or
    damaged checkpoint it keeps each section that is whole. Runs none of the file's code.

    \b
    Example:
      ckpt-doctor repair last.pt mended.pt
    """
    from ..changes_report import mended_document
    from .repair import repair_checkpoint

    files = checked_outputs({"--html": html, "--markdown": markdown}, [source], destination)
    with progress_bar(percent_lines()) as progress:
        result = repair_checkpoint(source, destination, progress=progress)
    return Output(as_json, files, fail_on.value).emit(result, lambda: mended_document(result))
