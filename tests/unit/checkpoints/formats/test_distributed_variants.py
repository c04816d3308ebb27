"""The ways in which torch.distributed.checkpoint can write a folder."""

import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, flip_byte, net, train, trained, untrained
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from checkpoint_doctor import CheckpointError, inspect_checkpoint, safe_resume

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
needs_safetensors_format = pytest.mark.skipif(
    not hasattr(filesystem, "SerializationFormat"), reason="this torch writes only zips"
)


def build(seed, decays=(0.1, 0.0), cut=2):
    model = net(seed=seed)
    params = list(model.parameters())
    groups = [{"params": params[:cut], "weight_decay": decays[0]}, {"params": params[cut:], "weight_decay": decays[1]}]
    return model, torch.optim.AdamW(groups)


def saved(folder, flatten=False, decays=(0.1, 0.0), **options):
    first = build(0, decays)
    train(*first)
    model, optimizer = get_state_dict(*first, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    dcp.save({"model": model, "optimizer": optimizer, "step": 2}, checkpoint_id=folder, **options)
    return first


def in_safetensors_format(folder):
    return dcp.FileSystemWriter(folder, serialization_format=filesystem.SerializationFormat.SAFETENSORS)


def check_resumes(folder, first, second):
    assert safe_resume(folder, *second).extras == {"step": 2}
    assert_same(first, second)
    assert inspect_checkpoint(folder, verify=True).findings == []


@pytest.mark.skipif("use_collectives" not in inspect.signature(dcp.save).parameters, reason="needs a newer torch")
def test_without_collectives(tmp_path):
    check_resumes(tmp_path, saved(tmp_path, use_collectives=False), build(1))


@pytest.mark.parametrize("decays", [(0.1, 0.0), (0.1, 0.1)], ids=["groups differ", "groups are alike"])
def test_flattened_optimizer_state(tmp_path, decays):
    check_resumes(tmp_path, saved(tmp_path, flatten=True, decays=decays), build(1, decays))


def test_inspect_takes_flattened_state_for_an_optimizer(tmp_path):
    saved(tmp_path, flatten=True)
    (optimizer,) = inspect_checkpoint(tmp_path).to_dict()["optimizers"]
    assert [group["weight_decay"] for group in optimizer["groups"]] == [0.1, 0.0]


def test_flattened_state_of_other_groups_is_refused(tmp_path):
    saved(tmp_path, flatten=True)
    with pytest.raises(CheckpointError, match=r"different settings for 0\.weight and 1\.weight"):
        safe_resume(tmp_path, *build(1, cut=3))


def test_an_object_that_flattens_its_own_state_gets_it_flat(tmp_path):
    class Container:
        def state_dict(self):
            return {"param_groups.0.weight.lr": None}

        def load_state_dict(self, state):
            self.loaded = state

    model, optimizer = saved(tmp_path, flatten=True)
    container = Container()
    safe_resume(tmp_path, others={"optimizer": container})
    assert_same(container.loaded["state.0.weight.exp_avg"], optimizer.state[model[0].weight]["exp_avg"])


@needs_safetensors_format
def test_the_safetensors_format(tmp_path):
    check_resumes(tmp_path, saved(tmp_path, storage_writer=in_safetensors_format(tmp_path)), build(1))


@needs_safetensors_format
def test_a_cut_file_in_the_safetensors_format_is_truncated(tmp_path):
    saved(tmp_path, storage_writer=in_safetensors_format(tmp_path))
    data = tmp_path / "__0_0.distcp"
    data.write_bytes(data.read_bytes()[:-1])
    assert [item.code for item in inspect_checkpoint(tmp_path).findings] == ["truncated"]


def test_a_changed_byte_in_flattened_state_is_found(tmp_path):
    model, optimizer = saved(tmp_path, flatten=True)
    flip_byte(tmp_path / "__0_0.distcp", optimizer.state[model[0].weight]["exp_avg"])
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        safe_resume(tmp_path, *build(1))


def test_a_plain_optimizer_state_dict_keeps_its_numbered_state(tmp_path):
    model, optimizer = trained()
    dcp.save({"run": {"model": model.state_dict(), "optimizer": optimizer.state_dict()}}, checkpoint_id=tmp_path)
    restored = untrained()
    safe_resume(tmp_path, *restored)
    assert_same(restored[1].state_dict()["state"], optimizer.state_dict()["state"])
