"""Noting a request to stop, so that it can be acted on between two steps."""

import os
import signal
from collections.abc import Callable
from types import FrameType

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_DATA_LOADER_WATCH = "torch.utils.data._utils.signal_handling"
_Handler = Callable[[int, FrameType | None], object] | int


class StopSignals:
    def __init__(self) -> None:
        # The number of the first signal that came, or 0.
        self.received = 0
        self._earlier: dict[int, _Handler] = {}
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a fork of the process that listens."""
        return os.getpid() != self._process

    def listen(self) -> None:
        for number in _STOP_SIGNALS:
            self._replace(number, self._note)

    def restore(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())

    def _replace(self, number: int, handler: _Handler) -> None:
        earlier = signal.signal(number, handler)
        # None is a handler that was not set from Python, and cannot be put back from there.
        self._earlier.setdefault(number, signal.SIG_DFL if earlier is None else earlier)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.is_inherited:
            # A forked worker has inherited this handler, and its pool must still be able to end it.
            if number == signal.SIGTERM:
                self.restore()
                signal.raise_signal(number)
            return
        self.received = self.received or number
        # A scheduler signals the data loader's workers too. Torch raises when one dies, which would stop the save.
        child_ended = getattr(signal, "SIGCHLD", None)
        if child_ended and getattr(signal.getsignal(child_ended), "__module__", None) == _DATA_LOADER_WATCH:
            self._replace(child_ended, signal.SIG_DFL)
