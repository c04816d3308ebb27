"""The calls of Linux that Python does not wrap."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | bytes | None, about: str = "") -> int:
    values = [os.fsencode(item) if isinstance(item, str) else item for item in arguments]
    result: int = getattr(_libc, name)(*(ctypes.c_long(item) if isinstance(item, int) else item for item in values))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{about or name}: {os.strerror(number)}")
    return result
