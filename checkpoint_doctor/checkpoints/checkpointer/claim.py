"""Keeping a folder to one live job, with nothing but files that can be made, listed and removed.

A job claims the folder with an empty file, and while it lives it removes any other job's. So a newcomer whose claim
disappears has met a live job, and one whose claim stays has met a dead one. A lock of the kernel would not do: stores
have none, some shared disks keep it to one machine, and NFS 3 holds it for ever when that machine dies.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import time
from pathlib import Path

import psutil

from ...base.errors import CheckpointError, UsageError
from ...base.ticker import Ticker
from ...base.warn import warn
from ..storage import entries
from ..storage.atomic import replace_file
from ..storage.paths import is_remote, join

_ANSWER_EVERY_SECONDS = 3.0
_WAIT_SECONDS = 20.0
_NAME = re.compile(r"\.claim-(?P<host>.*)-(?P<machine>[0-9a-f]{12})-(?P<pid>\d{1,9})-[0-9a-f]{8}")


class Claim:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        # A store is listed every few seconds, and that must not cost more with each checkpoint.
        self._place = join(folder, ".claims") if is_remote(folder) else folder
        self._name = ""
        self._process = os.getpid()
        self._answering: Ticker | None = None

    def is_held(self) -> bool:
        """False once another job has taken this one for dead, as after a long suspension."""
        return bool(self._name) and self._process == os.getpid() and self._name in self._claims()

    def take(self) -> None:
        self.release()
        host = re.sub(r"[^\w.-]", "_", socket.gethostname())
        self._process = os.getpid()
        self._name = f".claim-{host}-{_machine()}-{self._process}-{secrets.token_hex(4)}"
        try:
            ended = set(filter(_has_ended, self._claims()))
            self._remove(ended)
            try:
                replace_file(join(self._place, self._name), lambda _: None)
            except CheckpointError as error:
                reason = getattr(error.__cause__, "strerror", None) or str(error)
                raise type(error)(
                    f"{self._folder} cannot be written, so no checkpoint could be saved: {reason}"
                ) from error.__cause__
            self._outlast_rivals(ended)
        except BaseException:
            self.release()
            raise
        self._answering = Ticker(_ANSWER_EVERY_SECONDS, self._answer)

    def release(self) -> None:
        name, self._name = self._name, ""
        answering, self._answering = self._answering, None
        if not name or self._process != os.getpid():
            return
        if answering is not None:
            answering.stop()
        with contextlib.suppress(OSError, CheckpointError):
            entries.remove(join(self._place, name))
            if self._place != self._folder:
                entries.remove_if_empty(self._place)

    def _outlast_rivals(self, ended: set[str]) -> None:
        # Two jobs that start together wait for each other, and must not stop waiting together.
        deadline = time.monotonic() + _WAIT_SECONDS * (1 + secrets.randbelow(250) / 1000)
        rivals: set[str] = set()
        while self._name in (claims := self._claims()):
            if not claims - ended - {self._name}:
                return
            rivals = claims - ended - {self._name}
            if time.monotonic() < deadline:
                time.sleep(_ANSWER_EVERY_SECONDS / 6)
            else:
                self._remove(rivals)
                ended |= rivals
        found = [match for name in sorted(rivals | claims) if (match := _NAME.fullmatch(name))]
        job = f" (process {found[0]['pid']} on {found[0]['host']})" if found else ""
        raise UsageError(
            f"Another job{job} is saving checkpoints in {self._folder}, and each would delete the other's. Give this "
            "one a folder of its own, or stop that one first."
        )

    def _answer(self) -> None:
        with contextlib.suppress(OSError, CheckpointError):
            if (own := self._name) in (claims := self._claims()):
                for name in claims - {own}:
                    entries.remove(join(self._place, name))

    def _claims(self) -> set[str]:
        try:
            return set(filter(_NAME.fullmatch, entries.names_in(self._place)))
        except FileNotFoundError:
            return set()

    def _remove(self, names: set[str]) -> None:
        try:
            for name in names:
                entries.remove(join(self._place, name))
        except (OSError, CheckpointError) as error:
            warn(f"A second job in {self._folder} may go unnoticed, as nothing can be removed there: {error}")


def _machine() -> str:
    """The same for two processes only where a process id means the same to both."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
    with contextlib.suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _has_ended(name: str) -> bool:
    """Whether that is known without waiting. An earlier Checkpointer of this process gives way."""
    match = _NAME.fullmatch(name)
    if match is None or match["machine"] != _machine():
        return False
    pid = int(match["pid"])
    with contextlib.suppress(psutil.Error):
        return pid == os.getpid() or not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return False
