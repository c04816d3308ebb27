"""The commands, as typer knows them."""

import functools
import sys
from typing import Annotated, Any, NoReturn

import typer

from .. import __version__
from .check_resume import check_resume
from .compare_resume import compare_resume
from .convert import convert
from .diff import diff
from .help import PlainHelpCommand
from .inspect import inspect
from .repair import repair
from .report import report
from .run import run
from .watch import watch


def _exit_with(status: int, **_: Any) -> NoReturn:
    sys.stdout.flush()
    raise typer.Exit(status)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = functools.partial(app.command, cls=PlainHelpCommand)
# The flags after the user's command are that command's own.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}
_command(short_help="Say what a checkpoint holds and what resuming will cost.")(inspect)
_command(short_help="Measure each way of resuming against a fresh start.")(compare_resume)
_command(short_help="Check that a resume continues the run, or name what it lost.")(check_resume)
_command(short_help="Say where a training command's memory goes.", context_settings=_TAKES_A_COMMAND)(watch)
_command(short_help="Run a training command with its resume cured.", context_settings=_TAKES_A_COMMAND)(run)
_command(short_help="Read a recording again.")(report)
_command(short_help="Say how two checkpoints, or two recorded runs, differ.")(diff)
_command(short_help="Write a copy of a checkpoint with its faults mended.")(repair)
_command(short_help="Merge, trim or cast a checkpoint into one .pt or .safetensors.")(convert)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ckpt-doctor {__version__}")
        raise typer.Exit


@app.callback(result_callback=_exit_with)
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find and remove the extra GPU memory that resuming a PyTorch checkpoint costs.

    \b
    Examples:
      ckpt-doctor compare-resume --fresh "python train.py" \\
                                 --resume "python train.py --resume last.pt"
      ckpt-doctor compare-resume
      ckpt-doctor inspect last.pt
      ckpt-doctor watch --steps 20 -- python train.py --resume last.pt
      ckpt-doctor run -- python train.py --resume last.pt
    """
