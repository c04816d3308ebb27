"""Each private part of torch that we lean on, checked directly, so that a change in torch points at its cause."""

import copy
import sys

import pytest
import torch
from support import assert_same, plain_save, train, trained, untrained
from torch import nn

from checkpoint_doctor import safe_resume
from checkpoint_doctor.checkpoints.live import torch_internals as restoring
from checkpoint_doctor.checkpoints.tensors.buffers import host_buffer


def test_load_hooks_are_seen():
    module = nn.BatchNorm1d(2)
    assert not (restoring.may_read_values(module) or restoring.may_excuse_keys(module))
    module._register_load_state_dict_pre_hook(lambda *_: None)
    module.register_load_state_dict_post_hook(lambda *_: None)
    assert restoring.may_read_values(module)
    assert restoring.may_excuse_keys(module)
    assert [restoring.fills_in_batch_count(module, {"version": version}) for version in (1, 2)] == [True, False]


def test_a_hollow_copy_runs_hooks_on_itself():
    model, seen = nn.Sequential(nn.Linear(2, 2)), []
    model[0]._register_load_state_dict_pre_hook(lambda module, *_: seen.append(module), with_module=True)
    hollow = restoring.hollow_copy(model)
    hollow.load_state_dict(hollow.state_dict())
    assert seen == [hollow[0]]
    assert hollow[0].weight.is_meta
    assert not model[0].weight.is_meta


def test_optimizer_hooks_and_the_frame_of_state_dict():
    optimizer, answers = torch.optim.Adam(nn.Linear(1, 1).parameters()), []
    assert restoring.takes_load_hooks(optimizer)
    assert restoring.takes_load_hooks(copy.deepcopy(optimizer))
    assert not restoring.has_load_pre_hooks(optimizer)
    optimizer.register_load_state_dict_pre_hook(lambda *_: None)
    assert restoring.has_load_pre_hooks(optimizer)

    class State(dict):
        def items(self):
            answers.append(restoring.is_state_dict_frame(sys._getframe(1)))
            return []

    optimizer.state = State()
    optimizer.state_dict()
    optimizer.state.items()
    assert answers == [True, False]


@pytest.mark.cuda
def test_a_buffer_is_pinned_only_while_in_use():
    with host_buffer(4096, torch.device("cuda", 0)) as memory:
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        assert tensor.is_pinned()
    assert not tensor.is_pinned()


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
def test_a_driver_that_refuses_to_pin_changes_nothing_but_the_speed(path, monkeypatch):
    monkeypatch.setattr(restoring, "_FOR_EVERY_GPU", 2**30)
    with host_buffer(4096, torch.device("cuda", 0)) as memory:
        assert not torch.frombuffer(memory, dtype=torch.uint8).is_pinned()
    first, second = trained("cuda"), untrained("cuda")
    plain_save(path, *first)
    safe_resume(path, *second, placement="now")
    assert_same(first, second)
    assert train(*second)
