"""Ends a user's real run at its --timeout, but never in the middle of a save."""

import contextlib
import os
import time

import psutil

from ..base.warn import say
from ..recording.plan import STOPPED, TIME_IS_UP
from .children import process_tree

# How long a run may take to reach its next backward pass, where it waits for us.
_GRACE_SECONDS = 5.0
# A save of several files has pauses between them, and a file may be open for a while between two writes.
_PAUSE_SECONDS, _IDLE_SECONDS = 1.5, 10.0
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".bin", ".pkl", ".distcp", ".npy", ".npz")
_LOG_NAMES = ("tfevents", ".wandb", ".log", ".db", ".sqlite")


class TimeLimit:
    def __init__(self, signals: str) -> None:
        self._signals, self._began = signals, time.monotonic()
        self._last_saving = self._began
        self._announced: set[str] = set()
        open(os.path.join(signals, TIME_IS_UP), "w").close()

    def is_quiet(self, pid: int) -> bool:
        now = time.monotonic()
        if self._is_saving(process_tree(pid)):
            self._last_saving = now
        has_arrived = any(name.startswith(STOPPED) for name in os.listdir(self._signals))
        return now - self._last_saving >= _PAUSE_SECONDS and (has_arrived or now - self._began >= _GRACE_SECONDS)

    def freeze(self, pid: int) -> bool:
        """So that no save can begin before the command is killed. False, and it goes on, if one has just begun."""
        processes = process_tree(pid)
        _each(processes, "suspend")
        if is_saving := self._is_saving(processes):
            _each(processes, "resume")
        return not is_saving

    def _is_saving(self, processes: list[psutil.Process]) -> bool:
        paths = [path for process in processes for path in _open_for_writing(process) if _is_being_saved(path)]
        for path in set(paths) - self._announced if time.monotonic() - self._began > _GRACE_SECONDS else ():
            self._announced.add(path)
            say(f"--timeout has passed. Waiting until {path} is saved.")
        return bool(paths)


def _each(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            getattr(process, action)()


def _open_for_writing(process: psutil.Process) -> list[str]:
    try:
        files = process.open_files()
    except (psutil.Error, OSError):
        return []
    # Only Linux gives the mode. A mapped data set is open for reading too.
    return [file.path for file in files if getattr(file, "mode", "w") in ("w", "r+") and file.fd not in (1, 2)]


def _is_being_saved(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            head, age = file.read(512), time.time() - os.path.getmtime(path)
    except OSError:
        return False
    is_text = bool(head) and b"\0" not in head and not head.startswith(b"\x80")
    if is_text or path.startswith("/dev/shm/") or any(name in os.path.basename(path) for name in _LOG_NAMES):
        return False
    # A stalled disk can keep a checkpoint waiting for minutes.
    return age < _IDLE_SECONDS * (60 if path.endswith(_CHECKPOINT_SUFFIXES) or head.startswith(b"PK") else 1)
