"""Telling the user of something while the work goes on."""

import contextlib
import sys
import warnings

# This package, under whichever name it was loaded, and the libraries through which a user's call reaches it.
_NOT_THE_USERS = {
    __name__.partition(".")[0],
    *("contextlib", "threading", "torch", "torchdata", "lightning", "pytorch_lightning", "transformers"),
}


def warn(text: str, category: type[Warning] = UserWarning) -> None:
    """It points at the user's own line. On a thread of our own there is none, and it points at the caller."""
    frame, level = sys._getframe().f_back, 2
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=2 if frame is None else level)


def say(text: str) -> None:
    """One line on standard error. A closed stream is no reason to fail."""
    line = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"ckpt-doctor: {line}\n")
        sys.stderr.flush()
