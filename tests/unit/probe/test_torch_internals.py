"""Each private part of torch that we lean on, checked directly, so that a change in torch points at its cause."""

import weakref

import pytest
import torch
from support import SCRIPTS, python
from torch import nn

from checkpoint_doctor.probe import torch_internals as probing
from checkpoint_doctor.probe.tensors import storages_of


def test_a_storage_has_one_python_object_for_as_long_as_it_lives():
    tensor = torch.ones(4)
    watched, view = weakref.ref(storages_of(tensor)[0]), tensor[1:]
    del tensor
    assert watched() is storages_of(view)[0]
    del view
    assert watched() is None


def test_saved_tensors_are_found_and_never_unpacked_through_a_hook():
    weight = torch.ones(3, requires_grad=True)
    result = weight.exp()
    assert [tensor.data_ptr() for tensor in probing.saved_tensors(result.grad_fn, False)] == [result.data_ptr()]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, pytest.fail):
        packed = weight.exp()
    assert list(probing.saved_tensors(packed.grad_fn, hooks_in_use=not probing.shows_unpack_hooks())) == []


@pytest.mark.filterwarnings("ignore")
def test_parameters_and_buffers_are_those_that_a_module_lists():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False), shared)
    model.register_module("absent", None)
    if hasattr(torch.jit, "script"):
        model.scripted = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    model.compiled = torch.compile(nn.BatchNorm1d(2), backend="eager")
    found = [sorted(map(id, tensors)) for tensors in probing.parameters_and_buffers([model, shared])]
    assert found == [sorted(map(id, model.parameters())), sorted(map(id, model.buffers()))]


def test_nodes_are_numbered_in_order():
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor * 2)

    first = torch.ones(1, requires_grad=True).exp()
    second = first.exp().grad_fn
    assert probing.oldest_node([second]) == probing.oldest_node([second, first.grad_fn]) + 1
    assert probing.oldest_node([Custom.apply(first).grad_fn]) is None


def test_the_parts_of_a_sparse_tensor():
    assert [storage.nbytes() for storage in storages_of(torch.ones(3).to_sparse())] == [24, 12]


def test_the_parts_that_patch_torch_for_good(tmp_path):
    assert python(SCRIPTS / "patched_torch.py", cwd=tmp_path).stdout == "ok\n"
