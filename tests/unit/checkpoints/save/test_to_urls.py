"""save_checkpoint and Checkpointer at a URL."""

# ruff: noqa: F811

import pytest
import torch
from stores import memory_url, s3, store_url  # noqa: F401
from support import assert_same, train, trained, untrained

from checkpoint_doctor import Checkpointer, CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.storage import entries
from checkpoint_doctor.checkpoints.storage.remote import upload

PART_BYTES = 5 * 2**20


@pytest.mark.parametrize("background", [False, True])
def test_a_save_resumes(store_url, device, background):
    first, second = trained(device), untrained(device)
    if future := save_checkpoint(f"{store_url}/last.pt", *first, background=background):
        future.result()
    safe_resume(f"{store_url}/last.pt", *second, placement="now")
    assert_same(first, second)


def test_a_save_that_fails_part_way_leaves_the_earlier_checkpoint(s3, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", PART_BYTES)
    save_checkpoint(f"{s3.url}/last.pt", extras={"step": 1})
    s3.server.before = lambda request: 403 if "partNumber=2" in request.query else None
    with pytest.raises(CheckpointError, match="still whole"):
        save_checkpoint(f"{s3.url}/last.pt", extras={"step": 2, "data": torch.ones(PART_BYTES // 2)})
    assert safe_resume(f"{s3.url}/last.pt").extras == {"step": 1}


def run(folder, total):
    pair = untrained()
    with Checkpointer(folder, *pair, every_steps=2, keep_last=2) as checkpoints:
        checkpoints.resume()
        for _ in range(checkpoints.step, total):
            train(*pair, 1)
            checkpoints.after_step()
    return pair


def test_a_checkpointer_resumes_and_rotates(store_url, tmp_path):
    run(store_url, 3)
    assert_same(run(store_url, 7), run(tmp_path, 7))
    assert sorted(entries.names_in(store_url)) == ["checkpoint-000000004.pt", "checkpoint-000000006.pt"]


@pytest.mark.parametrize("refused", ["list-type", "000000004.pt"])
def test_a_checkpointer_neither_starts_again_nor_falls_back_when_it_is_refused(s3, refused):
    run(f"{s3.url}/run", 4)
    s3.server.before = lambda request: 403 if refused in request.path + request.query else None
    with pytest.raises(CheckpointError, match="could not be"):
        Checkpointer(f"{s3.url}/run", *untrained()).resume()


def test_a_checkpointer_falls_back_past_a_cut_object(s3):
    run(f"{s3.url}/run", 4)
    s3.put("run/checkpoint-000000004.pt", s3.get("run/checkpoint-000000004.pt")[:-100])
    with pytest.warns(UserWarning, match="Resumed from checkpoint-000000002.pt"):
        Checkpointer(f"{s3.url}/run", *untrained()).resume()
