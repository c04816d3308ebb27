"""The digests by which ranks compare their state."""

import itertools

import pytest
import torch

from checkpoint_doctor.checkpoints.save import digests
from checkpoint_doctor.checkpoints.save.digests import digest

VIEWS = {
    "contiguous": lambda tensor: tensor,
    "permuted": lambda tensor: tensor.permute(2, 0, 1),
    "with gaps": lambda tensor: tensor[1:, ::2, 1:4],
    "expanded": lambda tensor: tensor[:, :1].expand(-1, 7, -1),
    "scalar": lambda tensor: tensor[1, 2, 3],
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(digests, "CHUNK_BYTES", 24)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_every_value_of_a_view_counts_and_nothing_around_it(device, view, dtype):
    numbers = torch.arange(60, device=device).view(3, 4, 5)
    inside, original = set(view(numbers).flatten().tolist()), digest(view(numbers.to(dtype)))
    noticed = set()
    for number in range(60):
        changed = numbers.to(dtype, copy=True)
        changed.view(-1)[number] += 1
        if digest(view(changed)) != original:
            noticed.add(number)
    assert noticed == inside


def test_the_device_does_not_count(device):
    assert digest(torch.arange(40.0, device=device)) == digest(torch.nn.Parameter(torch.arange(40.0)))


def test_different_values_have_different_digests():
    square = torch.arange(4.0).view(2, 2)
    complex_values = torch.complex(square, square)
    values = [
        *(square, square.t(), square.view(4), square.view(torch.int32), square.to("meta"), square[:0]),
        *(square.to_sparse(), (2 * square).to_sparse(), complex_values, complex_values.conj()),
        *(torch.zeros(1), -torch.zeros(1), 0, 0.0, False, None, [1, 2], (1, 2), [2, 1], {"a": 1}, {"b": 1}),
    ]
    assert [pair for pair in itertools.combinations(values, 2) if digest(pair[0]) == digest(pair[1])] == []


def test_equal_values_need_not_be_one_object():
    shared = [float("nan"), torch.tensor(float("nan"))]
    assert digest([shared, shared]) == digest([shared, [float("nan"), torch.tensor(float("nan"))]])
