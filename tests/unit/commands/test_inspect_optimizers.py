"""What inspect says about the state of real optimizers."""

import copy
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import codes, finding, net, plain_save, rezip, train, trained
from torch.overrides import TorchFunctionMode

from checkpoint_doctor import inspect_checkpoint, save_checkpoint
from checkpoint_doctor.checkpoints.rewrite import values


def cast_state(optimizer, **dtypes):
    state = copy.deepcopy(optimizer.state_dict())
    for entry in state["state"].values():
        entry.update({key: entry[key].to(dtype) for key, dtype in dtypes.items() if key in entry})
    return state


def embedding_optimizer(gradients, make=torch.optim.Adam):
    """One step, in which only the first of ten rows is used."""
    table = torch.nn.Embedding(10, len(gradients))
    optimizer = make(table.parameters())
    (table(torch.tensor(0)) * torch.tensor(gradients)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("container", ["zip", "compressed", "sharded"])
def test_second_moments_that_float16_lost(path, monkeypatch, container, first_dtype):
    monkeypatch.setattr(values, "BLOCK_BYTES", 12)
    optimizer = embedding_optimizer([1.0, 1e-3, 1.0, -1e-4])
    state = cast_state(optimizer, exp_avg=first_dtype, exp_avg_sq=torch.float16)
    if container == "sharded":
        state = {"state": {"weight": state["state"][0]}, "param_groups": [{"params": ["weight"], "eps": 1e-8}]}
        dcp.save({"optimizer": state}, checkpoint_id=path)
    else:
        torch.save(state, path)
    if container == "compressed":
        rezip(path, zipfile.ZIP_DEFLATED)
    assert "rounded 2 second moments" in finding(inspect_checkpoint(path, verify=True), "state-underflow")["message"]
    assert "--verify checks that" in inspect_checkpoint(path).notes[-1]


def test_underflow_with_no_first_moment(path):
    torch.save(cast_state(embedding_optimizer([2.5e-3, 1e-4], torch.optim.RMSprop), square_avg=torch.float16), path)
    assert codes(inspect_checkpoint(path, verify=True)) == {"state-underflow"}


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
@pytest.mark.parametrize(("dtype", "gradient"), [(torch.float16, 1.0), (torch.bfloat16, 1e-4), (torch.float32, 1e-25)])
def test_unused_rows_are_no_underflow(path, make, dtype, gradient):
    keys = ("exp_avg", "exp_avg_sq", "square_avg", "sum")
    torch.save(cast_state(embedding_optimizer([gradient], make), **dict.fromkeys(keys, dtype)), path)
    assert inspect_checkpoint(path, verify=True).findings == []


class AfterUpdates(TorchFunctionMode):
    """Interrupts a step as a signal handler would."""

    def __init__(self, updates, interrupt):
        super().__init__()
        self.left, self.interrupt = updates, interrupt

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.addcdiv_:
            self.left -= 1
            if self.left == 0:
                self.interrupt()
        return result


@pytest.mark.parametrize("updates", [1, 2, 3, 4, 5])
def test_a_save_in_the_middle_of_a_step(path, updates):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    train(model, optimizer, 1)
    scheduler.step()
    with AfterUpdates(updates, lambda: plain_save(path, model, optimizer, scheduler=scheduler.state_dict())):
        optimizer.step()
    found = inspect_checkpoint(path)
    assert f"the first {updates} parameter" in finding(found, "inconsistent-state")["message"]
    assert found.verdict.startswith("It was saved in the middle")


@pytest.mark.parametrize(("layer", "frozen_steps"), [(0, 1), (0, 3), (4, 3)])
def test_a_layer_that_was_unfrozen_later(path, layer, frozen_steps):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    model[layer].requires_grad_(False)
    train(model, optimizer, frozen_steps)
    model.requires_grad_(True)
    train(model, optimizer)
    plain_save(path, model, optimizer)
    assert inspect_checkpoint(path, verify=True).findings == []


def test_a_pickled_optimizer_that_dropped_a_parameter(path):
    _, optimizer = trained()
    optimizer.param_groups[0]["params"].pop()
    torch.save(optimizer, path)
    assert finding(inspect_checkpoint(path), "orphan-state")["bytes"] == 2 * 3 * 4 + 4


def test_a_history_in_extras(path):
    model, optimizer = trained()
    save_checkpoint(path, model, optimizer, extras={"history": [copy.deepcopy(optimizer.state_dict())]})
    assert "in all: history.0." in finding(inspect_checkpoint(path), "duplicate-state")["message"]
