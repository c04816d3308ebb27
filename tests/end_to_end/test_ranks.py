"""DDP and FSDP2, with real ranks on loopback."""

import shutil

import pytest
import torch
from support import SCRIPTS, assert_same, needs_fsdp2, python, ranks_on, torchrun
from torch import nn

from checkpoint_doctor import inspect_checkpoint, latest_checkpoint, safe_resume


def launch(ranks, scenario, device, folder, launcher=None):
    done = python(*(launcher or ranks_on(device, ranks)), SCRIPTS / "distributed_resume.py", scenario, device, folder)
    assert done.stdout.count("done") == ranks


def test_ddp_under_torchrun(tmp_path, device):
    launch(2, "ddp", device, tmp_path, torchrun(2))


@needs_fsdp2
def test_fsdp2_at_the_same_and_at_other_world_sizes(tmp_path):
    launch(2, "fsdp_save,torchs_own_files", "cpu", tmp_path)
    launch(3, "fsdp_load", "cpu", tmp_path)
    model = nn.Sequential(nn.Linear(6, 15), nn.Dropout(0.3), nn.Linear(15, 1))
    safe_resume(tmp_path / "sharded", model)
    assert_same([entry["weight"] for entry in torch.load(tmp_path / "reference.pt")], list(model.parameters()))
    assert len(list((tmp_path / "sharded").glob("shards-*"))) == 1

    weights = 4 * sum(param.numel() for param in model.parameters())
    found = inspect_checkpoint(tmp_path / "dcp", verify=True)
    assert found.format == "dcp"
    assert found.step == 2
    assert found.findings == []
    assert {item.role: item.storage_bytes for item in found.sections} == {
        "model": weights,
        "optimizer": 2 * weights + 16,
    }
    assert {item.kind for item in inspect_checkpoint(tmp_path / "rank1.pt", tensors="model.").tensors} == {"dtensor"}
    for name in ("rank0.pt", "rank1.pt"):
        (tmp_path / name).unlink()
    shutil.rmtree(tmp_path / "sharded")
    assert latest_checkpoint(tmp_path) == tmp_path / "dcp"


@needs_fsdp2
def test_killing_either_rank_at_any_point_of_a_sharded_save_leaves_a_whole_folder(tmp_path):
    outcomes = set(python(SCRIPTS / "interrupted_sharded_save.py", "kill", tmp_path).stdout.splitlines())
    assert outcomes == {"1 True earlier", "1 False new", "0 True earlier", "0 True new", "0 False new"}
    assert len(list((tmp_path / "sharded").glob("shards-*"))) == 1


@needs_fsdp2
@pytest.mark.cuda
def test_fsdp2_on_the_gpu(tmp_path):
    launch(1, "fsdp_save,torchs_own_files", "cuda", tmp_path)
    launch(2, "fsdp_save", "cpu", tmp_path)
    launch(1, "fsdp_load", "cuda", tmp_path)


@needs_fsdp2
@pytest.mark.cuda
def test_fsdp2_with_two_ranks_sharing_the_gpu(tmp_path):
    launch(2, "fsdp_save", "cuda", tmp_path)
