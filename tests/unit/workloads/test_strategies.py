"""Each strategy's lines, run here on the files that a comparison prepares."""

import argparse
import dataclasses
import os

import pytest
import torch
from support import plain_save, trained

from checkpoint_doctor.base.strategies import FRESH, STRATEGIES
from checkpoint_doctor.recording.workload_jobs import Job, Resume, Verified
from checkpoint_doctor.workloads.prepare import prepare
from checkpoint_doctor.workloads.trial import Script, verify


class Events(list):
    write = list.append


def verified(path, names, device="cpu"):
    events = Events()
    settings = {"workload": "gpt", "size": None, "batch_size": None, "steps": 3, "memory_limit": None}
    job = Job(scratch=str(path.parent), checkpoint=str(path), device=device, **settings)
    prepare(dataclasses.replace(job, files=[STRATEGIES[name].file for name in names]), Script({}, "", events))
    prepared = events.pop()
    job.subscripts = has = prepared.subscripts
    for strategy in map(STRATEGIES.get, names):
        code = strategy.code(has.model, has.optimizer, prepared.keys)
        job.resumes.append(Resume(strategy.name, code, prepared.paths[strategy.file]))
    verify(job, Script({}, "", events))
    return {event.strategy: event for event in events if isinstance(event, Verified)}


def test_only_the_strategies_that_say_so_lose_state(path, device):
    plain_save(path, *trained(device))
    before = path.read_bytes()
    names = [name for name, strategy in STRATEGIES.items() if device == "cuda" or not strategy.needs_cuda]
    found = verified(path, names, device)
    assert {name: event.state_matches for name, event in found.items()} == {
        name: None if name == FRESH else not STRATEGIES[name].loses for name in names
    }
    mapped = {name for name, event in found.items() if event.mapped_bytes}
    assert mapped == {name for name in names if STRATEGIES[name].cpu_hazard and device == "cpu"}
    assert path.read_bytes() == before


def test_lines_that_restore_nothing_do_not_pass_on_an_earlier_strategys_work(path, monkeypatch):
    plain_save(path, *trained())
    only_optimizer = 'optimizer.load_state_dict(torch.load(path)["optimizer"])'
    monkeypatch.setitem(STRATEGIES, "mmap", dataclasses.replace(STRATEGIES["mmap"], template=only_optimizer))
    assert [event.state_matches for event in verified(path, ["cpu-del", "mmap"]).values()] == [True, False]


class Hostile:
    def __reduce__(self):
        return os.mkdir, (os.environ["MARKER"],)


@pytest.mark.parametrize("kind", ["objects", "keys"])
def test_nothing_in_a_checkpoint_is_run(path, monkeypatch, kind):
    marker = path.with_name("ran")
    monkeypatch.setenv("MARKER", str(marker))
    model, optimizer = trained()
    contents = {
        "objects": {"net": model, "opt": optimizer, "args": argparse.Namespace(), "payload": Hostile()},
        "keys": {"🙂 {optimizer}": model.state_dict(), f"+str(open('{marker}','w'))+": optimizer.state_dict()},
    }
    torch.save(contents[kind], path)
    assert [event.state_matches for event in verified(path, ["cpu-del", "safe-resume"]).values()] == [True, True]
    assert not marker.exists()
