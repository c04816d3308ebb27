"""Reading a file at a URL by range requests, and noticing when it is replaced meanwhile."""

import errno
import os
from typing import Any

from ....base.errors import StorageError, UnreadableError, changed_while_read
from ....base.text import MIB
from ..fetched import PARALLEL_REQUESTS, FetchedSource
from ..paths import Url
from .driver import Driver
from .entries import Status, status_from


class RemoteSource(FetchedSource):
    def __init__(self, url: Url) -> None:
        self._driver = Driver(url)
        status = status_from(self._driver)
        if status is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        if status.is_folder:
            raise UnreadableError("it is a folder, where a file was expected. Copy the whole checkpoint again")
        if status.size is None:
            raise self._no_ranges()
        super().__init__(url, status.size)
        self._status = status
        self.threads = PARALLEL_REQUESTS if self._driver.fs.async_impl else 1
        # s3fs asks for each range on condition that the object is still the one that it opened.
        self._reads_one_version = self._driver.is_of("s3fs")
        # The driver's open files that no thread is using. Each has a position, so two threads cannot share one.
        self._idle_files: list[Any] = []

    def fetch(self, start: int, end: int) -> bytes:
        try:
            file = self._take_file()
            data = self._driver.call(lambda: self._read(file, start, end))
        except FileNotFoundError:
            raise changed_while_read(self.path) from None
        except StorageError:
            if self._is_known_to_have_changed():
                raise changed_while_read(self.path) from None
            raise
        if data is None:
            raise self._no_ranges()
        if len(data) != end - start:
            self._check_status()
            raise self._driver.failed(f"{len(data):,} of {end - start:,} bytes came", "Try again.")
        self._idle_files.append(file)
        return data

    def check_unchanged(self, fetched_bytes: int) -> None:
        # A server may ignore s3fs's condition. Asking after every small read would double the requests, though.
        if fetched_bytes > (MIB if self._reads_one_version else 0):
            self._check_status()

    def _take_file(self) -> Any:
        try:
            return self._idle_files.pop()
        except IndexError:
            pass
        driver = self._driver
        driver.forget_listings()
        file = driver.call(lambda: driver.fs.open(driver.path, "rb", cache_type="none"))
        if self._reads_one_version and not self._is_same(Status.of(file.details)):
            raise changed_while_read(self.path)
        return file

    def _read(self, file: Any, start: int, end: int) -> bytes | None:
        """None where an HTTP server can only send the whole file."""
        try:
            file.seek(start)
            data: bytes = file.read(end - start)
        except ValueError:
            if self._driver.url.is_http:
                return None
            raise
        return data

    def _is_same(self, status: Status | None) -> bool:
        return status is not None and (status.size, status.version) == (self.size, self._status.version)

    def _check_status(self) -> None:
        if not self._is_same(status_from(self._driver)):
            raise changed_while_read(self.path)

    def _is_known_to_have_changed(self) -> bool:
        try:
            return not self._is_same(status_from(self._driver))
        except StorageError:
            return False

    def _no_ranges(self) -> StorageError:
        return self._driver.failed("its server does not answer range requests", "Download it, and give the path.")
