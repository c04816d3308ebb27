"""Replacing a file: interrupts, owners, read-only files and syncing."""

import errno
import fcntl
import os
import signal
import sys

import pytest
import torch
from support import SCRIPTS, run

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.storage.atomic import replace_file


def test_an_interrupt_at_any_moment_stays_an_interrupt(tmp_path):
    done = run(sys.executable, SCRIPTS / "interrupted_save.py", "interrupt", tmp_path)
    outcomes = done.stdout.splitlines()
    assert done.returncode == 0, done.stderr
    assert set(outcomes) == {"KeyboardInterrupt 1 last.pt", "KeyboardInterrupt 2 last.pt"}


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_what_a_signal_handler_raises_reaches_the_caller(path, stop):
    def handler(number, frame):
        raise stop

    class Signalled:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if len(data) == 40_000:
                signal.raise_signal(signal.SIGUSR1)
            return self.file.write(data)

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(stop):
            replace_file(str(path), lambda file: torch.save(torch.ones(10_000), Signalled(file)))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert os.listdir(path.parent) == []


def test_a_save_that_fails_while_handling_ctrl_c_says_why(path):
    ones = torch.ones(1)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(CheckpointError, match="different types"):
            replace_file(str(path), lambda file: torch.save([ones, ones.view(torch.int32)], file))


def test_a_read_only_file_is_left_alone(path):
    save_checkpoint(path, extras={"step": 1})
    path.chmod(0o444)
    with pytest.raises(CheckpointError, match="is read-only"):
        save_checkpoint(path, extras={"step": 2})
    assert safe_resume(path).extras == {"step": 1}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_the_file_keeps_its_owner(path):
    save_checkpoint(path, extras={"step": 1})
    try:
        os.chown(path, 1234, 5678)
    except OSError:
        pytest.skip("this filesystem has no other owners")
    save_checkpoint(path, extras={"step": 2})
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(None, ["full", "full"]), (errno.ENOTSUP, ["full", "fsync", "full", "fsync"]), (errno.EIO, ["full", "refused"])],
)
def test_macos_is_asked_to_empty_the_drives_cache(path, monkeypatch, failure, expected):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
        try:
            replace_file(str(path), lambda file: file.write(b"new"))
        except CheckpointError:
            calls.append("refused")
    assert calls == expected
