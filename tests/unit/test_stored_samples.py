"""docs/reference/stored-formats.md lists a sample of every version. These tests open those that no other does."""

import re

import pytest
import torch
from support import ROOT, SAMPLES
from torch import nn

from checkpoint_doctor import safe_resume
from checkpoint_doctor.checkpoints.index import FORMAT_VERSION
from checkpoint_doctor.checkpoints.live.loaders.stateful import VERSION as LOADER_VERSION
from checkpoint_doctor.fixes.exact.record import VERSION as SIDE_FILE_VERSION
from checkpoint_doctor.recording.writer import RECORDING_VERSION


def test_every_version_that_is_written_has_a_listed_sample():
    page = (ROOT / "docs/reference/stored-formats.md").read_text()
    rows = re.findall(r"^\|.*\| (1(?:, \d)*) \| (`.*`) \|$", page, re.MULTILINE)
    newest = [FORMAT_VERSION, FORMAT_VERSION, LOADER_VERSION, SIDE_FILE_VERSION, RECORDING_VERSION]
    for (versions, samples), last in zip(rows, newest, strict=True):
        every = [str(version) for version in range(1, last + 1)]
        assert versions.split(", ") == every == sorted(set(re.findall(r"-v(\d+)", samples)))
        assert all((SAMPLES / name).exists() for name in re.findall(r"`(.*?)`", samples))


def test_a_loader_of_version_1_goes_on_where_it_was():
    loader = torch.utils.data.DataLoader(range(12), 2, shuffle=True)
    safe_resume(SAMPLES / "loader-v1.pt", others={"loader": loader}, rng=True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [8, 7], [3, 9], [6, 11]]
    assert next(iter(loader)).tolist() == [3, 2]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_folder_of_version_3_opens_whole_on_each_rank(monkeypatch, rank):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    model, temperature = nn.Linear(2, 1, bias=False), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([model.weight, temperature], lr=0.25, momentum=0.5)
    resumed = safe_resume(SAMPLES / "outside-parameter-folder-v3", model, optimizer, collective=False)
    assert (model.weight.tolist(), temperature.item()) == ([[rank + 0.5, rank + 1.5]], rank + 2.5)
    assert (optimizer.state[temperature]["momentum_buffer"].item(), resumed.extras) == (rank + 2, {"step": 1})
