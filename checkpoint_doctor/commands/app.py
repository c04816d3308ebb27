"""The commands, as typer knows them, and how their --help looks."""

import functools
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from .. import __version__
from .check_resume.cli import check_resume
from .compare_resume.cli import compare_resume
from .convert.cli import convert
from .diff.cli import diff
from .inspect.cli import inspect
from .repair.cli import repair
from .run import run
from .watch.cli import report, watch


class PlainHelpCommand(TyperCommand):
    """Shows each argument as its metavar alone. typer would add brackets and the Python type."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.get_params(ctx) if param.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                name, text = record
                if param.param_type_name == "argument":
                    sections["Arguments"].append((str(param.metavar), text))
                else:
                    sections["Options"].append((name, text))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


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


# So that a command without its quotes gets an error that says so.
_TAKES_QUOTED = {"allow_extra_args": True}
_command(short_help="Check that a resume continues the run, or name what it lost.", context_settings=_TAKES_QUOTED)(
    check_resume
)
_command(short_help="Say why a resume needs more memory, and try fixes.", context_settings=_TAKES_QUOTED)(
    compare_resume
)
_command(short_help="Say where a training command's memory goes.", context_settings=_TAKES_A_COMMAND)(watch)
_command(short_help="Report on a recording or a memory snapshot.")(report)
_command(short_help="Train with a lean resume, and saves that a kill cannot cut.", context_settings=_TAKES_A_COMMAND)(
    run
)
_command(short_help="Say what a checkpoint holds, and what is wrong with it.")(inspect)
_command(short_help="Write a copy of a checkpoint with its faults mended.")(repair)
_command(short_help="Merge, trim or cast a checkpoint into one file.")(convert)
_command(short_help="Say how two checkpoints, or two recorded runs, differ.")(diff)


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
    """Find out why a PyTorch resume goes wrong, cure it, and mend the checkpoint.

    \b
    Examples:
      ckpt-doctor check-resume --resume "python train.py --resume last.pt"
      ckpt-doctor compare-resume --resume "python train.py --resume last.pt"
      ckpt-doctor run --exact -- python train.py --resume last.pt
      ckpt-doctor inspect last.pt
      ckpt-doctor repair last.pt mended.pt
    """
