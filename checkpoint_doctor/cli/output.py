"""Writing a command's result, and its progress."""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.errors import UsageError

if TYPE_CHECKING:
    from ..core.results import Result
    from ..report.document import Document


_MAX_WIDTH = 100
# How each kind of file that we write begins. Only such a file is ever replaced.
_OUR_OPENINGS = {
    "--html": b"<title>ckpt-doctor ",
    "--markdown": b"## ckpt-doctor ",
    "--output": b'{"event":"recording"',
}


def checked_outputs(paths: dict[str, str | None], inputs: Iterable[str] = ()) -> dict[str, str]:
    """The paths by flag, checked before any work is done."""
    checked: dict[str, str] = {}
    taken = {os.path.realpath(os.path.expanduser(path)): "an input" for path in inputs}
    for flag, given in paths.items():
        if given is None:
            continue
        path = checked[flag] = os.path.expanduser(given)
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
                f"{flag} {given} would overwrite a file that is not an earlier output of this kind. Choose "
                "another, or delete it."
            )
    return checked


def _is_ours(flag: str, path: str) -> bool:
    with open(path, "rb") as file:
        return flag in _OUR_OPENINGS and _OUR_OPENINGS[flag] in file.read(400)


@dataclass
class Output:
    as_json: bool
    files: dict[str, str]
    fail_on: str

    def emit(self, result: "Result", document: "Callable[[], Document]") -> int:
        """Print and write the result, and give the exit status."""
        from ..core.finding import SEVERITY_ORDER

        if self.as_json:
            print(json.dumps(_finite(result.to_dict()), indent=2))
        else:
            _print(document())
        for flag, path in self.files.items():
            if flag in ("--html", "--markdown"):
                _write(flag, path, document())
        return int(any(SEVERITY_ORDER[item.severity] >= SEVERITY_ORDER[self.fail_on] for item in result.findings))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and value - value != 0 else value


def _print(document: "Document") -> None:
    from ..report.terminal import print_in_colour, render_text

    if not sys.stdout.isatty():
        sys.stdout.write(render_text(document))
        return
    width = max(40, min(_MAX_WIDTH, shutil.get_terminal_size().columns))
    if os.environ.get("NO_COLOR"):
        sys.stdout.write(render_text(document, width))
    else:
        print_in_colour(document, width, sys.stdout)


def _write(flag: str, path: str, document: "Document") -> None:
    if flag == "--html":
        from ..report.html import render_html as render
    else:
        from ..report.markdown import render_markdown as render
    text = render(document)
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"{flag} {path} could not be written: {error.strerror}.") from None


@contextlib.contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Callable[[str, int, int], None] | None]:
    """A bar on standard error, where that is a terminal."""
    if not wanted or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda label, done, total: bar.update(task, description=label, completed=done, total=total)


def announce_guards() -> None:
    notice = (
        "Your command will run several times, for a few steps each. Guarded: what its Python processes write, copy, "
        "rename, link or delete (torch.save and safetensors included) goes to a scratch folder, and WANDB_MODE is "
        "disabled. Not guarded: shell commands, other programs, compiled code that opens files itself (HDF5, SQLite, "
        "LMDB), the caches of torch, Triton and Hugging Face, and anything sent over the network."
    )
    print(textwrap.fill(notice, 80), end="\n\n", file=sys.stderr, flush=True)
