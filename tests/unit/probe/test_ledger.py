"""Finding what was alive at a peak, and where it was made."""

import os
import sys

import pytest
import torch

from checkpoint_doctor.probe.memory.allocator_history import Snapshots
from checkpoint_doctor.probe.memory.peaks import CudaHistory, Mark, blocks_at_peaks
from checkpoint_doctor.probe.objects.search import roots
from checkpoint_doctor.probe.objects.storages import Label, StorageTable
from checkpoint_doctor.recording.places import is_users, origin_of


def allocated(address, nbytes, line):
    return {"action": "alloc", "addr": address, "size": nbytes, "frames": [{"filename": "train.py", "line": line}]}


def freed(address):
    return {"action": "free_requested", "addr": address}


def test_a_label_goes_to_the_block_that_had_the_address_at_that_moment():
    records = [allocated(1, 4096, 10), freed(1), allocated(1, 1024, 20), allocated(2, 512, 21), freed(2)]
    marks = [Mark(1, labels={1: Label("retained_checkpoint", "ckpt")}), Mark(2, "forward")]
    peaks = blocks_at_peaks(records, marks)
    rows = {
        span: [(block.nbytes, block.label.category, block.origin.location, block.lasts) for block in blocks]
        for span, blocks in peaks.items()
    }
    assert rows == {
        "startup": [(4096, "retained_checkpoint", "train.py:10", False)],
        "training": [(1024, "other_tensors", "train.py:20", True), (512, "activations", "train.py:21", False)],
    }


@pytest.mark.parametrize("frames", [[], [{"filename": "/env/site-packages/kernels/norm.py", "line": 7}]])
def test_what_the_backward_thread_allocates_has_the_line_that_began_the_pass(frames):
    records = [allocated(1, 512, 0) | {"frames": frames}]
    (block,) = blocks_at_peaks(records, [Mark(0, "backward", outer_lines=[("train.py", 30)])])["training"]
    assert block.origin.location == "train.py:30"


@pytest.mark.cuda
def test_a_history_that_began_late_is_not_used():
    history, early = CudaHistory(Snapshots()), torch.ones(4, device="cuda")
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        history.label(StorageTable())
        late = early + 1
        assert history.peaks(late.device) is None
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def test_an_origin_has_the_users_line_between_its_callers_and_the_library():
    def installed(name):
        return os.path.join(os.sep, "env", "site-packages", *name.split("/"))

    stack = [(installed("torch/serialization.py"), 1), (installed("peft/load.py"), 2), ("utils.py", 3), ("train.py", 4)]
    assert origin_of(stack) == ("utils.py:3", ("train.py:4",), (os.path.join("peft", "load.py:2"),))


def test_a_package_that_pip_put_in_a_target_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "target" / "trl-1.0.dist-info").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "target"), str(tmp_path / "own")])
    assert not is_users(str(tmp_path / "target" / "trl" / "trainer.py"))
    assert is_users(str(tmp_path / "own" / "model.py"))


def test_a_frame_of_torch_is_no_holder():
    @torch.no_grad()
    def functions():
        return {slot.function for slot in roots(everywhere=False)}

    found = functions()
    assert "test_a_frame_of_torch_is_no_holder" in found
    assert "decorate_context" not in found
