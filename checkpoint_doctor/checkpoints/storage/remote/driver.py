"""The fsspec filesystem of a URL. Every call to it goes through `Driver.call`, which makes its errors safe to show."""

import errno
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ....base.errors import StorageError
from ....base.secrets import hide_secrets
from ..paths import Url

Result = TypeVar("Result")

_PACKAGES = {
    "s3fs": ("s3", "s3a"),
    "gcsfs": ("gs", "gcs"),
    "adlfs": ("az", "abfs", "abfss"),
    "huggingface_hub": ("hf",),
    "aiohttp": ("http", "https"),
    "paramiko": ("sftp", "ssh"),
    "pyarrow": ("hdfs",),
}
_NOT_FOUND_STATUSES = (404, 410)
_REFUSED_STATUSES = (401, 403)
# A driver that is not built on asyncio, such as SFTP's, has one connection, which its users share.
_ONE_AT_A_TIME = threading.RLock()


class Driver:
    """`fs` is the filesystem, and `path` is the URL as that filesystem names it, which may hold credentials."""

    fs: Any
    path: str

    def __init__(self, url: Url, action: str = "read") -> None:
        self.url, self._action = url, action
        self._turn: AbstractContextManager[object] = nullcontext()
        _check_installed(url)
        from fsspec.core import url_to_fs

        self.fs, path = self.call(lambda: url_to_fs(url.full, **_options(url)))
        self.path = path if url.is_http else path.rstrip("/") or path
        if not self.fs.async_impl:
            self._turn = _ONE_AT_A_TIME

    def is_of(self, *packages: str) -> bool:
        """By class and not by scheme, since people register a driver under names of their own, such as `r2`."""
        return any(base.__module__.partition(".")[0] in packages for base in type(self.fs).__mro__)

    @property
    def has_buckets(self) -> bool:
        return self.is_of("s3fs", "gcsfs", "adlfs")

    def call(self, request: Callable[[], Result]) -> Result:
        """Raises FileNotFoundError where the store says that there is no such thing, and otherwise StorageError."""
        try:
            with self._turn:
                return request()
        except MemoryError:
            raise
        except Exception as error:
            failure = self._translated(error)
        # Raised out here, so that the driver's own error, which may quote the URL, is not even its context.
        try:
            raise failure
        finally:
            # Its traceback has this frame, and such a cycle would keep the callers' variables.
            del failure

    def forget_listings(self) -> None:
        """A driver remembers what it has listed, and would never see what another process has written since."""
        self.call(self.fs.invalidate_cache)

    def note_change(self) -> None:
        """The caller's own fsspec calls go through other instances of the driver, whose listings are now stale."""
        for instance in list(getattr(type(self.fs), "_cache", {}).values()):
            instance.invalidate_cache(self.path)

    def failed(self, reason: str, advice: str) -> StorageError:
        return StorageError(f"{self.url} could not be {self._action} ({reason}). {advice}")

    def _translated(self, error: BaseException) -> Exception:
        if isinstance(error, FileNotFoundError):
            if error.__cause__ is None or not _is_failure(error.__cause__):
                return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.url))
            error = error.__cause__
        status = _http_status(error)
        reason = type(error).__name__
        if status is not None:
            reason = f"HTTP status {status}"
        elif not self.url.has_credentials and str(error):
            # A driver may quote any piece of the URL in any encoding, so its text is shown only where none is secret.
            reason += ": " + hide_secrets(str(error)).strip().rstrip(".")
        if isinstance(error, PermissionError) or status in _REFUSED_STATUSES or "Credentials" in type(error).__name__:
            return self.failed(reason, "Check the credentials, and what they allow.")
        return self.failed(reason, "Check the URL and the connection, and try again.")


def _options(url: Url) -> dict[str, bool]:
    from fsspec import get_filesystem_class

    if url.is_http:
        # A signature covers the query as it was written, so that must not be quoted afresh.
        return {"encoded": "?" in url}
    if get_filesystem_class(url.partition("://")[0].rpartition("::")[2]).async_impl and not url.is_chained:
        # Several threads use such a driver at once, and one must not clear a listing that another is reading.
        return {"use_listings_cache": False}
    return {}


def _http_status(error: BaseException) -> int | None:
    """As aiohttp gives it, or as requests and httpx do."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def _is_failure(cause: BaseException) -> bool:
    """The HTTP and Hugging Face drivers raise FileNotFoundError for a refusal or a lost connection too."""
    if (status := _http_status(cause)) is not None:
        return status not in _NOT_FOUND_STATUSES
    if isinstance(cause, OSError):
        return not isinstance(cause, FileNotFoundError | NotADirectoryError)
    return type(cause).__module__.startswith(("aiohttp", "asyncio"))


def _check_installed(url: Url) -> None:
    for link in url.split("::"):
        scheme, separator, _ = link.partition("://")
        if separator and (problem := _missing_driver(scheme)):
            raise StorageError(f"{url} cannot be opened: {problem}")


def _missing_driver(scheme: str) -> str | None:
    package = next((name for name, schemes in _PACKAGES.items() if scheme in schemes), None)
    try:
        from fsspec import get_filesystem_class

        get_filesystem_class(scheme)
    except ImportError as error:
        if package:
            return f"{scheme}:// needs the package {package}. Run `pip install {package}`."
        return f"the driver for {scheme}:// is not installed. {error}."
    except ValueError:
        return f"fsspec knows no {scheme}://. Check the spelling, or install the package that provides it."
    return None
