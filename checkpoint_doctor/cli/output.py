"""Writing a command's result."""

import json
import math
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TextIO

from ..core.errors import UsageError

if TYPE_CHECKING:
    from ..core.results import Result
    from ..report.document import Document


_MAX_WIDTH = 100
_NOT_CHECKED = 2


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
        from ..core.finding import SEVERITY_ORDER

        if self.as_json:
            print(json.dumps(_finite(result.to_dict()), indent=2))
        else:
            _print(self._not_yet_printed(document()), sys.stdout)
        for flag, path in self.files.items():
            if flag in ("--html", "--markdown"):
                _write(flag, path, document())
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
    from ..core.results import Comparison
    from ..core.resume_check import ResumeCheck
    from ..core.strategies import AS_WRITTEN

    if isinstance(result, ResumeCheck):
        return result.exact is None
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
    from ..report.terminal import print_in_colour, render_text

    if not stream.isatty():
        stream.write(render_text(document))
        return
    width = terminal_width()
    if os.environ.get("NO_COLOR"):
        stream.write(render_text(document, width))
    else:
        print_in_colour(document, width, stream)


def _write(flag: str, path: str, document: "Document") -> None:
    if flag == "--html":
        from ..report.html import render_html as render
    else:
        from ..report.markdown import render_markdown as render
    write_text(flag, path, render(document))


def write_text(flag: str, path: str, text: str) -> None:
    try:
        # A patch keeps the line endings and the bytes of the file that it is for.
        with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"{flag} {path} could not be written: {error.strerror}.") from None
