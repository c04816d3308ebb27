"""Merged shards equal, bit for bit, what torch's and DeepSpeed's own converters made of them."""

import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SAMPLES, assert_same

from checkpoint_doctor import (
    CheckpointError,
    DamagedError,
    convert_checkpoint,
    diff_checkpoints,
    inspect_checkpoint,
    repair_checkpoint,
)
from checkpoint_doctor.checkpoints.formats.reader import read_index
from checkpoint_doctor.checkpoints.rewrite import values


@pytest.fixture(scope="module", params=[2, 3], ids=["2 ranks", "3 ranks"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with tarfile.open(SAMPLES / "merged" / f"ranks-{request.param}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def load(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("block_bytes", [24, 2**22])
@pytest.mark.parametrize("name", ["fsdp2", "fsdp2-flat", "zero1-fp32", "zero1", "zero2", "zero3"])
def test_it_equals_the_librarys_own_converter(written, path, monkeypatch, name, block_bytes):
    monkeypatch.setattr(values, "BLOCK_BYTES", block_bytes)
    convert_checkpoint(written / name, path)
    assert_same(load(path), load(written / f"{name}.pt"))
    assert diff_checkpoints(written / name, written / f"{name}.pt").differences == []


def test_the_partitions_that_zero_to_fp32_refuses_give_the_engines_master_weights(written, path):
    convert_checkpoint(written / "zero1-bf16-optimizer", path)
    masters = load(written / "zero1-bf16-optimizer.pt")
    assert_same({name: load(path)[name] for name in masters}, masters)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_zeros_ties_survive_or_are_reported(written, tmp_path, name):
    convert_checkpoint(written / name, tmp_path / "a.pt", dtype="bfloat16")
    ours, theirs = load(tmp_path / "a.pt"), load(written / f"{name}.pt")
    assert list(ours) == list(theirs)
    assert ours["tied.weight"].data_ptr() == ours["first.weight"].data_ptr()
    assert_same(ours["first.weight"], theirs["first.weight"].bfloat16())
    result = convert_checkpoint(written / name, tmp_path / "a.safetensors")
    assert_same(load_file(tmp_path / "a.safetensors"), theirs)
    assert "tied to first.weight" in next(item.change for item in result.changed if item.name == "tied.weight")


@pytest.mark.parametrize("name", ["fsdp2", "fsdp2-flat"])
def test_an_optimizer_goes_on_naming_its_renamed_parameters(written, path, name):
    convert_checkpoint(written / name, path, rename={"last.": "head."})
    saved = load(path)
    assert "head.weight" in saved["model"]
    assert "head.weight" in str(saved["optimizer"])
    assert "last." not in str(saved["optimizer"])


@pytest.mark.parametrize(("name", "lost"), [("zero3", "*/*rank_1_*optim_states.pt"), ("fsdp2", "__1_0.distcp")])
def test_a_missing_rank_is_refused(written, tmp_path, path, name, lost):
    copy = shutil.copytree(written / name, tmp_path / name)
    next(copy.glob(lost)).unlink()
    for command in (convert_checkpoint, repair_checkpoint):
        with pytest.raises(CheckpointError, match=r"rank_1_|__1_0|none of its weights"):
            command(copy, path)
    assert not path.exists()


def test_zero_2_keeps_its_short_weights_when_a_rank_is_lost(written, tmp_path, path):
    copy = shutil.copytree(written / "zero2", tmp_path / "run")
    next(copy.glob("*/*rank_1_*optim_states.pt")).unlink()
    repair_checkpoint(copy, path)
    assert [section.role for section in inspect_checkpoint(path).sections if section.role != "other"][:1] == ["model"]
    assert not inspect_checkpoint(path).optimizers
    weight = load(path)["mp_rank_00_model_states"]["module"]["first.weight"]
    assert_same(weight, load(written / "zero2.pt")["first.weight"].bfloat16())


def test_zero_3_without_its_partitions_is_not_merged_into_empty_tensors(written, tmp_path, path):
    copy = shutil.copytree(written / "zero3", tmp_path / "run", ignore=shutil.ignore_patterns("*optim_states.pt"))
    with pytest.raises(CheckpointError, match="Copy those too"):
        convert_checkpoint(copy, path)


def test_a_flipped_bit_in_a_partition_stops_the_merge(written, tmp_path, path):
    copy = shutil.copytree(written / "zero3", tmp_path / "run")
    storage = read_index(copy).with_role("optimizer")[1].node["fp32_flat_groups"][0].storage
    with open(storage.source.path, "r+b") as file:
        file.seek(storage.offset)
        byte = file.read(1)[0]
        file.seek(storage.offset)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(DamagedError, match="does not match its checksum"):
        convert_checkpoint(copy, path)
    assert not path.exists()


def test_hugging_face_shards_become_one_state_dict(tmp_path):
    state = {"a.weight": torch.randn(3, 5), "b.weight": torch.randn(7).half()}
    folder = tmp_path / "saved"
    folder.mkdir()
    for key, tensor in state.items():
        save_file({key: tensor}, folder / f"{key}.safetensors")
    index = '{"weight_map": {"a.weight": "a.weight.safetensors", "b.weight": "b.weight.safetensors"}}'
    (folder / "model.safetensors.index.json").write_text(index)
    convert_checkpoint(folder, tmp_path / "one.safetensors")
    assert_same(load_file(tmp_path / "one.safetensors"), state)
    convert_checkpoint(folder, tmp_path / "one.pt")
    assert_same(load(tmp_path / "one.pt"), state)
    assert diff_checkpoints(folder, tmp_path / "one.safetensors").identical
