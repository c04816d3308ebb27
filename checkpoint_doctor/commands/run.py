"""ckpt-doctor run"""

import os
import re
import signal
import subprocess
import sys
from typing import Annotated

import typer

from ..base.warn import say


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")],
    exact: Annotated[
        bool,
        typer.Option(
            "--exact",
            help="Also make the script's resumes continue its random numbers and its data. Use it from the start.",
        ),
    ] = False,
    expandable_segments: Annotated[
        bool,
        typer.Option(
            "--expandable-segments",
            help="Also let the CUDA allocator grow its segments. This saves more, and can break CUDA IPC and RDMA.",
        ),
    ] = False,
) -> int:
    """Run your real training with its resume cured: a loaded checkpoint takes no memory until it is used, and a kill
    during a save leaves the earlier file whole.

    \b
    Examples:
      ckpt-doctor run -- python train.py --resume last.pt
      ckpt-doctor run --exact -- python train.py
      ckpt-doctor run --expandable-segments -- torchrun --nproc-per-node 8 train.py
    """
    from ..fixes.expandable_segments import add_expandable_segments
    from ..launch.start_up_hook import with_cure

    if flag := _flag_that_drops_the_cure(command):
        say(
            f"every load is left to torch, because Python's {flag} keeps the cure from starting. "
            "Leave it out, or call enable_safe_resume() in the script."
        )
    environment = with_cure(command, exact)
    if expandable_segments:
        add_expandable_segments(environment)
    try:
        return _become(command, environment)
    except (OSError, ValueError) as error:
        from ..launch.children import cannot_run

        raise cannot_run(command[0], error) from None


def _flag_that_drops_the_cure(command: list[str]) -> str | None:
    """With these, Python ignores PYTHONPATH or imports no sitecustomize."""
    if not os.path.basename(command[0]).startswith("python"):
        return None
    words = iter(command[1:])
    for word in words:
        if found := re.match(r"-[bBdiOPqRsuvx]*([EIS])", word):
            return f"-{found[1]}"
        if re.fullmatch(r"-[bBdiOPqRsuvx]*[WX]", word):
            next(words, None)
        elif not re.fullmatch(r"-[bBdiOPqRsuvx]+([WX].+)?|-[WX].+", word):
            break
    return None


def _become(command: list[str], environment: dict[str, str]) -> int:
    """The command takes this process's place, so its signals, streams and exit status are its own."""
    if sys.platform == "win32":
        from ..launch.children import with_program_found

        return subprocess.call(with_program_found(command, environment), env=environment)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
