"""Writing a command's result, and never over a file of the user's."""

import json
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TextIO

from ..base.errors import UsageError
from ..base.warn import say
from ..checkpoints.storage.paths import local_path, temporary_name
from ..recording.snapshots import is_our_snapshot

if TYPE_CHECKING:
    from ..base.results import Result
    from ..render.document import Document

_MAX_WIDTH = 100
_NOT_CHECKED = 2
# How each kind of file that we write begins. Only such a file is ever replaced.
_OUR_OPENINGS = {
    "--html": re.compile(rb"<!doctype html>.*Content-Security-Policy.*<title>ckpt-doctor ", re.DOTALL),
    "--markdown": re.compile(rb"## ckpt-doctor (inspect |[a-z-]+\s+\*\*)"),
    "--output": re.compile(rb'\{"event":"recording"'),
}
_OPENING_BYTES = 400
# patch and git apply skip a line before the diff. The checksum shows whether the user has since edited the file.
_PATCH_MARK = "# Written by ckpt-doctor compare-resume. Checksum: "


@dataclass
class Output:
    as_json: bool
    files: dict[str, str]
    fail_on: str
    _begun: "Document | None" = None

    def begin(self, opening: "Document") -> None:
        """Print the report's opening before the rest is known. With --json it goes to standard error."""
        stream = sys.stderr if self.as_json else sys.stdout
        _print(opening, stream)
        stream.flush()
        self._begun = opening

    def emit(self, result: "Result", document: "Callable[[], Document]") -> int:
        """Print and write the result, and give the exit status."""
        from ..base.findings import SEVERITY_ORDER
        from ..base.results import TrialsResult

        node = result.node if isinstance(result, TrialsResult) else None
        if self.as_json:
            print(json.dumps(_finite(result.to_dict()), indent=2))
        elif node:
            # Their output often goes to one log.
            say(f"the report is on node 0. {result.verdict}")
        else:
            _print(self._not_yet_printed(document()), sys.stdout)
        for flag, path in self.files.items():
            if flag in ("--html", "--markdown"):
                _write(flag, path, document(), is_shared=bool(node))
        worst = max((SEVERITY_ORDER[item.severity] for item in result.findings), default=0)
        if worst < SEVERITY_ORDER["error"] and _could_not_check(result):
            return _NOT_CHECKED
        return int(worst >= SEVERITY_ORDER[self.fail_on])

    def _not_yet_printed(self, document: "Document") -> "Document":
        if self._begun is None:
            return document
        verdict = "" if document.verdict == self._begun.verdict else document.verdict
        blocks = [block for block in document.blocks if block not in self._begun.blocks]
        return replace(document, verdict=verdict, blocks=blocks)


def _could_not_check(result: "Result") -> bool:
    """Whether the command has no answer to what it was asked. That must not pass in CI."""
    from ..base.results import Comparison, ResumeCheck
    from ..base.strategies import AS_WRITTEN

    if isinstance(result, ResumeCheck):
        # The resume command alone can show that something is lost, and never that nothing is.
        return result.exact is None and not (result.start_ups == 1 and result.parts)
    if isinstance(result, Comparison):
        fresh, *others = result.trials
        resumes = [trial for trial in others if trial.strategy == AS_WRITTEN] or others
        if fresh.status != "ok" or all(trial.status != "ok" for trial in resumes):
            return True
    return any(item.code in ("not-comparable", "nothing-recorded") for item in result.findings)


def terminal_width() -> int:
    return max(40, min(_MAX_WIDTH, shutil.get_terminal_size().columns))


def _finite(value: object) -> object:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _print(document: "Document", stream: TextIO) -> None:
    from ..render.terminal import print_in_colour, render_text

    if not stream.isatty():
        stream.write(render_text(document))
        return
    width = terminal_width()
    if os.environ.get("NO_COLOR"):
        stream.write(render_text(document, width))
    else:
        print_in_colour(document, width, stream)


def _write(flag: str, path: str, document: "Document", is_shared: bool) -> None:
    if flag == "--html":
        from ..render.html import render_html as render
    else:
        from ..render.markdown import render_markdown as render
    real = os.path.realpath(path)
    if not is_shared or (os.path.exists(real) and not os.path.isfile(real)):
        return write_text(flag, path, render(document))
    # Another node may be writing the same file, and the two texts must not mix.
    own = os.path.join(os.path.dirname(real), temporary_name(os.path.basename(real)))
    write_text(flag, own, render(document))
    os.replace(own, real)


def write_text(flag: str, path: str, text: str) -> None:
    try:
        # A patch keeps the line endings and the bytes of the file that it is for.
        with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"{flag} {path} could not be written: {error.strerror}.") from None


def checked_outputs(paths: dict[str, str | None], inputs: Iterable[str] = (), destination: str = "") -> dict[str, str]:
    """The paths by flag, checked before any work is done."""
    checked: dict[str, str] = {}
    taken = {os.path.realpath(os.path.expanduser(path)): "an input" for path in inputs}
    if destination:
        taken[os.path.realpath(os.path.expanduser(destination))] = "the destination"
    for flag, given in paths.items():
        if given is None:
            continue
        path = checked[flag] = local_path(given)
        real = os.path.realpath(path)
        if real in taken:
            raise UsageError(f"{flag} {given} would overwrite {taken[real]}. Choose another file.")
        taken[real] = f"the file of {flag}"
        if os.path.isdir(path) or not given:
            raise UsageError(f"{flag} {given} is a folder. Give a file name.")
        if not os.path.isdir(os.path.dirname(real)):
            raise UsageError(f"{flag} {given}: its folder does not exist. Create it first.")
        if not os.access(path if os.path.exists(path) else os.path.dirname(real), os.W_OK):
            raise UsageError(f"{flag} {given} cannot be written. Check its permissions.")
        if os.path.isfile(path) and os.path.getsize(path) and not _is_ours(flag, path):
            raise UsageError(
                f"{flag} {given} would overwrite a file that is not recognised as an earlier output of {flag}, and "
                "may hold your own work. Choose another, or delete it."
            )
    return checked


def marked_patch(patch: str) -> str:
    """With a first line by which a later run knows that it may replace the file."""
    return _patch_heading(patch.encode(errors="surrogateescape")) + patch


def _patch_heading(patch: bytes) -> str:
    return f"{_PATCH_MARK}{zlib.crc32(patch):08x}\n"


def _is_ours(flag: str, path: str) -> bool:
    if not os.access(path, os.R_OK):
        return False
    if flag == "--snapshot":
        return is_our_snapshot(path)
    with open(path, "rb") as file:
        if flag == "--patch":
            heading = file.readline(_OPENING_BYTES)
            return heading.startswith(_PATCH_MARK.encode()) and heading == _patch_heading(file.read()).encode()
        return bool(_OUR_OPENINGS[flag].match(file.read(_OPENING_BYTES)))
