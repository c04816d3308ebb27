"""The files with a fix's changes made, and their unified diff."""

import difflib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...base.secrets import hide_secrets
from .changes import Change
from .files import SourceFile

_CONTEXT_LINES = 3


@dataclass(frozen=True)
class Patch:
    text: str
    # Where `patch -p1` applies it: the working folder, unless a file is outside that, which patch refuses.
    folder: str


def rewritten(changes: Sequence[Change]) -> dict[SourceFile, bytes]:
    """The new contents of each file that changes."""
    # LibCST takes most of a second to import.
    from .transformer import transformed

    distinct = list(dict.fromkeys(changes))
    files = dict.fromkeys(change.file for change in distinct)
    return {file: transformed(file, [change for change in distinct if change.file is file]) for file in files}


def patch_of(edited: Mapping[SourceFile, bytes], working_folder: str) -> Patch:
    folders = [os.path.dirname(file.path) for file in edited]
    is_inside = all(Path(folder).is_relative_to(working_folder) for folder in folders)
    folder = working_folder if is_inside else os.path.commonpath(folders)
    diffs = (_diff(os.path.relpath(file.path, folder), file.data, data) for file, data in edited.items())
    return Patch("".join(diffs), folder)


def _diff(name: str, old: bytes, new: bytes) -> str:
    # A patch travels as UTF-8, and must match the file's bytes. So it leaves out context in any other encoding,
    # or with a secret in it.
    for context in range(_CONTEXT_LINES, -1, -1):
        hunks = b"".join(_hunks(old, new, context))
        if hide_secrets(hunks.decode(errors="ignore")).encode() == hunks:
            break
    return f"--- {_quoted('a/' + name)}\n+++ {_quoted('b/' + name)}\n{hunks.decode(errors='surrogateescape')}"


def _hunks(old: bytes, new: bytes, context: int) -> Iterator[bytes]:
    lines = difflib.diff_bytes(difflib.unified_diff, list(io.BytesIO(old)), list(io.BytesIO(new)), n=context)
    for line in list(lines)[2:]:
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) if any(letter in name for letter in ' \t\n"\\') else name
