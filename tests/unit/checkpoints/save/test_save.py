"""save_checkpoint."""

import argparse
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SAMPLES, SCRIPTS, Position, assert_same, net, run, train, trained, untrained

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.save.collect import check_names


def test_plain_torch_load_opens_it(path):
    model, optimizer = trained()
    optimizer.param_groups[0]["lr"] = np.float64(0.5)
    save_checkpoint(
        path,
        model,
        optimizer,
        extras={"epoch": 3, "args": argparse.Namespace(out=Path("x")), "rng_copy": np.random.get_state()},
    )
    saved = torch.load(path, weights_only=True)
    again = untrained()
    again[0].load_state_dict(saved["model"])
    again[1].load_state_dict(saved["optimizer"])
    assert_same([model, optimizer], again)
    assert (saved["epoch"], saved["checkpoint_doctor"]["format_version"]) == (3, 1)


@pytest.mark.parametrize("make", [torch.Tensor.clone, torch.nn.Parameter])
def test_a_tensors_attributes_stay_out_of_the_file(path, make):
    tensor = make(torch.ones(2))
    tensor.owner = argparse.Namespace(callback=print)
    save_checkpoint(path, extras={"scale": tensor})
    assert torch.load(path, weights_only=True)["scale"].tolist() == [1, 1]
    assert tensor.owner.callback is print


def test_the_sample_of_format_version_1_opens_whole():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    resumed = safe_resume(SAMPLES / "checkpoint-v1.pt", model, optimizer, scheduler=scheduler)
    assert model.weight.tolist() == [[0.5, 1.5]]
    assert optimizer.state[model.weight]["exp_avg"].tolist() == [[0.5, 0.5]]
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch, scheduler.gamma) == (0.25, 1, 0.5)
    assert resumed.extras == {
        "epoch": 7,
        "args": argparse.Namespace(out=Path("runs/a")),
        "best": np.float32(0.5),
        "tags": {"a"},
    }
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(11)))


def test_the_sharded_sample_of_format_version_1_opens_whole():
    model = torch.nn.Linear(1, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    resumed = safe_resume(SAMPLES / "sharded-v1", model, optimizer)
    assert (model.weight.tolist(), optimizer.state[model.weight]["momentum_buffer"].tolist()) == (
        [[0], [1], [2]],
        [[1]] * 3,
    )
    assert (resumed.extras, resumed.rng_restored, optimizer.param_groups[0]["lr"]) == ({"out": Path("runs/a")}, True, 1)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_sample_of_format_version_2_opens_whole_on_each_rank(monkeypatch, rank):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    model, router, position = torch.nn.Linear(2, 1, bias=False), torch.nn.Module(), Position(None)
    router.register_buffer("expert", torch.tensor(9))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    others = {"router": router, "position": position}
    resumed = safe_resume(SAMPLES / "per-rank-v2", model, optimizer, others=others, collective=False)
    assert model.weight.tolist() == [[rank + 0.5, rank + 1.5]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[rank + 2, rank + 2]]
    assert (router.expert.item(), position.at) == (rank, 10 + rank)
    assert (resumed.extras, resumed.skipped, resumed.notes) == ({"step": 7, "loss": rank + 0.5}, [], [])
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(11 + rank)))


@pytest.mark.parametrize("rank", [0, 1])
def test_one_process_reads_a_ranks_part_by_its_key(rank):
    model = torch.nn.Linear(2, 1, bias=False)
    safe_resume(SAMPLES / "per-rank-v2", model, model_key=f"rank{rank}.model")
    assert model.weight.tolist() == [[rank + 0.5, rank + 1.5]]


def test_the_names_of_extras_are_not_compared_with_each_other():
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    extras = {Name(number): number for number in range(200)}
    check_names([], extras)
    assert len(comparisons) <= len(extras)


def test_a_newer_format_version_is_refused(path):
    torch.save({"checkpoint_doctor": {"format_version": 99}}, path)
    with pytest.raises(CheckpointError, match="Upgrade checkpoint-doctor"):
        safe_resume(path)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"config": {"callback": print}}, r"extras\['config'\]\['callback'\] is a builtins"),
        ({"objects": np.array([None])}, "numpy.ndarray"),
        ({"model": 1}, "'model' is already used"),
        ({1: 1}, "text keys"),
        ({"rows": torch.nested.nested_tensor([torch.ones(1)])}, r"extras\['rows'\] is nested"),
        ({"opaque": torch.ones(1).to_mkldnn()}, "MKL-DNN"),
        ({"packed": torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.quint4x2)}, "quint4x2"),
        ({"odd": torch.empty(1, dtype=torch.uint4)}, "could not be saved.*uint4"),
        ({"views": [ones := torch.ones(1), ones.view(torch.int32)]}, "could not be saved.*different types"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_writing(path, extras, message):
    path.write_bytes(b"earlier")
    with pytest.raises(CheckpointError, match=message):
        save_checkpoint(path, net(), extras=extras)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"earlier", ["last.pt"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("new/", "is a folder"), ("pipe", "a pipe"), ("last.safetensors", "Use .pt"), ("a\0b", "null character")],
)
def test_a_path_that_cannot_hold_the_file_is_refused(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match=message):
        save_checkpoint(f"{tmp_path}/{name}", net())
    assert [entry.is_fifo() for entry in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("placement", ["now", "late"])
def test_resume_step_and_save_to_the_same_path(path, placement):
    save_checkpoint(path, *trained())
    second, third = untrained(), untrained()
    safe_resume(path, *second, placement=placement)
    train(*second)
    torch.save({"model": second[0].state_dict(), "optimizer": second[1].state_dict()}, path)
    safe_resume(path, *third)
    assert_same(second, third)


def test_folders_modes_and_links(tmp_path):
    real, link = tmp_path / "new folder" / "é.pt", tmp_path / "last.pt"
    save_checkpoint(real, extras={"step": 1})
    real.chmod(0o640)
    link.symlink_to(real)
    save_checkpoint(link, extras={"step": 2})
    assert (link.is_symlink(), real.stat().st_mode & 0o777, safe_resume(real).extras) == (True, 0o640, {"step": 2})


def test_a_kill_at_every_moment_leaves_a_whole_file(tmp_path):
    done = run(sys.executable, SCRIPTS / "interrupted_save.py", "kill", tmp_path)
    outcomes = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 0, done.stderr
    assert len(outcomes) > 10
    assert {status for status, _ in outcomes[:-1]} == {str(-signal.SIGKILL)}
    assert {step for _, step in outcomes[:-1]} == {"1", "2"}


def test_a_refused_write_leaves_the_earlier_file_whole(tmp_path):
    done = run(sys.executable, SCRIPTS / "interrupted_save.py", "limit", tmp_path)
    assert "could not be saved (File too large). Any earlier checkpoint there is still whole" in done.stderr
    assert done.stdout == "1 ['last.pt']\n"


def test_a_save_removes_what_killed_ones_left_long_ago(path):
    names = [".a.pt.00000000.ckpt-doctor.tmp", ".b.pt.00000000.ckpt-doctor.tmp", ".c.pt.00000000.tmp"]
    for name in names:
        path.with_name(name).touch()
    for name in names[::2]:
        os.utime(path.with_name(name), (0, 0))
    save_checkpoint(path, net())
    assert sorted(os.listdir(path.parent)) == [*names[1:], "last.pt"]
