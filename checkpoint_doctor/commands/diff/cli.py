"""ckpt-doctor diff"""

import os
from typing import Annotated

import typer

from ...base.errors import UsageError
from ...checkpoints.storage.paths import shown
from ..options import FailLevel, FailOn, HtmlFile, JsonFlag, MarkdownFile, OnlySections
from ..output import Output, checked_outputs
from ..progress import percent_lines, progress_bar


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint, or a file from watch --output.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another of the same kind.")],
    only: OnlySections = None,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
    fail_on: FailLevel = FailOn.error,
) -> int:
    """Say which keys, settings and values of two checkpoints differ, and by how much. For two recordings, say why one
    run needs more memory than the other, and where their values diverge.

    \b
    Examples:
      ckpt-doctor diff a.pt b.pt
      ckpt-doctor diff out/checkpoint-500 model.safetensors --only model
      ckpt-doctor watch --fingerprint --steps 20 --output a.jsonl -- python a.py
      ckpt-doctor watch --fingerprint --steps 20 --output b.jsonl -- python b.py
      ckpt-doctor diff a.jsonl b.jsonl
    """
    output = Output(as_json, checked_outputs({"--html": html, "--markdown": markdown}, [a, b]), fail_on.value)
    if are_checkpoints(a, b):
        from ..changes_report import checkpoint_diff_document
        from .checkpoints import diff_checkpoints

        with progress_bar(percent_lines()) as progress:
            found = diff_checkpoints(a, b, only=only, progress=progress)
        return output.emit(found, lambda: checkpoint_diff_document(found))
    from .recordings import diff_recordings
    from .report import diff_document

    if only:
        raise UsageError("--only chooses the sections of checkpoints, and these are recordings. Leave it out.")
    result = diff_recordings(a, b)
    return output.emit(result, lambda: diff_document(result))


def are_checkpoints(*paths: str) -> bool:
    """Beside a recording, anything else is for the recordings' reader to refuse, unless it is named as a checkpoint."""
    from ...recording.reader import is_recording
    from ...recording.saved_paths import CHECKPOINT_SUFFIXES

    recordings = [path for path in paths if path.endswith(".jsonl") or is_recording(os.path.expanduser(path))]
    others = [path for path in paths if path not in recordings and path.endswith(CHECKPOINT_SUFFIXES)]
    if recordings and others:
        raise UsageError(f"{recordings[0]} is a recording, and {shown(others[0])} is not. Give two of one kind.")
    return not recordings
