"""The diff of two checkpoints."""

import argparse
import math
import shutil

import pytest
import torch
from support import SAMPLES, codes, flip_byte

from checkpoint_doctor import TruncatedError, diff_checkpoints
from checkpoint_doctor.checkpoints.rewrite import values
from checkpoint_doctor.commands.changes_report import checkpoint_diff_document
from checkpoint_doctor.commands.diff.cli import are_checkpoints
from checkpoint_doctor.render.terminal import render_text


@pytest.fixture
def diff(tmp_path):
    def compare(a, b, **options):
        torch.save(a, tmp_path / "a.pt")
        torch.save(b, tmp_path / "b.pt")
        return diff_checkpoints(tmp_path / "a.pt", tmp_path / "b.pt", **options)

    return compare


def rows(result):
    return [(item.name, item.kind, item.largest) for item in result.differences]


def test_each_kind_of_difference_and_its_size(diff, monkeypatch):
    monkeypatch.setattr(values, "BLOCK_BYTES", 16)
    moved = torch.zeros(5, 7)
    moved[0, 1], moved[3, 2], moved[4, 6] = 0.25, -2, 0.5
    a = {"gone": 1, "shape": torch.ones(2, 3), "dtype": torch.tensor([1 + 2**-10]), "moved": torch.zeros(5, 7)}
    b = {"new": 1, "shape": torch.ones(3, 2), "dtype": torch.ones(1).bfloat16(), "moved": moved}
    a |= {"same": moved, "args": argparse.Namespace(lr=0.5, betas=(0.9, 0.5), name="a")}
    b |= {"same": moved.T.contiguous().T, "args": {"lr": 0.25, "betas": [0.9, 1.0], "name": "b"}}
    result = diff(a, b)
    assert rows(result) == [
        ("gone", "only-a", None),
        ("shape", "shape", None),
        ("dtype", "dtype", 2**-10),
        ("moved", "values", 2),
        ("args.lr", "values", 0.25),
        ("args.betas", "values", 0.5),
        ("args.name", "values", None),
        ("new", "only-b", None),
    ]
    assert not result.identical
    text = render_text(checkpoint_diff_document(result))
    assert all(item.name in text for item in result.differences)


def test_values_are_compared_by_their_bits(diff):
    nan, inf = math.nan, math.inf
    a = {"nan": torch.tensor([nan]), "float": nan, "zero": torch.tensor(0.0), "new nan": torch.tensor([1.0])}
    b = {"nan": torch.tensor([nan]), "float": nan, "zero": torch.tensor(-0.0), "new nan": torch.tensor([nan])}
    a["mask"], b["mask"] = torch.tensor([-inf, nan, 1]), torch.tensor([-inf, nan, 4])
    assert rows(diff(a, b)) == [("zero", "values", 0), ("new nan", "values", inf), ("mask", "values", 3)]


def test_a_bare_state_dict_is_compared_with_the_model(diff):
    weights = {"a.weight": torch.ones(2)}
    assert rows(diff({"state_dict": weights, "epoch": 1}, weights)) == [("epoch", "only-a", None)]
    assert diff({"state_dict": weights, "epoch": 1}, {"net": weights}, only="model").identical


def test_objects_with_no_plain_form_and_sparse_tensors_are_compared_too(diff):
    a, b = ({"slice": slice(1, end), "sparse": (torch.eye(2) * end).to_sparse()} for end in (2, 5))
    assert rows(diff(a, b)) == [("slice.args", "values", None), ("sparse.values", "values", 3)]


def test_keys_that_are_spelled_alike_are_kept_apart(diff):
    a = {(1, 2): 1, (1, 3): 1, 0: 1, "0": 1}
    assert rows(diff(a, a | {(1, 3): 2, "0": 3})) == [("(1.3)", "values", 1), ("0 #2", "values", 2)]


def test_a_cycle_ends(diff):
    loop = {"weight": torch.ones(1)}
    loop["again"] = loop
    assert diff(loop, loop).identical


def test_a_damaged_copy_is_named(path, tmp_path):
    weight = torch.randn(8)
    torch.save({"weight": weight}, path)
    copy = shutil.copy(path, tmp_path / "copy.pt")
    flip_byte(copy, weight)
    result = diff_checkpoints(path, copy)
    assert codes(result) == {"checksum-mismatch", "checkpoints-differ"}
    assert "weight in B" in result.findings[0].message
    copy.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(TruncatedError):
        diff_checkpoints(path, copy)


def test_recordings_are_told_from_checkpoints(tmp_path):
    recording = shutil.copy(SAMPLES / "recording-v1.jsonl", tmp_path / "run")
    assert not are_checkpoints(str(recording), str(recording))
    assert are_checkpoints(f"{SAMPLES}/checkpoint-v1.pt", f"{SAMPLES}/sharded-v1")
