"""A tensor that reads from a private copy counts as memory from the first write to it."""

import os

import pytest
import torch

from checkpoint_doctor.fixes.cure.private_map import map_from_memory
from checkpoint_doctor.fixes.cure.tensor import as_bytes
from checkpoint_doctor.probe.memory.cpu_meter import StorageCounter
from checkpoint_doctor.probe.tensors import storages_of

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs Linux's page map")


@pytest.fixture
def neighbours():
    """They share a page."""
    sources = [torch.ones(50_000, dtype=torch.uint8).untyped_storage() for _ in range(2)]
    return list(map(as_bytes, map_from_memory(sources)))


def counted(tensor):
    counter = StorageCounter()
    counter.add(tensor)
    return counter.allocated


def test_its_values_are_there_to_compare(neighbours):
    assert storages_of(neighbours[0]) == [neighbours[0].untyped_storage()]


def test_reading_leaves_it_on_disk(neighbours):
    assert neighbours[0].sum() == 50_000
    assert counted(neighbours[0]) == 0


@pytest.mark.parametrize("write", [lambda t: t.add_(1), lambda t: t.data.zero_(), lambda t: t.numpy().put(25_000, 7)])
def test_any_write_makes_it_count_and_not_its_neighbour(neighbours, write):
    write(neighbours[0])
    assert list(map(counted, neighbours)) == [50_000, 0]
