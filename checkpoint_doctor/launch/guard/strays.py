"""Stops a trial in which a Python has dropped our start-up hook. We could neither measure it nor cut it short."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from ...base.errors import RunError
from ...recording.guard_plan import GuardPlan
from ..children import process_tree

# Importing torch takes several times as long, and begins by loading this library.
_CHECK_SECONDS = 0.2
_TORCH_LIBRARY = b"libtorch_python"


class StrayCheck:
    """A wrapper can drop the start-up hook in more ways than shims can repair, so this looks at the result."""

    def __init__(self, plan: GuardPlan) -> None:
        self._plan = plan
        self._checked_at = 0.0
        self._with_torch: set[int] = set()

    def __call__(self, command_pid: int) -> None:
        if time.monotonic() - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        for process in process_tree(command_pid):
            # A process may end at any moment, and only Linux lists its libraries.
            with contextlib.suppress(psutil.Error, OSError):
                self._check(process)

    def _check(self, process: psutil.Process) -> None:
        if process.pid in self._with_torch or _TORCH_LIBRARY not in Path(f"/proc/{process.pid}/maps").read_bytes():
            return
        self._with_torch.add(process.pid)
        if os.path.exists(self._plan.guarded_path(process.pid)):
            return
        # A fork, such as a loader's worker or a fork server's, has its parent's hook and command line.
        parent = psutil.Process(process.ppid())
        is_fork = parent.cmdline() == process.cmdline() and os.path.exists(self._plan.guarded_path(parent.pid))
        if not is_fork and parent.pid not in self._with_torch:
            raise RunError(
                "The command was stopped, because it imported torch in a Python that ckpt-doctor cannot follow. "
                "If the command or a wrapper sets PYTHONPATH, keep what it held, as in PYTHONPATH=$PYTHONPATH:src. "
                "Start Python without -I, -E and -S, and not inside a new container."
            )
