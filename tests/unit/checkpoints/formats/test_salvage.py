"""Which sections of a cut or damaged checkpoint count as whole."""

import json
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support import flip_byte, plain_save, train

from checkpoint_doctor import DamagedError
from checkpoint_doctor.checkpoints.formats.reader import read_index
from checkpoint_doctor.checkpoints.formats.salvage import is_whole
from checkpoint_doctor.checkpoints.formats.verify import verify_data


def whole_keys(path, verify=False):
    index = read_index(path)
    corrupt = verify_data(index).corrupt_storages if verify else ()
    return [section.key for section in index.sections if is_whole(index, section, corrupt)]


@pytest.fixture
def last_moment(path):
    """Saves a checkpoint, and gives the tensor that is written last."""
    model = torch.nn.Linear(6, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    plain_save(path, model, optimizer)
    return optimizer.state[model.bias]["exp_avg_sq"]


@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut", "zeros to the end"])
def test_the_model_outlives_a_cut_in_the_optimizer(path, last_moment, filler):
    assert whole_keys(path) == ["model", "optimizer"]
    raw = path.read_bytes()
    at = raw.index(last_moment.numpy().tobytes()) + 4
    path.write_bytes(raw[:at] + filler * (len(raw) - at))
    assert whole_keys(path) == ["model"]


def test_a_flipped_bit_costs_only_its_section(path, last_moment):
    flip_byte(path, last_moment)
    assert whole_keys(path, verify=True) == ["model"]


def test_a_malformed_directory_costs_nothing(path, last_moment):
    raw = bytearray(path.read_bytes())
    raw[raw.rindex(b"PK\x01\x02")] = 0
    path.write_bytes(raw)
    assert read_index(path).damage[0].message == "its zip directory is malformed"
    assert whole_keys(path, verify=True) == ["model", "optimizer"]


def test_a_changed_name_gives_no_tensor_anothers_data(path):
    torch.save({"a": {"weight": torch.zeros(4)}, "b": {"weight": torch.ones(4)}}, path)
    raw = path.read_bytes()
    before, _, after = raw.rpartition(b"data/1")
    path.write_bytes(before + b"data/0" + after)
    offset = read_index(path).root["a"]["weight"].storage.offset
    assert raw[offset : offset + 16] == bytes(16)
    path.write_bytes(raw[: raw.index(b"data/1")].replace(b"data/0", b"data/1"))
    assert whole_keys(path) == []


def test_the_index_of_a_cut_file_is_checked_too(path):
    torch.save({"model": {"weight": torch.zeros(4)}, "note": "first"}, path)
    path.write_bytes(path.read_bytes().replace(b"first", b"fifst")[:-30])
    with pytest.raises(DamagedError, match="does not match its checksum"):
        read_index(path)


def test_weights_that_lack_a_shard_are_not_whole(tmp_path):
    save_file({"a.weight": torch.ones(2)}, tmp_path / "one.safetensors")
    (tmp_path / "two.safetensors").touch()
    weight_map = {"a.weight": "one.safetensors", "b.weight": "two.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert [section.key for section in read_index(tmp_path).sections] == ["model"]
    assert whole_keys(tmp_path) == []


def test_a_sharded_section_that_lacks_a_setting_is_not_whole(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"scheduler": {"last_epoch": 3, "base_lrs": [0.1]}}, checkpoint_id=tmp_path)
    assert whole_keys(tmp_path) == ["scheduler"]
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-10])
    assert whole_keys(tmp_path) == []
