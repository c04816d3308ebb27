"""Saving while optimizer state is still waiting for the first step."""

import psutil
import pytest
import torch
from support import MIB, assert_same, train, trained, untrained

from checkpoint_doctor import safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.resume.optimizers.pending_state import Pending
from checkpoint_doctor.checkpoints.save import checkpoint, snapshot

both_ways = pytest.mark.parametrize("background", [False, True])


class OwnSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure):
        loss = closure()
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["velocity"] = state.get("velocity", 0) + param.grad
            state["seen"] = state.get("seen", torch.tensor(0)) + 1
            param.data -= 0.01 * state["velocity"]
        return loss


def save(*arguments, **options):
    if future := save_checkpoint(*arguments, **options):
        future.result()


@both_ways
@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda params: torch.optim.AdamW(params, fused=True), OwnSGD])
def test_the_file_is_as_before_and_the_state_still_waits(tmp_path, device, make, background):
    first, second = trained(device, make), untrained(device, make)
    save(tmp_path / "first.pt", *first)
    safe_resume(tmp_path / "first.pt", *second, placement="late")
    save(tmp_path / "second.pt", *second, background=background)
    assert_same(*(torch.load(tmp_path / name, weights_only=True)["optimizer"] for name in ("first.pt", "second.pt")))
    assert {(type(item), item.on_host) for item in dict.values(second[1].state)} == {(Pending, False)}
    losses = []
    for pair in (first, second):
        torch.manual_seed(1)
        losses.append(train(*pair))
    assert losses[0] == losses[1]


@both_ways
def test_state_that_needs_a_cast_is_saved_as_the_optimizer_will_have_it(path, device, background):
    save(path, *trained(device))
    model = untrained(device)[0].double()
    optimizer = torch.optim.AdamW(model.parameters())
    safe_resume(path, model, optimizer, placement="late")
    save(path, model, optimizer, background=background)
    list(optimizer.state.values())
    assert_same(torch.load(path, weights_only=True)["optimizer"], optimizer.state_dict())


def test_state_that_the_script_has_looked_at_and_changed(path):
    pair = untrained()
    save(path, *trained())
    safe_resume(path, *pair, placement="late")
    pair[1].state_dict()["state"][0]["exp_avg"].fill_(7)
    save(path, *pair)
    assert torch.load(path, weights_only=True)["optimizer"]["state"][0]["exp_avg"].unique().tolist() == [7]


@both_ways
def test_it_is_not_brought_into_memory(path, device, monkeypatch, background):
    def build():
        params = [torch.nn.Parameter(torch.zeros(10 * MIB, device=device)) for _ in range(2)]
        return torch.optim.SGD(params, momentum=0.9)

    optimizer = build()
    for param in optimizer.param_groups[0]["params"]:
        optimizer.state[param]["momentum_buffer"] = torch.ones_like(param)
    save(path, optimizer=optimizer)
    optimizer = build()
    safe_resume(path, optimizer=optimizer, placement="late")
    snapshot.release_kept_memory()
    resident, write_values = [psutil.Process().memory_info().rss], checkpoint.write_values

    def write_and_measure(*arguments):
        write_values(*arguments)
        resident.append(psutil.Process().memory_info().rss)

    monkeypatch.setattr(checkpoint, "write_values", write_and_measure)
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated")
    save(path, optimizer=optimizer, background=background)
    assert resident[1] - resident[0] < 40 * MIB
    assert torch.cuda.memory_stats().get("allocation.all.allocated") == allocations
    assert torch.load(path, weights_only=True)["optimizer"]["state"][1]["momentum_buffer"].min() == 1
