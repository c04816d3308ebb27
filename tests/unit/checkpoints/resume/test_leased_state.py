"""State that waits in the checkpoint itself is copied before any writer gets in."""

import ctypes
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import assert_same, flip_byte, plain_save, trained, untrained

from checkpoint_doctor import DamagedError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.storage import lease, private_copy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")


@pytest.fixture
def saved(path, device, monkeypatch):
    def no_reflink(*_):
        raise OSError

    monkeypatch.setattr(lease, "MIN_BYTES", 0)
    monkeypatch.setattr(private_copy, "_reflink", no_reflink)
    model, optimizer = trained(device)
    plain_save(path, model, optimizer)
    if not lease.can_lease(str(path), 1):
        pytest.skip("the temporary folder is not on a local disk")
    return optimizer


def resume(path, device):
    model, optimizer = untrained(device)
    reason = safe_resume(path, model, optimizer, placement="late").placement_reason
    assert "If a writer comes" in reason
    return optimizer


def keepers():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in children if "lease_keeper" in " ".join(child.cmdline())]


def overwrite_in_place(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


def truncate_with_the_gil(path):
    assert ctypes.PyDLL(None).truncate(bytes(path), ctypes.c_long(0)) == 0


def replace(path):
    path.with_suffix(".new").write_text("new")
    path.with_suffix(".new").replace(path)


WRITERS = {
    "none": lambda path: None,
    "torch.save": lambda path: torch.save(torch.zeros(9), path),
    "in place": overwrite_in_place,
    "with the GIL": truncate_with_the_gil,
    "a shell": lambda path: subprocess.run(["sh", "-c", 'echo > "$0"', path], check=True),
    "touch": lambda path: subprocess.run(["touch", path], check=True),
    "delete": os.unlink,
    "replace": replace,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_state_is_whole_after_any_writer(saved, path, device, writer):
    optimizer = resume(path, device)
    WRITERS[writer](path)
    list(optimizer.state.values())
    assert_same(saved, optimizer)
    assert keepers() == []


def test_a_save_of_waiting_state_over_its_own_file(saved, path, device):
    optimizer = resume(path, device)
    save_checkpoint(path, optimizer=optimizer)
    again = untrained(device)[1]
    safe_resume(path, optimizer=again, placement="now")
    assert_same(saved, again)
    assert_same(saved, optimizer, devices=False)


def test_a_forked_worker_does_not_keep_the_lease(saved, path, device):
    optimizer = resume(path, device)
    if not (worker := os.fork()):
        time.sleep(30)
        os._exit(0)
    try:
        list(optimizer.state.values())
        # Under a lease this raises.
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    finally:
        os.kill(worker, 9)
        os.waitpid(worker, 0)


def test_a_writer_that_got_past_a_dead_keeper_is_an_error(saved, path, device):
    optimizer = resume(path, device)
    (keeper,) = keepers()
    keeper.kill()
    with pytest.raises(BlockingIOError):
        os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    with pytest.raises(DamagedError, match="changed while"):
        list(optimizer.state.values())


def test_a_file_that_is_open_for_writing_is_copied_at_once(saved, path, device):
    model, optimizer = untrained(device)
    with open(path, "r+b") as file:
        assert "waits in an unlinked file" in safe_resume(path, model, optimizer, placement="late").placement_reason
        file.truncate(0)
    assert_same(saved, optimizer, devices=False)


def test_without_a_keeper_the_state_is_copied_at_once(saved, path, device, monkeypatch):
    asked = []
    monkeypatch.setattr(lease.LeasedFile, "has_keeper", lambda file: asked.append(file.name))
    model, optimizer = untrained(device)
    assert "waits in an unlinked file" in safe_resume(path, model, optimizer, placement="late").placement_reason
    assert asked == [str(path)]
    assert not keepers()
    overwrite_in_place(path)
    assert_same(saved, optimizer, devices=False)


def test_damage_is_still_found_in_the_resume(saved, path, device):
    flip_byte(path, next(iter(saved.state.values()))["exp_avg"])
    with pytest.raises(DamagedError, match="checksum"):
        resume(path, device)
