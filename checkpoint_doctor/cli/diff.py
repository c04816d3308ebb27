"""ckpt-doctor diff"""

from typing import Annotated

import typer

from .options import FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile
from .output import Output
from .output_paths import checked_outputs


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A file from watch --output.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Say why one run needs more memory than another, and where their values diverge.

    \b
    Example:
      ckpt-doctor watch --fingerprint --steps 20 --output a.jsonl -- python a.py
      ckpt-doctor watch --fingerprint --steps 20 --output b.jsonl -- python b.py
      ckpt-doctor diff a.jsonl b.jsonl
    """
    from ..api import recordings as api
    from ..report.diff import diff_document

    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, [a, b]), fail_on.value)
    result = api.diff(a, b)
    return output.emit(result, lambda: diff_document(result))
