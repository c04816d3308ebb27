"""ckpt-doctor report"""

from typing import Annotated

import typer

from .options import FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile
from .output import Output
from .output_paths import checked_outputs


def report(
    recording: Annotated[str, typer.Argument(metavar="RECORDING", help="A file from watch --output.")],
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Read a recording again, on any machine.

    \b
    Examples:
      ckpt-doctor report run.jsonl
      ckpt-doctor report run.jsonl --html run.html
    """
    from ..api import recordings as api
    from ..report.run import run_document

    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, [recording]), fail_on.value)
    result = api.report(recording)
    return output.emit(result, lambda: run_document(result))
