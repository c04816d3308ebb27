"""What a command says on standard error while it works."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..base.results import Progress
from ..base.warn import say

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 2


class _Bar:
    def __init__(self, display: "rich.progress.Progress") -> None:
        self.display, self._task = display, display.add_task("", total=None)

    def __call__(self, label: str, done: int, total: int) -> None:
        self.display.update(self._task, description=label, completed=done, total=total)


@contextlib.contextmanager
def progress_bar(lines: Progress | None) -> Iterator[Progress | None]:
    """A bar on standard error, or `lines` where that is not a terminal. With None, there is no progress to show."""
    if lines is None or not sys.stderr.isatty():
        yield lines
        return
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Display

    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Display(*columns, console=Console(stderr=True), transient=True) as display:
        yield _Bar(display)


@contextlib.contextmanager
def paused(progress: Progress | None) -> Iterator[None]:
    """For printing to standard output, which a bar takes over while it shows."""
    if isinstance(progress, _Bar):
        progress.display.stop()
    yield
    if isinstance(progress, _Bar):
        progress.display.start()


def percent_lines() -> Progress:
    """A line for each further tenth of the work, at most every few seconds. Quick work prints none."""
    last_tenth, last_time = -1, time.monotonic()

    def show(label: str, done: int, total: int) -> None:
        nonlocal last_tenth, last_time
        percent, now = 100 * done // max(total, done, 1), time.monotonic()
        if percent // 10 > last_tenth and now - last_time >= _SECONDS_BETWEEN_LINES:
            last_tenth, last_time = percent // 10, now
            say(f"{label} ({percent}% done)")

    return show


def trial_lines(skip_first: bool = False) -> Progress:
    """A line as each trial starts. It has no percentage, since the results decide how many trials there are."""
    last_label: str | None = None
    started: set[int] = set()

    def show(label: str, done: int, total: int) -> None:
        nonlocal last_label
        if (done or not skip_first) and (label != last_label or done not in started):
            last_label = label
            started.add(done)
            say(f"{label} (trial {len(started)})")

    return show
