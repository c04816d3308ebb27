"""Signals after which no step ends, and saves that fail in the background."""

import contextlib
import errno
import math
import os
import signal
import time
import warnings

import pytest
import torch
from support import Position, assert_same, net, train

from checkpoint_doctor import Checkpointer, CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints import pending_save
from checkpoint_doctor.checkpoints.checkpointer import preemption
from checkpoint_doctor.checkpoints.save import checkpoint

FIRST = "checkpoint-000000001.pt"


class Job:
    def __init__(self, folder, device="cpu", position=None, **options):
        self.model = net(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.position = Position(position or [0])
        self.losses = []
        others = {"position": self.position}
        self.checkpoints = Checkpointer(
            folder, self.model, self.optimizer, scheduler=self.scheduler, others=others, **options
        )

    def step(self):
        train(self.model.train(), self.optimizer, 1)
        self.scheduler.step()
        self.losses.append(1.0)
        return self.checkpoints.after_step({"losses": self.losses})

    def evaluate(self):
        first = self.model[0]
        with torch.no_grad():
            self.model.eval()(torch.rand(2, first.in_features, device=first.weight.device))

    def move_on(self):
        """All that a loop may do between two steps without touching the model."""
        self.evaluate()
        self.scheduler.step()
        self.position.at.append(1)
        self.losses.append(2.0)


def test_the_last_step_is_saved_as_it_was_when_the_loader_dies(tmp_path, device):
    on_time = Job(tmp_path / "on time", device, every_steps=1)
    with on_time.checkpoints:
        on_time.step()
    late = Job(tmp_path / "late", device)
    with pytest.warns(UserWarning, match="worker died"), pytest.raises(SystemExit, match="143"), late.checkpoints:
        late.step()
        late.move_on()
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("a worker died")
    saved = [torch.load(tmp_path / folder / FIRST, weights_only=True) for folder in ("on time", "late")]
    assert_same(*saved)


CHANGES = {
    "a fused step": lambda job: train(job.model.eval(), job.optimizer, 1),
    "batch statistics": lambda job: job.model[:2].train()(torch.rand(2, job.model[0].in_features)),
    "a swap through data": lambda job: [weight.data.zero_() for weight in job.model.parameters()],
    "a new layer": lambda job: job.model.append(torch.nn.Linear(1, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_has_changed_is_not_saved_as_the_last_step(tmp_path, change):
    job = Job(tmp_path)
    with pytest.warns(UserWarning, match="not saved: .* changed"), pytest.raises(KeyError), job.checkpoints:
        job.step()
        CHANGES[change](job)
        signal.raise_signal(signal.SIGTERM)
        raise KeyError
    assert os.listdir(tmp_path) == []


def test_a_large_object_is_not_copied_after_each_step(tmp_path):
    job = Job(tmp_path, position=[torch.zeros(2**17)])
    with pytest.warns(UserWarning, match="not saved: .* over 256 KiB"), pytest.raises(KeyError), job.checkpoints:
        job.step()
        signal.raise_signal(signal.SIGTERM)
        raise KeyError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["scripted", "lazy", "sparse buffer", "half"])
def test_unusual_modules_can_be_watched(tmp_path, kind):
    model = torch.nn.LazyLinear(2) if kind == "lazy" else net()
    if kind == "sparse buffer":
        model.register_buffer("links", torch.eye(3).to_sparse())
    elif kind == "half":
        model.bfloat16()
    elif kind == "scripted":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
        model = torch.jit.script(model)
    with pytest.raises(KeyError if kind == "lazy" else SystemExit), Checkpointer(tmp_path, model) as checkpoints:
        checkpoints.after_step()
        if kind == "lazy":
            model(torch.ones(2))
        signal.raise_signal(signal.SIGTERM)
        raise KeyError


def test_an_error_without_a_signal_saves_nothing(tmp_path):
    job = Job(tmp_path)
    with pytest.raises(KeyError), job.checkpoints:
        job.step()
        raise KeyError
    assert os.listdir(tmp_path) == []


def test_a_long_evaluation_is_ended_once_the_last_step_is_saved(tmp_path, device, monkeypatch):
    monkeypatch.setattr(preemption, "_PATIENCE_SECONDS", 0.1)
    job, deadline = Job(tmp_path, device), time.monotonic() + 30
    with pytest.raises(SystemExit, match="143"), job.checkpoints:
        job.step()
        signal.raise_signal(signal.SIGTERM)
        while time.monotonic() < deadline:
            job.evaluate()
            time.sleep(0.01)
    assert os.listdir(tmp_path) == [FIRST]
    job.evaluate()


def test_a_signal_after_the_last_step_saves_it(tmp_path):
    job, earlier = Job(tmp_path), signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        with job.checkpoints:
            job.step()
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert os.listdir(tmp_path) == [FIRST]


@pytest.mark.parametrize("signal_before", range(6))
def test_several_checkpointers_stop_at_one_step(tmp_path, signal_before):
    jobs = [Job(tmp_path / str(number)) for number in range(3)]
    with pytest.raises(SystemExit, match="143"), contextlib.ExitStack() as stack:
        for job in jobs:
            stack.enter_context(job.checkpoints)
        for call in range(30):
            if call == signal_before:
                signal.raise_signal(signal.SIGTERM)
            jobs[call % 3].step()
    newest = {max(os.listdir(tmp_path / str(number))) for number in range(3)}
    assert newest == {f"checkpoint-{math.ceil(signal_before / 3) + 1:09d}.pt"}


def test_a_checkpointer_that_steps_less_often_is_saved_too(tmp_path):
    often, seldom = Job(tmp_path / "often"), Job(tmp_path / "seldom")
    with pytest.raises(SystemExit, match="143"), seldom.checkpoints, often.checkpoints:
        seldom.step()
        for step in range(30):
            if step == 5:
                signal.raise_signal(signal.SIGTERM)
            often.step()
    assert os.listdir(tmp_path / "seldom") == [FIRST]


@pytest.fixture
def failures(monkeypatch):
    """One write fails for each item in this list."""
    left, write_values = [], checkpoint.write_values

    def write(*arguments):
        if left:
            left.pop()
            raise CheckpointError(os.strerror(errno.ENOSPC))
        return write_values(*arguments)

    monkeypatch.setattr(checkpoint, "write_values", write)
    return left


def steps_with_warnings(job, count):
    warned = []
    for _ in range(count):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.step()
        pending_save.take_failure()
        warned += [job.checkpoints.step for item in caught if "No space left" in str(item.message)]
    return warned


@pytest.mark.parametrize(("count", "warned", "saved"), [(1, [6], [6, 10]), (2, [6, 7], [10])])
def test_a_failed_save_is_reported_at_the_next_step_and_tried_again(tmp_path, failures, count, warned, saved):
    failures += [None] * count
    job = Job(tmp_path, every_steps=5)
    with job.checkpoints:
        assert steps_with_warnings(job, 11) == warned
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint-{step:09d}.pt" for step in saved]


@pytest.mark.filterwarnings("ignore:The last save")
@pytest.mark.parametrize(("total", "ends_at"), [(5, 5), (20, 10)])
def test_a_lasting_failure_is_raised_and_removes_nothing(tmp_path, failures, total, ends_at):
    job = Job(tmp_path, every_steps=5, keep_last=1)
    with pytest.raises(CheckpointError, match="No space left"), job.checkpoints:
        job.checkpoints.save()
        job.checkpoints.wait()
        failures += [None] * 9
        steps_with_warnings(job, total)
    assert job.checkpoints.step == ends_at
    assert os.listdir(tmp_path) == ["checkpoint-000000000.pt"]


def test_the_final_save_is_tried_again_and_troubles_no_other_save(tmp_path, failures):
    job = Job(tmp_path / "run")
    with pytest.warns(UserWarning, match="No space left.* has now been saved"), job.checkpoints:
        job.step()
        failures.append(None)
        job.checkpoints.save({"final": True})
        save_checkpoint(tmp_path / "best.pt", job.model)
    assert safe_resume(tmp_path / "run" / FIRST).extras["final"]
