"""ckpt-doctor check-resume"""

import functools
from typing import Annotated

import typer

from ..options import AllowWrites, FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile, with_consent
from ..output import Output, checked_outputs
from ..progress import trial_lines


def check_resume(
    fresh: Annotated[str, typer.Option(metavar="COMMAND", help="Your command that trains and saves a checkpoint.")],
    resume: Annotated[str, typer.Option(metavar="COMMAND", help="Your command that resumes from it.")],
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Steps to compare after the save (default 5, or 40 if quick).")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop any one run after this long (default never).")
    ] = None,
    allow_writes: AllowWrites = False,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Check that a resume continues the run that saved it, and name the state that it lost.

    \b
    Example:
      ckpt-doctor check-resume --fresh "python train.py --save-every 10" \\
                               --resume "python train.py --resume last.pt"
    """
    from . import check as api
    from .report import check_resume_document

    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, []), fail_on.value)
    check = functools.partial(api.check_resume, fresh, resume, steps=steps, timeout=timeout, progress=trial_lines())
    result = with_consent(lambda allowed: check(allow_writes=allowed), allow_writes)
    return output.emit(result, lambda: check_resume_document(result))
