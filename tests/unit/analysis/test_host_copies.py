"""A checkpoint that every rank reads into host memory."""

import pytest
from recordings import MIB, a_load, a_process, a_recording, steps

from checkpoint_doctor.commands.compare_resume.commands import host_copies, node_notes
from checkpoint_doctor.recording.memory_events import LoadHost


def node(ranks=3, size=100 * MIB, grown=None, path="/runs/last.pt"):
    loading = [LoadHost(load=1, anonymous_bytes=size if grown is None else grown)]
    return a_recording(
        *(a_process(a_load(size, path=path.format(rank)), *loading, *steps(), rank=rank) for rank in range(ranks))
    )


FRESH = node(path="/runs/pretrained.pt")


def test_the_node_pays_once_for_each_rank():
    (found,) = host_copies(node(), FRESH)
    assert (found.bytes, found.location) == (300 * MIB, "train.py:5")


@pytest.mark.parametrize(
    "resumed",
    [node(grown=MIB), node(ranks=1, size=900 * MIB), node(size=MIB), node(path="/runs/rank{}.pt"), FRESH],
    ids=["mapped", "one rank", "small", "a file for each rank", "the fresh run loads it too"],
)
def test_loads_that_are_no_waste_of_resuming(resumed):
    assert list(host_copies(resumed, FRESH)) == []


def test_the_nodes_total():
    assert "3 ranks add up to 1.46 GiB when resumed" in node_notes(node(), FRESH)[0]
