"""The far values of a trial set off whatever depends on them, and stay usable."""

import collections
import copy
import json

import numpy
import pytest
import torch

from checkpoint_doctor.probe.state.distortions import distorted


@pytest.mark.parametrize(
    "condition",
    ["n > 10**6", "n == 500", "n + 1 in (80, 90)", "n % 1000 == 999", "not (n + 1) % 64", "n // 10 == 5", "n != 0"],
)
def test_a_far_count_meets_each_condition_that_a_later_step_would(condition):
    assert eval(condition, {"n": distorted(0, 30)})


def test_what_is_the_same_in_both_runs_is_left_alone():
    count = distorted(2, 32)
    assert (30 + count, count % 5, (count + 1) % 10) == (32, 2, 3)
    count += 30
    assert count > 10**6


def test_a_far_count_is_saved_as_a_plain_number():
    count = distorted(0, 30)
    assert type(copy.deepcopy(count)) is int
    assert json.loads(json.dumps(count)) == int(count)


@pytest.mark.parametrize("make", [numpy.array, torch.tensor])
@pytest.mark.parametrize("values", [0.0, 3, [0.0, 0.0], [[1, 2], [3, 4]]])
def test_an_array_is_replaced_by_a_like_one_and_never_written_to(make, values):
    own = make(values)
    far = distorted(own, own)
    assert (far.shape, far.dtype, own.tolist()) == (own.shape, own.dtype, values)
    assert far.tolist() != values


def test_records_keep_their_class_and_their_labels():
    transition = collections.namedtuple("transition", "state action")
    memory = collections.deque([transition(torch.zeros(2), 1)], 9)
    far = distorted(memory, memory)
    assert (far.maxlen, far[0].action, bool(far[0].state.all())) == (9, 1, True)
