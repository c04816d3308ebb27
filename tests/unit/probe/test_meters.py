"""Reading the host's memory."""

import multiprocessing
import sys

import pytest

from checkpoint_doctor.probe.meters import host_memory

MIB = 2**20


def rise_from_allocating(nbytes):
    before = host_memory().anonymous
    kept = b"x" * nbytes
    return (host_memory().anonymous - before) / len(kept)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_each_reading_is_new_and_a_fork_reads_its_own():
    assert rise_from_allocating(128 * MIB) > 0.5
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(rise_from_allocating, [128 * MIB]) > 0.5
