"""Checkpoints that DeepSpeed wrote on two CPU ranks. One launch writes them all, since it is slow to import."""

import importlib.util
import shutil

import pytest
import torch
from support import SCRIPTS, assert_same, codes, finding, python, torchrun
from torch import nn

from checkpoint_doctor import CheckpointError, inspect_checkpoint, latest_checkpoint, safe_resume

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    python(*torchrun(2), SCRIPTS / "deepspeed_files.py", folder, env={"CUDA_VISIBLE_DEVICES": ""})
    return folder


def same_layers():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 64))


@pytest.mark.parametrize("run", ["zero0-fp32", "zero0-bf16", "zero1-bf16", "zero2-bf16", "zero3-bf16", "pipeline"])
def test_a_whole_checkpoint_has_no_finding(written, run):
    found = inspect_checkpoint(written / run, verify=True)
    assert found.findings == []
    assert found.format == "deepspeed"
    assert found.step == 3


def test_the_report_says_what_only_deepspeed_can_load(written):
    found = inspect_checkpoint(written / "zero3-bf16")
    assert "only DeepSpeed can load" in found.notes[0]
    assert found.forecast == []
    (partition,) = written.glob("zero3-bf16/*/*rank_0_*optim_states.pt")
    assert "safe_resume" not in finding(inspect_checkpoint(partition), "needs-unpickling")["fix"]


def test_the_weights_of_zero_2_resume(written):
    model = same_layers().bfloat16()
    safe_resume(written / "zero2-bf16", model)
    assert_same(torch.load(written / "zero2-weights.pt", weights_only=True), model.state_dict())


@pytest.mark.parametrize("run", ["zero2-bf16", "zero3-bf16"])
def test_resuming_zero_partitions_is_left_to_deepspeed(written, run):
    model = same_layers()
    with pytest.raises(CheckpointError, match="only DeepSpeed can load"):
        safe_resume(written / run, model, torch.optim.AdamW(model.parameters()))


def test_a_pipelines_layers_join_into_one_model(written):
    stages = [torch.load(written / f"stage-{rank}.pt", weights_only=True) for rank in (0, 1)]
    model = same_layers()
    safe_resume(written / "pipeline", model)
    assert_same({**stages[0], **stages[1]}, model.state_dict())


@pytest.mark.parametrize(
    ("run", "lost", "said"),
    [
        ("zero2-bf16", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", None),
        ("zero2-bf16", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", None),
        ("zero2-bf16", "mp_rank_00_model_states.pt", None),
        ("zero3-bf16", "zero_pp_rank_1_mp_rank_00_model_states.pt", None),
        ("pipeline", "mp_rank_01_model_states.pt", None),
        ("pipeline", "layer_04-model_states.pt", "pipeline layer"),
    ],
)
def test_a_missing_file_is_noticed(written, tmp_path, run, lost, said):
    copy = shutil.copytree(written / run, tmp_path / run)
    (copy / "global_step3" / lost).unlink()
    assert (said or lost) in finding(inspect_checkpoint(copy), "truncated")["message"]
    # Without an optimizer's file the weights are still whole, and they are all that is asked for.
    noticed = (
        pytest.warns(UserWarning, match=lost) if "optim" in lost else pytest.raises(CheckpointError, match=said or lost)
    )
    with noticed:
        safe_resume(copy, same_layers())


def test_weights_whose_optimizer_files_were_all_deleted_are_whole(written, tmp_path):
    copy = shutil.copytree(written / "zero2-bf16", tmp_path / "run", ignore=shutil.ignore_patterns("*optim_states.pt"))
    assert codes(inspect_checkpoint(copy)) == {"no-optimizer-state"}


def test_latest_follows_deepspeeds_own_file_while_that_tag_is_whole(written, tmp_path):
    copy = shutil.copytree(written / "zero1-fp32", tmp_path / "run")
    assert latest_checkpoint(copy) == copy / "global_step2"
    (copy / "global_step2" / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    with pytest.warns(UserWarning, match="global_step2: it lacks a rank's file"):
        assert latest_checkpoint(copy) == copy / "global_step3"
    shutil.rmtree(copy / "global_step2")
    with pytest.warns(UserWarning, match="no such checkpoint"):
        assert latest_checkpoint(copy) == copy / "global_step3"


def test_a_trainer_folder_has_its_optimizer_under_the_tag(written, tmp_path):
    """The tag is DeepSpeed's. The two files beside it are placed as the Trainer places them."""
    copy = shutil.copytree(written / "zero2-bf16", tmp_path / "checkpoint-3")
    shutil.copy(written / "zero2-weights.pt", copy / "pytorch_model.bin")
    (copy / "trainer_state.json").write_text('{"global_step": 3}')
    found = inspect_checkpoint(latest_checkpoint(tmp_path))
    assert [item.role for item in found.sections] == ["model", "optimizer", "optimizer"]
    assert found.findings == []
