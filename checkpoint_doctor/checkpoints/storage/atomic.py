"""Replacing a file, at a path or a URL, so that a kill or a full disk at any moment leaves the earlier one whole.

`replace_file(path, write)` calls `write(file)` once, and returns when the new file is durable and in place.

- For a local path, `file.seekable()` is true and `file.fileno()` is a real descriptor, so several threads may
  `os.pwrite` to it.
- For a URL, `file.seekable()` is false. It has `write` and `tell`, takes bytes in order from one thread at a time,
  and holds about two parts of 32 MiB, however large one write is.

`write` must not close the file. If it raises, nothing is replaced, and what was written is removed.
"""

import contextlib
import errno
import io
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable
from typing import IO, Any

from ...base.errors import CheckpointError, StorageError
from .paths import ABANDONED_AFTER_SECONDS, TEMPORARY_SUFFIX, Url, as_url, is_remote, temporary_name

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# How a filesystem, such as a network share, says that it has no F_FULLFSYNC.
_NOT_SUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


class _File(io.BufferedWriter):
    """An interrupted torch.save may finish its zip much later, in a destructor. An error there aborts the process."""

    def write(self, data: Any, /) -> int:
        return len(data) if self.closed else super().write(data)


def replace_file(path: str, write: Callable[[IO[bytes]], None], expected_bytes: int = 0) -> None:
    """Put what `write` writes at `path`, all of it or none. An existing local file keeps its mode and its owner.

    Args:
        path: A local path or a URL. Missing parent folders are made, but never a bucket.
        write: Writes the content to the file that it is given.
        expected_bytes: Roughly the size, if known. S3 takes 10,000 parts, so past 300 GiB they must be larger.
    """
    if url := as_url(path):
        _replace_remote(url, write, expected_bytes)
    else:
        _replace_local(path, write)


def _replace_remote(url: Url, write: Callable[[IO[bytes]], None], expected_bytes: int) -> None:
    from .remote.upload import upload

    try:
        upload(url, lambda file: _write_with_true_errors(file, write), expected_bytes)
    except StorageError as error:
        raise StorageError(f"{error} Any earlier checkpoint there is still whole.") from None
    except (OSError, RuntimeError, KeyError) as error:
        raise not_saved(url, error) from error


def _replace_local(path: str, write: Callable[[IO[bytes]], None]) -> None:
    folder, name = os.path.split(os.path.realpath(path))
    final = os.path.join(folder, name)
    temporary = os.path.join(folder, temporary_name(name))
    if _is_read_only(final):
        raise CheckpointError(f"{path} is read-only, so it was left as it is. Make it writable, or give another path.")
    try:
        os.makedirs(folder, exist_ok=True)
        _remove_abandoned(folder)
        _write(temporary, write)
        _copy_mode_and_owner(final, temporary)
        os.replace(temporary, final)
        sync_folder(folder)
    except (OSError, RuntimeError, KeyError) as error:
        # The last two are how torch.save refuses a tensor.
        raise not_saved(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _is_read_only(path: str) -> bool:
    """A rename would replace the file whatever its mode. os.access alone is not enough: it lets root write anything."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not mode & _WRITE_BITS or not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def _copy_mode_and_owner(earlier: str, new: str) -> None:
    with contextlib.suppress(OSError):
        shutil.copymode(earlier, new)
    if sys.platform != "win32":
        # The group comes first: its members may set it, while only root may give a file away.
        with contextlib.suppress(OSError):
            status = os.stat(earlier)
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)


def _remove_abandoned(folder: str) -> None:
    """A killed save can leave its temporary file. A recent one may be another process's, still being written."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            if name.endswith(TEMPORARY_SUFFIX) and time.time() - os.path.getmtime(path) > ABANDONED_AFTER_SECONDS:
                os.unlink(path)


def not_saved(path: str, error: BaseException) -> CheckpointError:
    cause = getattr(error, "strerror", None) or error
    return CheckpointError(f"{path} could not be saved ({cause}). Any earlier checkpoint there is still whole.")


def _write(temporary: str, write: Callable[[IO[bytes]], None]) -> None:
    unnamed = _open_unnamed(os.path.dirname(temporary))
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    with io.FileIO(os.open(temporary, flags, 0o666) if unnamed is None else unnamed, "w") as raw:
        file = _File(raw)
        _write_with_true_errors(file, write)
        file.flush()
        _sync(raw.fileno())
        if unnamed is not None:
            _link(unnamed, temporary)


def _write_with_true_errors(file: IO[bytes], write: Callable[[IO[bytes]], None]) -> None:
    """Stopped by a full disk or by Ctrl-C, torch.save fails again as it closes its zip, which hides the cause."""
    # A save may itself be made in an `except KeyboardInterrupt:` block. That one is not the cause.
    callers_error = sys.exc_info()[1]
    try:
        write(file)
    except RuntimeError as error:
        cause = error.__context__
        if cause is None or cause is callers_error:
            raise
        raise cause from None


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync leaves the data in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
    os.fsync(descriptor)


def _open_unnamed(folder: str) -> int | None:
    """A file with no name until it is whole leaves nothing behind when the process is killed."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if os.path.isdir("/proc/self/fd") else None
    except (OSError, AttributeError):
        return None


def _link(descriptor: int, path: str) -> None:
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), path, src_dir_fd=descriptors, follow_symlinks=True)
    finally:
        os.close(descriptors)


def sync_folder(folder: str) -> None:
    if is_remote(folder):
        return
    # Windows and some network filesystems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
