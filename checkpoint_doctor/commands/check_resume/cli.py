"""ckpt-doctor check-resume"""

from typing import TYPE_CHECKING, Annotated

import typer

from ...base.errors import UsageError
from ..options import QUOTE_THE_COMMAND, AllowWrites, FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile, with_consent
from ..output import Output, checked_outputs
from ..progress import trial_lines

if TYPE_CHECKING:
    from ...base.results import ResumeCheck


def check_resume(
    context: typer.Context,
    resume: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Your command that resumes. {checkpoint} is what --fresh saved."),
    ] = None,
    fresh: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Your command that trains and saves, for the full check.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Steps to compare after the save (default 5, or 40 if quick).")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept a difference in this. May be repeated.")
    ] = None,
    max_trials: Annotated[int, typer.Option(metavar="N", help="Start your commands at most this often.")] = 6,
    wait_for_save: Annotated[
        bool, typer.Option("--wait-for-save", help="Do not bring the save forward, and wait however long it takes.")
    ] = False,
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
    Examples:
      ckpt-doctor check-resume --resume "python train.py --resume last.pt"
      ckpt-doctor check-resume --fresh "python train.py" \\
                               --resume "python train.py --resume {checkpoint}"
    """
    from ...render.document import Document
    from . import check as api
    from .report import check_resume_document

    if context.args or resume is None:
        raise UsageError(QUOTE_THE_COMMAND)
    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, []), fail_on.value)

    def run(allowed: bool) -> "ResumeCheck":
        return api.check_resume(
            fresh,
            resume,
            steps=steps,
            ignore=ignore or (),
            max_trials=max_trials,
            wait_for_save=wait_for_save,
            timeout=timeout,
            allow_writes=allowed,
            progress=trial_lines(),
            on_verdict=lambda verdict: output.begin(Document("", verdict, [])),
        )

    result = with_consent(run, allow_writes)
    return output.emit(result, lambda: check_resume_document(result))
