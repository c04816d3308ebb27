"""A parameter that the optimizer trains and that the model does not hold."""

import warnings

import pytest
import torch
from support import SAMPLES, assert_same, net, plain_save, trained
from torch import nn

from checkpoint_doctor import safe_resume, save_checkpoint


def build(device="cpu", seed=0, own_group=False):
    model, temperature = net(device, seed), nn.Parameter(torch.full((), 1.0 + seed, device=device))
    groups = [[temperature], list(model.parameters())] if own_group else [[*model.parameters(), temperature]]
    return model, torch.optim.AdamW([{"params": group} for group in groups], 0.05), temperature


def run(model, optimizer, temperature):
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.randn(4, 6, device=temperature.device)) * temperature - 3).square().mean().backward()
        optimizer.step()
    return [temperature, *model.parameters()]


@pytest.mark.parametrize("background", [False, True])
def test_training_continues_exactly(path, device, background):
    first, second = build(device), build(device, seed=1)
    run(*first)
    save_checkpoint(path, *first[:2], background=background)
    expected = run(*first)
    resumed = safe_resume(path, *second[:2])
    assert (resumed.skipped, resumed.notes, resumed.extras) == ([], [], {})
    assert_same(expected, run(*second))


def test_the_call_that_restores_the_optimizer_restores_it(path):
    first, second = build(), build(seed=1)
    run(*first)
    save_checkpoint(path, *first[:2])
    safe_resume(path, second[0])
    assert second[2].item() == 2
    safe_resume(path, optimizer=second[1])
    assert_same(first[2], second[2])


def test_it_is_found_in_a_regrouped_optimizer(path):
    first, second = build(), build(seed=1, own_group=True)
    run(*first)
    save_checkpoint(path, *first[:2])
    safe_resume(path, *second[:2], strict=False)
    assert_same([first[2], first[1].state[first[2]]], [second[2], second[1].state[second[2]]])


def test_only_a_file_that_holds_one_needs_version_3(path):
    def saved(*objects, **more):
        save_checkpoint(path, *objects, **more)
        contents = torch.load(path, weights_only=True)
        return contents["checkpoint_doctor"]["format_version"], list(contents.get("checkpoint_doctor_parameters", ()))

    model, optimizer = trained()
    assert saved(*build()[:2]) == (3, ["optimizer[6]"])
    assert saved(model, optimizer) == (1, [])
    assert saved(optimizer=optimizer) == (1, [])
    assert saved(model[:2], optimizer, others={"head": model[4]}) == (1, [])
    model[:2].requires_grad_(False)
    assert saved(model[4], torch.optim.AdamW(model.parameters())) == (1, [])


def test_a_file_that_lacks_the_value_warns_unless_the_script_may_have_it(path):
    model, optimizer, temperature = build()
    plain_save(path, model, optimizer)
    with pytest.warns(UserWarning, match=r"trains parameter 6 of shape \[\] outside"):
        safe_resume(path, *build()[:2])
    plain_save(path, model, optimizer, temperature=temperature)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "outside" in safe_resume(path, *build()[:2]).notes[0]


def test_the_sample_of_format_version_3_opens_whole():
    model, temperature = nn.Linear(2, 1, bias=False), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([model.weight, temperature], lr=0.25, momentum=0.5)
    resumed = safe_resume(SAMPLES / "outside-parameter-v3.pt", model, optimizer)
    assert (model.weight.tolist(), temperature.item(), resumed.extras) == ([[0.5, 1.5]], 2.5, {"step": 1})
    assert optimizer.state[temperature]["momentum_buffer"].item() == 2
