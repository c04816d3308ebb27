"""Resuming from a file that the caller has open."""

import gzip
import io
import os
import tarfile
import tempfile
import threading

import pytest
import torch
from safetensors.torch import save
from stores import s3  # noqa: F401
from support import assert_same, plain_save, train, trained, untrained

from checkpoint_doctor import CheckpointError, safe_resume
from checkpoint_doctor.base.errors import StorageError


def in_memory(path):
    return io.BytesIO(path.read_bytes())


def on_disk(path):
    return path.open("rb")


def just_written(path):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(path.read_bytes())
    file.seek(0)
    return file


def after_other_bytes(path):
    path.write_bytes(b"a header" + path.read_bytes())
    file = path.open("rb")
    file.read(8)
    return file


def gzipped(path):
    path.write_bytes(gzip.compress(path.read_bytes()))
    return gzip.open(path)


def in_a_tar(path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(path, "last.pt")
    archive.seek(0)
    return tarfile.open(fileobj=archive).extractfile("last.pt")


def piped(path):
    reading, writing = os.pipe()

    def feed():
        with open(writing, "wb") as pipe:
            pipe.write(path.read_bytes())

    threading.Thread(target=feed).start()
    return open(reading, "rb")


@pytest.mark.parametrize("opened", [in_memory, on_disk, just_written, after_other_bytes, gzipped, in_a_tar, piped])
def test_training_continues_after_the_file_is_closed(path, opened, device):
    saved, restored = trained(device), untrained(device)
    plain_save(path, *saved)
    with opened(path) as file:
        assert safe_resume(file, *restored, placement="late").placement == "late"
        assert not file.closed
    for pair in (saved, restored):
        torch.manual_seed(3)
        train(*pair)
    assert_same(restored, saved)


@pytest.mark.parametrize("opened", [in_memory, on_disk, after_other_bytes])
def test_one_file_serves_two_calls(path, opened):
    saved, restored = trained(), untrained()
    plain_save(path, *saved)
    with opened(path) as file:
        safe_resume(file, restored[0])
        safe_resume(file, optimizer=restored[1])
    assert_same(restored, saved)


def test_a_file_that_fsspec_opened_is_read(s3):  # noqa: F811
    model, restored = trained()[0], untrained()[0]
    with s3.fs.open(s3.put("model.safetensors", save(model.state_dict()))) as file:
        safe_resume(file, restored)
    assert_same(restored, model)


def test_a_file_that_cannot_be_used_says_why(path):
    plain_save(path, *trained())
    for mode in ("r", "ab"):
        with open(path, mode) as file, pytest.raises(CheckpointError, match='Open it with "rb"'):
            safe_resume(file)
    with pytest.raises(CheckpointError, match="it is closed"):
        safe_resume(file)
    at_its_end = in_memory(path)
    at_its_end.read()
    with pytest.raises(CheckpointError, match=r"Call seek\(0\)"):
        safe_resume(at_its_end)


def test_a_failing_file_is_not_called_damaged(path):
    class Failing(io.BytesIO):
        def read(self, size):
            if size:
                raise ConnectionResetError("lost https://host/last.pt?signature=SECRET")
            return b""

    with pytest.raises(StorageError, match=r"ConnectionResetError: lost https://host/last\.pt\?\*\*\*") as raised:
        safe_resume(Failing(b"data"))
    assert raised.value.__context__ is None
