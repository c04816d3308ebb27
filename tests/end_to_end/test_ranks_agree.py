"""Two real ranks resume one state of the job, or both raise."""

import sys

import pytest
import torch
from support import SCRIPTS, python

CASES = [
    "different_checkpoints_are_refused",
    "copies_on_each_nodes_disk_resume",
    "one_rank_cannot_read_the_newest",
    "a_parameter_outside_the_model",
    "zero_is_regrouped",
]
FSDP2 = ["fsdp2_with_a_parameter_outside_the_model", "fsdp2_shards_go_only_to_their_own_rank"]


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and talk on Linux's loopback")
def test_every_case_passes_on_both_ranks(tmp_path):
    cases = CASES + (FSDP2 if torch.__version__ >= "2.6" else [])
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    printed = python(SCRIPTS / "ranks_agree.py", tmp_path, *cases, env=environment).stdout.splitlines()
    assert [printed.count(case) for case in cases] == [2] * len(cases)
