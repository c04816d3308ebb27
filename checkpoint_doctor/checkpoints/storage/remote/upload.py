"""Uploading a file so that it appears whole or not at all.

S3 and Azure show an object only once its upload is committed. Other drivers may write in place, as gcsfs does in a
zonal bucket, so they are given a temporary name, which is moved over the real one at the end.
"""

import contextlib
import io
import sys
import time
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, cast

from ....base.errors import StorageError, UsageError
from ....base.memory import rounded_up
from ....base.text import MIB
from ..paths import ABANDONED_AFTER_SECONDS, TEMPORARY_SUFFIX, Url, temporary_name
from . import entries
from .driver import Driver

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

PART_BYTES = 32 * MIB
# S3 takes 10,000. The rest is room for a size that was only estimated.
_MOST_PARTS = 9000
# Earlier releases delete a blob as they start to upload its successor.
_FIRST_SAFE_ADLFS = (2024, 12)


def upload(url: Url, write: Callable[[IO[bytes]], None], expected_bytes: int) -> None:
    if url.is_http or url.is_chained:
        raise UsageError(f"{url} can only be read. Save to a local path, or to a store such as s3://bucket/last.pt.")
    driver = Driver(url, "saved")
    part_bytes = max(PART_BYTES, rounded_up(expected_bytes // _MOST_PARTS, MIB))
    try:
        if driver.is_of("s3fs"):
            _upload_and_commit(driver, write, part_bytes)
        elif driver.is_of("adlfs"):
            _upload_blocks(driver, write, part_bytes)
        else:
            _upload_and_move(driver, write, part_bytes)
    except FileNotFoundError:
        entries.check_bucket(driver)
        raise
    driver.note_change()


class _Stream(io.RawIOBase):
    """What the writer gets. A driver keeps all of one write in memory, so it is given a part at a time."""

    def __init__(self, driver: Driver, file: Any, part_bytes: int) -> None:
        self._driver, self._file, self._part_bytes = driver, file, part_bytes
        self._position = 0
        self.failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        # Its traceback leads back here, and such a cycle would keep the callers' variables.
        self.failure = None

    def tell(self) -> int:
        return self._position

    def write(self, data: "ReadableBuffer", /) -> int:
        view = memoryview(data)
        # An interrupted torch.save may finish its zip much later, in a destructor. An error there aborts the process.
        if self.closed or self.failure is not None or not view.nbytes:
            return view.nbytes
        rest = view.cast("B")
        try:
            while rest:
                room = self._part_bytes - self._position % self._part_bytes
                self._send(rest[:room])
                rest = rest[room:]
        except BaseException as error:
            self.failure = error
            raise
        return view.nbytes

    def _send(self, piece: memoryview) -> None:
        # Not every driver takes a memoryview. Those that buffer do, and are spared the copy.
        data = piece if hasattr(self._file, "buffer") else bytes(piece)
        self._driver.call(lambda: self._file.write(data))
        self._position += piece.nbytes


def _write_and_close(driver: Driver, file: Any, write: Callable[[IO[bytes]], None], part_bytes: int) -> int:
    with _Stream(driver, file, part_bytes) as stream:
        write(cast(IO[bytes], stream))
        # Even if the writer went on after it, a failed write has left a hole.
        if stream.failure is not None:
            raise stream.failure
        driver.call(file.close)
        return stream.tell()


def _upload_and_commit(driver: Driver, write: Callable[[IO[bytes]], None], part_bytes: int) -> None:
    # With autocommit, the file's destructor would publish whatever had been written by then.
    file = driver.call(lambda: driver.fs.open(driver.path, "wb", block_size=part_bytes, autocommit=False))
    try:
        _write_and_close(driver, file, write, part_bytes)
        driver.call(file.commit)
    except BaseException:
        # Closing it would start to upload what is buffered.
        file.closed = True
        with contextlib.suppress(StorageError, FileNotFoundError):
            driver.call(file.discard)
        raise
    finally:
        # fsspec lists a file with no autocommit in a transaction, which would keep it and its buffer for ever.
        with contextlib.suppress(ValueError):
            driver.fs.transaction.files.remove(file)
    _abort_abandoned_uploads(driver)


def _abort_abandoned_uploads(driver: Driver) -> None:
    """A killed save leaves its parts in the bucket, where no listing shows them and they are still paid for."""
    bucket, _, key = driver.path.partition("/")

    def abort() -> None:
        for found in driver.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
            if found["Key"] == key and time.time() - found["Initiated"].timestamp() > ABANDONED_AFTER_SECONDS:
                driver.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=found["UploadId"])

    with contextlib.suppress(StorageError, FileNotFoundError):
        driver.call(abort)


def _upload_blocks(driver: Driver, write: Callable[[IO[bytes]], None], part_bytes: int) -> None:
    """Closing the file commits its blocks. A move would not do: Azure's copy empties the target, and fills it later."""
    if sys.modules["adlfs"].version_tuple < _FIRST_SAFE_ADLFS and entries.status_from(driver):
        raise driver.failed("this adlfs would delete the earlier file first", "Run `pip install --upgrade adlfs`.")
    file = driver.call(lambda: driver.fs.open(driver.path, "wb", block_size=part_bytes))
    try:
        _write_and_close(driver, file, write, part_bytes)
    except BaseException:
        # Its destructor would commit whatever had been written.
        file.closed = True
        raise


def _upload_and_move(driver: Driver, write: Callable[[IO[bytes]], None], part_bytes: int) -> None:
    folder, name = driver.url.folder_and_name()
    temporary = Driver(folder.joined(temporary_name(name)))
    entries.make_folder(folder)
    file = driver.call(lambda: driver.fs.open(temporary.path, "wb", block_size=part_bytes))
    try:
        nbytes = _write_and_close(driver, file, write, part_bytes)
        stored = entries.status_from(temporary)
        if stored is None or stored.size != nbytes:
            raise driver.failed("the store did not keep all that was sent", "Check that it has room.")
        entries.move_file(temporary, driver, stored)
    except entries.UnfinishedCopyError:
        # The temporary file is now the only whole one.
        raise
    except BaseException:
        for clean_up in (file.close, lambda: driver.fs.rm_file(temporary.path)):
            with contextlib.suppress(StorageError, FileNotFoundError):
                driver.call(clean_up)
        raise
    _remove_abandoned_files(folder)


def _remove_abandoned_files(folder: Url) -> None:
    with contextlib.suppress(StorageError, FileNotFoundError):
        for name, item in entries.listing(folder).items():
            age_seconds = time.time() - item.written_at_ns / 1e9
            if name.endswith(TEMPORARY_SUFFIX) and item.written_at_ns and age_seconds > ABANDONED_AFTER_SECONDS:
                entries.remove(folder.joined(name))
