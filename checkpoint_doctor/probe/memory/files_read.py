"""Records the files that a run opens before its first update, by whatever means it reads them."""

import contextlib
import os
import stat
import sys
from typing import Any

from ...recording.memory_events import FilesRead
from ...recording.places import is_users
from .. import budgets
from ..recorder.observer import Observer
from ..recorder.recorder import Recorder

_CODE = (".py", ".pyc", ".so", ".pyd")


class FilesReadObserver(Observer):
    """An audit hook cannot be removed, so this is only for runs that are stopped after a few steps."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._paths: set[str] = set()
        self._is_on = True
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and self._is_on and not isinstance(args[0], int) and not args[2] & os.O_WRONLY:
            # The working folder may be gone.
            with contextlib.suppress(OSError):
                self._paths.add(os.path.abspath(os.fsdecode(args[0])))
            self._is_on = len(self._paths) < budgets.OPENED_FILES

    def stepped(self, steps: int) -> None:
        if steps == 1:
            self._is_on = False
            sizes = {path: _size(path) for path in list(self._paths) if not path.endswith(_CODE) and is_users(path)}
            largest = sorted(sizes, key=lambda path: -sizes[path])[: budgets.RECORDED_FILES]
            self._recorder.write(FilesRead(sizes={path: sizes[path] for path in largest if sizes[path]}))


def _size(path: str) -> int:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
