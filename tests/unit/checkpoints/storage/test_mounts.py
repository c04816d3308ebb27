"""Saving on a mounted bucket: with the rules of Mountpoint for S3 laid over a disk, and on a real mount of rclone."""

import contextlib
import errno
import os
import shutil
import subprocess
import time

import pytest
import torch

from checkpoint_doctor import (
    Checkpointer,
    CheckpointError,
    convert_checkpoint,
    latest_checkpoint,
    safe_resume,
    save_checkpoint,
)
from checkpoint_doctor.base import mounts
from checkpoint_doctor.checkpoints.save import zip_writer
from checkpoint_doctor.checkpoints.storage import atomic, file_bytes, private_copy


def refuse(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def mount_as(monkeypatch, source):
    for module in (mounts, atomic):
        monkeypatch.setattr(module, "mount_of", lambda _: mounts.Mount("fuse", source))
    monkeypatch.setattr(os, "pwrite", refuse(errno.EINVAL))


@pytest.fixture(params=["mountpoint-s3", "another"])
def without_rename(request, monkeypatch):
    mount_as(monkeypatch, request.param)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse(errno.ENOSYS))


def step_at(path):
    return safe_resume(path).extras["step"]


def use_everything(folder):
    model = torch.nn.Linear(2048, 2048)
    for step in (1, 2):
        save_checkpoint(folder / "last.pt", model, extras={"step": step})
    convert_checkpoint(folder / "last.pt", folder / "model.safetensors", only="model")
    assert (step_at(folder / "last.pt"), sorted(os.listdir(folder))) == (2, ["last.pt", "model.safetensors"])
    with Checkpointer(folder / "run", torch.nn.Linear(2, 2), every_steps=1, keep_last=2) as checkpoints:
        for _ in range(3):
            checkpoints.after_step()
        checkpoints.step = 2
        with pytest.warns(UserWarning, match="set aside"):
            checkpoints.save()
    aside, kept = sorted(os.listdir(folder / "run"))
    assert aside.endswith("-checkpoint-000000003.pt") and kept == "checkpoint-000000002.pt"


def test_everything_works_without_a_rename(tmp_path, without_rename):
    use_everything(tmp_path)


def test_a_file_is_written_in_order_and_synced_once(path, monkeypatch):
    mount_as(monkeypatch, "bucket")
    synced = []
    monkeypatch.setattr(zip_writer, "_SYNC_EVERY_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    save_checkpoint(path, torch.nn.Linear(2048, 2048))
    assert [item.st_size for item in synced if os.path.samestat(item, path.stat())] == [path.stat().st_size]


@pytest.mark.parametrize(("kind", "later", "is_seen"), [("fuse.rclone", 0, False), ("fuse", 1, True), ("xfs", 0, True)])
def test_a_new_inode_number_alone_is_a_change_only_on_a_disk(path, monkeypatch, kind, later, is_seen):
    monkeypatch.setattr(file_bytes, "mount_of", lambda _: mounts.Mount(kind))
    path.write_bytes(b"same")
    span, twin = file_bytes.span_of(str(path)), shutil.copy(path, f"{path}.twin")
    os.utime(twin, ns=(0, path.stat().st_mtime_ns + later * 10**9))
    os.replace(twin, path)
    with pytest.raises(CheckpointError, match="changed while") if is_seen else contextlib.nullcontext():
        assert file_bytes.read_span(span, 4) == b"same"


def test_no_private_copy_is_made_in_a_bucket(path, monkeypatch):
    mount_as(monkeypatch, "bucket")
    assert private_copy._folder_of(private_copy.Source(str(path), 0)) is None


@pytest.mark.parametrize("copied", [0, 300])
def test_an_overwrite_that_is_cut_short_leaves_a_spare_that_is_resumed(path, without_rename, monkeypatch, copied):
    def cut(source, file):
        with open(source, "rb") as spare:
            file.raw.write(spare.read(copied))
        raise KeyboardInterrupt

    save_checkpoint(path, extras={"step": 1})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic, "_copy_from", cut)
        save_checkpoint(path, extras={"step": 2})
    with pytest.warns(UserWarning, match="cut short"):
        assert step_at(path) == 2
    with pytest.warns(UserWarning, match="Passing over"):
        assert step_at(latest_checkpoint(path.parent)) == 2
    save_checkpoint(path, extras={"step": 3})
    assert (step_at(path), os.listdir(path.parent)) == (3, [path.name])


def test_a_mount_that_allows_no_overwrite_loses_neither_checkpoint(path, monkeypatch):
    def opened(name, flags, *rest, plain=os.open):
        return refuse(errno.EPERM)() if flags & os.O_TRUNC else plain(name, flags, *rest)

    mount_as(monkeypatch, "mountpoint-s3")
    save_checkpoint(path, extras={"step": 1})
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="--allow-overwrite"):
        patch.setattr(os, "open", opened)
        patch.setattr(os, "unlink", refuse(errno.EPERM))
        save_checkpoint(path, extras={"step": 2})
    assert [step_at(item) for item in sorted(path.parent.iterdir())] == [1, 2]


def test_what_a_killed_job_left_goes_with_the_next_save_of_that_name(path):
    killed, live, other = (path.with_name(atomic.temporary_name(name)) for name in (path.name, path.name, "other.pt"))
    for leftover in (killed, live, other):
        leftover.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atomic, "_STARTED", time.monotonic() - 30)
        for leftover in (killed, other):
            os.utime(leftover, (time.time() - 60,) * 2)
        save_checkpoint(path, extras={"step": 1})
    assert set(path.parent.iterdir()) == {path, live, other}


@pytest.fixture
def rclone(tmp_path):
    if not shutil.which("rclone") or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs rclone and FUSE")
    for name in ("store", "mount"):
        (tmp_path / name).mkdir()
    with subprocess.Popen(["rclone", "mount", "--config", os.devnull, "store", "mount"], cwd=tmp_path) as process:
        try:
            while not os.path.ismount(tmp_path / "mount"):
                if process.poll() is not None:
                    pytest.skip("this user cannot mount")
                time.sleep(0.05)
            yield tmp_path / "mount"
        finally:
            process.terminate()


def test_everything_works_on_a_real_mount(rclone):
    assert mounts.may_be_bucket(rclone)
    use_everything(rclone)
