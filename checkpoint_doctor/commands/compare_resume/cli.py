"""ckpt-doctor compare-resume"""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from ...base.errors import UsageError
from ..options import QUOTE_THE_COMMAND, AllowWrites, FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile, with_consent
from ..output import Output, checked_outputs, marked_patch, write_text
from ..progress import paused, progress_bar, trial_lines

if TYPE_CHECKING:
    from ...base.results import Comparison


def compare_resume(
    context: typer.Context,
    checkpoint: Annotated[
        str | None, typer.Argument(metavar="[CHECKPOINT]", help="Measure this file, with stand-ins for the model.")
    ] = None,
    workload: Annotated[
        str | None, typer.Option(metavar="NAME", help="gpt (the default), vae, mlp, or file.py:function.")
    ] = None,
    fresh: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Your command that trains from scratch. Without it, that is forecast."),
    ] = None,
    resume: Annotated[str | None, typer.Option(metavar="COMMAND", help="Your command that resumes.")] = None,
    strategy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Measure only these. Repeat it, use commas, or say all.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = "auto",
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="Passed to the workload.")] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Updating steps to measure.")] = 3,
    full_size: Annotated[
        bool, typer.Option("--full-size", help="A built-in workload at full size: about 14 GiB of GPU memory.")
    ] = False,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Act as a smaller card, such as 16GiB.")
    ] = None,
    find_batch_size: Annotated[
        bool, typer.Option("--find-batch-size", help="Find the largest batch that trains under each strategy.")
    ] = False,
    find_memory_limit: Annotated[
        bool, typer.Option("--find-memory-limit", help="Confirm each need with real runs under a memory limit.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help=(
                "Stop a trial that is silent this long (default 300), or your command after this long (default never)."
            ),
        ),
    ] = None,
    show_code: Annotated[bool, typer.Option("--show-code", help="Print the lines that each strategy ran.")] = False,
    patch: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the smallest edit that worked, for patch -p1.")
    ] = None,
    allow_writes: AllowWrites = False,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Say why a resume needs more memory than a fresh start, and which fix removes that.

    \b
    Examples:
      ckpt-doctor compare-resume --resume "python train.py --resume last.pt"
      ckpt-doctor compare-resume --fresh "python train.py" \\
                                 --resume "python train.py --resume last.pt"
      ckpt-doctor compare-resume last.pt
      ckpt-doctor compare-resume --workload my.py:build --memory-limit 16GiB
    """
    from ...render.document import Document
    from ..report_parts import cause_blocks
    from . import compare
    from .report import comparison_document

    if context.args or (resume and checkpoint and checkpoint.endswith((".py", ".sh"))):
        raise UsageError(QUOTE_THE_COMMAND)
    if patch is not None and not resume:
        raise UsageError("--patch needs your own script to edit. Give its command as --resume.")
    paths = {"--html": html, "--markdown": markdown, "--patch": patch}
    output = Output(as_json, checked_outputs(paths, [checkpoint] if checkpoint else []), fail_on)

    def run(allowed: bool) -> "Comparison":
        # A workload's first job checks the input, and bad input should give its error alone.
        with progress_bar(trial_lines(skip_first=not resume)) as progress:

            def show_diagnosis(diagnosis: "Comparison") -> None:
                with paused(progress):
                    output.begin(Document("", diagnosis.verdict, cause_blocks(diagnosis)))

            return compare.compare_resume(
                checkpoint,
                workload=workload,
                fresh=fresh,
                resume=resume,
                strategies=strategy,
                device=device,
                batch_size=batch_size,
                steps=steps,
                full_size=full_size,
                memory_limit=memory_limit,
                find_batch_size=find_batch_size,
                find_memory_limit=find_memory_limit,
                timeout=timeout,
                allow_writes=allowed,
                progress=progress,
                on_diagnosis=show_diagnosis,
            )

    result = with_consent(run, allow_writes)
    if patch is not None and result.patch is None:
        earlier = " What it holds is from before this run." if os.path.isfile(output.files["--patch"]) else ""
        result.notes.append(f"There is no patch, so {patch} was not written.{earlier}")
    patch_file = patch and os.path.expanduser(patch)
    status = output.emit(result, lambda: comparison_document(result, show_code, patch_file, were_named=bool(strategy)))
    if patch is not None and result.patch is not None:
        write_text("--patch", output.files["--patch"], marked_patch(result.patch))
    return status
