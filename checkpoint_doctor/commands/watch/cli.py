"""ckpt-doctor watch, and ckpt-doctor report, which reads its recording again."""

from typing import Annotated

import typer

from ...base.warn import say
from ..options import AllowWrites, FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile, with_consent
from ..output import Output, checked_outputs
from ..progress import trial_lines

_TIMED_OUT = 124


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")],
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="Stop after N updates, and keep nothing that it saves."),
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Keep the recording, for report and diff.")] = None,
    fingerprint: Annotated[
        bool, typer.Option("--fingerprint", help="Record checksums of each step's values, for diff. Slow.")
    ] = False,
    snapshot: Annotated[
        str | None, typer.Option(metavar="FILE", help="On CUDA, save a snapshot for PyTorch's memory viewer.")
    ] = None,
    try_fixes: Annotated[
        bool,
        typer.Option(
            "--try-fixes",
            help="Run again with each suggested fix, and measure it. Runs 30 steps unless --steps says otherwise.",
        ),
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop the command after this long, but not during a save.")
    ] = None,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="On CUDA, act as a smaller card, such as 16GiB.")
    ] = None,
    allow_writes: AllowWrites = False,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Run a training command and say where its memory goes: what holds a checkpoint, what grows, what sets the peak.

    \b
    Examples:
      ckpt-doctor watch --steps 50 -- python train.py --resume last.pt
      ckpt-doctor watch --output run.jsonl -- torchrun --nproc-per-node 4 train.py
      ckpt-doctor watch --try-fixes -- python train.py
    """
    from . import runs as api
    from .report import run_document

    named = [word.rpartition("=")[2] for word in command]
    files = checked_outputs({"--html": html, "--markdown": markdown, "--output": output, "--snapshot": snapshot}, named)
    # Not a bar, since the script's own output shares the terminal.
    lines = trial_lines() if try_fixes else _say_that_it_is_a_trial
    result = with_consent(
        lambda allowed: api.watch(
            command,
            steps=steps,
            output=files.get("--output"),
            fingerprint=fingerprint,
            snapshot=files.get("--snapshot"),
            try_fixes=try_fixes,
            timeout=timeout,
            memory_limit=memory_limit,
            allow_writes=allowed,
            script_output="stderr" if as_json else "terminal",
            progress=lines if steps or try_fixes else None,
        ),
        allow_writes,
    )
    if not as_json:
        print()
    status = Output(as_json, files, fail_on.value).emit(result, lambda: run_document(result))
    return result.exit_status or (_TIMED_OUT if result.timed_out else status)


def _say_that_it_is_a_trial(label: str, done: int, total: int) -> None:
    """The script's own output will say that it has saved."""
    say("with --steps this is a trial, and what it saves is not kept.")


def report(
    recordings: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="A recording from watch --output, one for each node, or a PyTorch memory snapshot."
        ),
    ],
    memory_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The card to forecast a resume against, or the limit that a snapshot's run had."
        ),
    ] = None,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Read a recording again, or explain one of PyTorch's memory snapshots, on any machine.

    \b
    Examples:
      ckpt-doctor report run.jsonl
      ckpt-doctor report run.jsonl --html run.html
      ckpt-doctor report node0.jsonl node1.jsonl
      ckpt-doctor report snapshot.pickle
    """
    from ..report_parts import snapshot_document
    from . import recordings as api
    from .report import run_document

    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, recordings), fail_on.value)
    result = api.report(recordings, memory_limit)
    document = snapshot_document if api.is_snapshot(recordings[0]) else run_document
    return output.emit(result, lambda: document(result))
