"""Running a child so that nothing of it outlives the call."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import psutil

from ..base.errors import UsageError
from ..base.secrets import hide_in_command, hide_in_log
from ..recording.events import Ending

_STARTED_BY = {".py": "python", ".sh": "bash"}
_POLL_SECONDS = 0.05
_SCAN_SECONDS = 1.0
_GRACE_SECONDS = 3.0
_INTERRUPTS = [item for item in signal.Signals if item.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# By these a scheduler asks a job to save. Slurm and Kubernetes send them only to the process that they started.
_FOR_THE_JOB = [item for item in signal.Signals if item.name in ("SIGTERM", "SIGUSR1", "SIGUSR2")]
# Changes to our own environment. None unsets a variable.
Variables = Mapping[str, str | None]


@dataclass
class Start:
    """How to start a child."""

    command: list[str]
    environment: dict[str, str]
    # Gets its pid many times a second, and may raise.
    check: Callable[[int], None] | None = None
    # It inherits these.
    descriptors: tuple[int, ...] = ()
    cwd: str | None = None


def environment_with(changes: Variables | None) -> dict[str, str]:
    for name, value in (changes or {}).items():
        is_text = isinstance(name, str) and isinstance(value, str | os.PathLike | None)
        if not is_text or not name or "=" in name or "\0" in f"{name}{value}":
            raise UsageError(f"env cannot set {name!r}. Give each name a string, or None to unset it.")
        # A secret among them is then hidden wherever it is shown.
        hide_in_command([f"{name}={value or ''}"])
    merged = {**os.environ, **(changes or {})}
    return {name: os.fspath(value) for name, value in merged.items() if value is not None}


def with_program_found(command: list[str], environment: Mapping[str, str]) -> list[str]:
    """Windows looks beside our own interpreter before it looks on the PATH, and would leave a virtual environment."""
    is_bare = sys.platform == "win32" and not os.path.dirname(command[0])
    return [(is_bare and shutil.which(command[0], path=environment.get("PATH"))) or command[0], *command[1:]]


def cannot_run(program: str, error: Exception | None = None, cwd: str | None = None) -> UsageError:
    path, shown = os.path.join(cwd or "", program), hide_in_log(program)
    reason, example = "no such program", "python train.py"
    if os.path.isfile(path) and not (os.path.dirname(program) and os.access(path, os.X_OK)):
        reason = "it is a file, not a command"
        example = f"{_STARTED_BY.get(os.path.splitext(program)[1], 'python train.py --resume')} {shlex.quote(shown)}"
    elif error and not isinstance(error, FileNotFoundError):
        reason = str(getattr(error, "strerror", error))
    return UsageError(f"Cannot run {shown!r}: {reason}. Give the whole command, such as: {example}")


def run_child(
    start: Start,
    should_stop: Callable[[int], str | None],
    stdout: IO[bytes] | int | None = None,
    stderr: IO[bytes] | int | None = None,
    foreground: bool = False,
    is_real_run: bool = False,
) -> Ending:
    """Wait for the command, or stop it once `should_stop`, which gets its pid, gives a reason.

    In the `foreground` it keeps the terminal: it reads standard input, and gets Ctrl-C itself and decides what to do.
    A real run also gets a scheduler's signals, and may take its time to save.
    """
    child = None
    # Descendants are remembered, since torchrun's workers have sessions of their own and outlive a killed parent.
    family: set[psutil.Process] = set()
    scanned, interrupts, ended_by_itself = 0.0, 0, False
    to_pass_on: list[int] = []
    was_signalled = False
    try:
        # An interrupt between the fork and the assignment would leave a child that nothing stops.
        with _interrupts_held():
            try:
                child = subprocess.Popen(
                    with_program_found(start.command, start.environment),
                    env=start.environment,
                    cwd=start.cwd,
                    stdin=None if foreground else subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=start.descriptors,
                    start_new_session=not foreground,
                )
            except OSError as error:
                raise cannot_run(start.command[0], error, start.cwd) from None
        with _noted_in(to_pass_on, _FOR_THE_JOB if is_real_run and foreground else []):
            while True:
                try:
                    if time.monotonic() - scanned > _SCAN_SECONDS:
                        family, scanned = _with_descendants(family, child.pid), time.monotonic()
                    while to_pass_on:
                        child.send_signal(to_pass_on.pop(0))
                        was_signalled = True
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        status = child.wait(_POLL_SECONDS)
                        ended_by_itself = status == 0 or was_signalled
                        return Ending(status=status, signal=_signal_name(status))
                    if start.check:
                        start.check(child.pid)
                    if reason := should_stop(child.pid):
                        return Ending(status=None, stopped_because=reason)
                except KeyboardInterrupt:
                    interrupts += 1
                    if not foreground or interrupts > 1:
                        raise
                    if not _has_terminal():
                        child.send_signal(signal.SIGINT)
    finally:
        # What a finished script left running on purpose, such as an upload, is its own business.
        if child is not None and not (is_real_run and ended_by_itself):
            _stop(child, family, whole_group=not foreground)


def _signal_name(status: int) -> str | None:
    if status >= 0:
        return None
    return next((item.name for item in signal.Signals if item == -status), f"signal {-status}")


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Their handlers run on leaving. A signal mask would not do: the child would inherit it."""
    arrived: list[int] = []
    try:
        with _noted_in(arrived, [number for number in _INTERRUPTS if callable(signal.getsignal(number))]):
            yield
    finally:
        for received in arrived:
            signal.raise_signal(received)


@contextlib.contextmanager
def _noted_in(arrived: list[int], numbers: list[signal.Signals]) -> Iterator[None]:
    handles_signals = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in numbers if handles_signals}
    try:
        for number in handlers:
            signal.signal(number, lambda received, _: arrived.append(received))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_terminal() -> bool:
    """Whether a Ctrl-C that reached us came from a terminal, which sent it to the child as well."""
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except (OSError, AttributeError):
        return os.name == "nt"


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and its descendants, parents first. It is empty once the process has gone."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _with_descendants(known: set[psutil.Process], pid: int) -> set[psutil.Process]:
    return {process for process in known if process.is_running()}.union(process_tree(pid)[1:])


def _stop(child: "subprocess.Popen[bytes]", family: set[psutil.Process], whole_group: bool) -> None:
    if child.poll() is None:
        family = _with_descendants(family, child.pid)
    # No SIGTERM first: many trainers answer it by saving a checkpoint.
    child.kill()
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    if whole_group and hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
