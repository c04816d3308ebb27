"""The ckpt-doctor command. Errors are caught once, here."""

import io
import os
import signal
import sys
from typing import NoReturn

from ..base.errors import CheckpointError
from .app import app
from .output import terminal_width

_BAD_INPUT = 2


def _terminated(number: int, _: object) -> NoReturn:
    # Unwinding stops the children and removes the temporary files.
    sys.exit(128 + number)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _terminated)
    try:
        app(prog_name="ckpt-doctor")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except CheckpointError as error:
        from ..render.terminal import error_text

        print(error_text(str(error), terminal_width() if sys.stderr.isatty() else None), file=sys.stderr)
        sys.exit(_BAD_INPUT)
