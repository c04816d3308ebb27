"""Which calls of an optimizer count as steps."""

import torch

from checkpoint_doctor.probe.recorder.clock import StepClock


def optimizer():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)])


def step(clock, optimizer, skipped=False):
    clock.elect(optimizer)
    return clock.tick(optimizer, skipped)


def test_dummy_steps_of_two_optimizers_are_none_of_the_scripts():
    clock, first, second = StepClock(), optimizer(), optimizer()
    for clock.is_training in (False, True, True):
        assert [step(clock, first), step(clock, second)] == [True, False]
    assert (clock.steps, clock.script_steps, clock.updates, clock.calls) == (3, 2, 4, 6)


def test_a_skipped_step_counts_for_the_script_alone():
    clock, only = StepClock(), optimizer()
    clock.is_training = True
    assert not step(clock, only, skipped=True)
    for only.found_inf, counts in ((torch.ones(1), False), (torch.zeros(1), True)):
        assert step(clock, only) == counts
    assert (clock.steps, clock.script_steps, clock.updates) == (1, 3, 3)


def test_another_optimizer_leads_once_the_leader_is_gone():
    clock, first, second = StepClock(), optimizer(), optimizer()
    step(clock, first)
    assert not step(clock, second)
    del first
    assert step(clock, second)
