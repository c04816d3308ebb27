"""Until its first step, an optimizer with pending state behaves as a loaded one to anyone who looks."""

import copy
import gc
import os
import pickle
import shutil
from collections import defaultdict

import psutil
import pytest
import torch
from support import MIB, assert_same, net, plain_save, train, trained, untrained

from checkpoint_doctor import safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.resume.optimizers.pending_state import Pending
from checkpoint_doctor.checkpoints.storage import private_copy

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def pair(path, device):
    """The run that saved, and one resumed from it."""
    first, second = trained(device), untrained(device)
    plain_save(path, *first)
    assert safe_resume(path, *second, placement="late").placement == "late"
    return first, second


def pending(optimizer):
    return sum(isinstance(value, Pending) for value in dict.values(optimizer.state))


def assert_continue_alike(first, second):
    for model, optimizer in (first, second):
        torch.manual_seed(7)
        train(model, optimizer)
    assert_same(first[0], second[0])
    assert_same(first[1], second[1])


LOOKS = {
    "index": lambda state: [state[param] for param in state],
    "get": lambda state: [state.get(param) for param in state],
    "setdefault": lambda state: [state.setdefault(param, {}) for param in state],
    "values": lambda state: list(state.values()),
    "items": lambda state: [entry for _, entry in state.items()],
    "dict": lambda state: list(dict(state).values()),
    "unpack": lambda state: list({**state}.values()),
    "copy": lambda state: list(state.copy().values()),
    "copy.copy": lambda state: list(copy.copy(state).values()),
    "deepcopy": lambda state: list(copy.deepcopy(state).values()),
    "pickle": lambda state: list(pickle.loads(pickle.dumps(state)).values()),
    "or": lambda state: list((state | {}).values()),
    "ror": lambda state: list(({} | state).values()),
    "pop": lambda state: [state.pop(param) for param in list(state)],
    "popitem": lambda state: [state.popitem()[1] for _ in range(len(state))],
}


@pytest.mark.parametrize("look", LOOKS)
def test_every_way_of_looking_gives_the_loaded_state(pair, look):
    (_, saved), (_, resumed) = pair
    assert pending(resumed) == len(resumed.state) == 6
    assert_same(LOOKS[look](saved.state), LOOKS[look](resumed.state))


def test_state_dict_does_not_place_and_is_still_live(pair):
    first, second = pair
    assert_same(first[1], second[1], devices=False)
    assert pending(second[1]) == 6
    for _, optimizer in pair:
        optimizer.state_dict()["state"][0]["exp_avg"].mul_(3)
    assert_continue_alike(first, second)
    assert pending(second[1]) == 0


def test_a_deep_copy_and_a_pickle_continue_alike(pair):
    first, second = pair
    assert_continue_alike(copy.deepcopy(first), copy.deepcopy(second))
    assert_continue_alike(first, pickle.loads(pickle.dumps(second)))


def test_get_optimizer_state_dict(pair):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    assert_same(*(get_optimizer_state_dict(*run) for run in pair), devices=False)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 cannot compile a step over a subclass of dict")
def test_a_compiled_step(pair):
    for model, optimizer in pair:
        torch.compiler.reset()
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        torch.compile(optimizer.step, backend="eager")()
    assert_same(pair[0][0], pair[1][0])


def test_a_first_look_under_inference_mode(pair):
    with torch.inference_mode():
        list(pair[1][1].state.values())
    assert_continue_alike(*pair)


@pytest.mark.parametrize("harm", ["delete", "truncate", "save over", "save resumed run over"])
def test_the_file_may_go_before_the_first_step(pair, path, harm):
    if harm == "delete":
        path.unlink()
    elif harm == "truncate":
        os.truncate(path, 0)
    else:
        plain_save(path, *(pair[1] if "resumed" in harm else untrained()))
    assert_continue_alike(*pair)


@pytest.mark.parametrize("cancel", ["clear", "replace", "load"])
def test_cancelling_forgets_the_state_and_frees_the_private_copy(path, cancel):
    plain_save(path, *trained())
    model, optimizer = untrained()
    gc.collect()
    descriptors = psutil.Process().num_fds()
    safe_resume(path, model, optimizer, placement="late")
    gc.collect()
    assert psutil.Process().num_fds() > descriptors
    if cancel == "clear":
        optimizer.state.clear()
    elif cancel == "replace":
        optimizer.state = defaultdict(dict)
    else:
        optimizer.load_state_dict(untrained()[1].state_dict())
    gc.collect()
    assert psutil.Process().num_fds() == descriptors
    train(model, optimizer, 1)
    assert {entry["step"].item() for entry in optimizer.state.values()} == {1}


def test_a_parameter_without_a_gradient_stays_pending(pair):
    for model, _ in pair:
        model[0].requires_grad_(False)
        model.zero_grad()
    train(*pair[1], steps=1)
    assert pending(pair[1][1]) == 2


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python has no memfd_create")
def test_without_disk_room_it_waits_in_host_memory_and_without_that_is_placed_at_once(path, monkeypatch):
    first = trained()
    plain_save(path, *first)
    monkeypatch.setattr(private_copy, "FICLONE", 0)
    monkeypatch.setattr(private_copy, "_SPARE_BYTES", shutil.disk_usage(path.parent).total * 1000)
    in_memory, at_once = untrained(), untrained()
    assert "host memory" in safe_resume(path, *in_memory, placement="late").placement_reason
    monkeypatch.setattr(private_copy, "host_free_bytes", lambda: 0)
    resumed = safe_resume(path, *at_once, placement="late")
    assert resumed.placement == "now"
    assert "room" in resumed.placement_reason
    path.unlink()
    assert_same(first[1], at_once[1])
    assert_continue_alike(first, in_memory)


def test_auto_is_late_only_on_cuda(path, device):
    save_checkpoint(path, *trained(device))
    assert safe_resume(path, *untrained(device)).placement == {"cpu": "now", "cuda": "late"}[device]
    save_checkpoint(path, *trained(device, torch.optim.Adagrad))
    assert safe_resume(path, *untrained(device, torch.optim.Adagrad)).placement == "now"


@pytest.mark.cuda
def test_resuming_and_an_early_state_dict_allocate_nothing_on_the_gpu(path):
    plain_save(path, *trained("cuda", width=MIB // 64))
    model = net("cuda", width=MIB // 64)
    optimizer = torch.optim.AdamW(model.parameters())
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    safe_resume(path, model, optimizer)
    optimizer.state_dict()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
