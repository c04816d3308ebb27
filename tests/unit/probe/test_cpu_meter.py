"""The CPU's meter sees each allocation, and changes no result."""

import inspect

import pytest
import torch
from torch import nn

from checkpoint_doctor.probe import budgets
from checkpoint_doctor.probe.memory import cpu_meter
from checkpoint_doctor.probe.memory import cpu_meter as meters
from checkpoint_doctor.probe.objects.graph import Graphs


@pytest.fixture
def meter():
    meter = meters.CpuMeter(Graphs())
    meter.start()
    yield meter
    meter.stop()


def of_size(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def test_the_highest_point_lists_what_was_alive_then(meter):
    highest = meter.counter.follow_peak()
    kept = [of_size(100)]
    of_size(50)
    of_size(1000)
    kept.append(of_size(10))
    assert sorted(allocation.nbytes for allocation in highest.allocations()) == [100, 1000]
    assert highest.nbytes == 1100
    assert sorted(allocation.nbytes for allocation in meter.counter.live()) == [10, 100]


def test_a_stack_has_the_librarys_frames_and_then_the_users(meter):
    layer, line = nn.Linear(4, 4, bias=False), inspect.currentframe().f_lineno
    stack = meter.counter.allocation_of(layer.weight.untyped_storage()).stack
    assert stack[0].filename == inspect.getfile(nn.Linear)
    assert cpu_meter.Frame(__file__, line) in stack


def test_a_load_is_seen(meter, path):
    torch.save(of_size(5000), path)
    loaded = torch.load(path, weights_only=True)
    assert meter.counter.allocated == loaded.nbytes


def test_the_copies_that_autocast_keeps_are_seen(meter):
    weight = torch.ones(64, 64, requires_grad=True)
    with torch.autocast("cpu", cache_enabled=False):
        product = torch.mm(weight, weight)
    assert meter.counter.allocated == weight.nbytes + 3 * product.nbytes


def test_the_backward_formulas_that_a_dispatch_mode_changes_stay_the_same(meter):
    def gradient():
        values = torch.rand(50, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
        return torch.autograd.grad(values.prod(1).sum() + values.cumprod(1).sum(), values)[0]

    metered = gradient()
    meter.stop()
    assert torch.equal(metered, gradient())


def test_a_scripts_own_profiler_sees_its_operators(meter):
    with torch.autograd.profiler.profile() as profile:
        torch.ones(3).exp()
    assert "aten::exp" in {event.name for event in profile.function_events}


def test_a_phase_with_too_many_operators_is_measured_in_part(meter, monkeypatch):
    monkeypatch.setattr(budgets, "OPERATORS_A_PHASE", 5)
    meter.start()
    kept = [of_size(1) for _ in range(9)]
    assert meter.counter.allocated == len(kept) - 4
    assert meter.missed_some
