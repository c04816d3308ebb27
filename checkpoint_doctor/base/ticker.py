"""Calling a function at intervals, whatever the main thread is doing."""

import _thread
import os
import threading
from collections.abc import Callable
from contextlib import suppress


class Ticker:
    """Its thread is not one of `threading`'s, so a script that counts or joins all its threads does not wait for it."""

    def __init__(self, seconds: float, tick: Callable[[], object]) -> None:
        self._process = os.getpid()
        self._stopped = threading.Event()
        self._ticking = threading.RLock()
        # Python refuses a new thread while it exits.
        with suppress(RuntimeError):
            _thread.start_new_thread(self._run, (seconds, tick))

    def stop(self) -> None:
        """Returns once no call is under way. A fork has no such thread, and may have copied its locks while held."""
        if self._process != os.getpid():
            return
        self._stopped.set()
        with self._ticking:
            pass

    def _run(self, seconds: float, tick: Callable[[], object]) -> None:
        while not self._stopped.wait(seconds):
            with self._ticking:
                if not self._stopped.is_set():
                    tick()
