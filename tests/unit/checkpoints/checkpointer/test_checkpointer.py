"""Checkpointer in one process."""

import errno
import os
import signal
import threading
import time

import pytest
import torch
from support import assert_same, flip_byte, net, train, trained, untrained

from checkpoint_doctor import (
    Checkpointer,
    CheckpointError,
    MismatchError,
    latest_checkpoint,
    safe_resume,
    save_checkpoint,
)
from checkpoint_doctor.checkpoints.formats import reader


def name(step, suffix=""):
    return f"checkpoint-{step:09d}{suffix}.pt"


def names(folder):
    return sorted(os.listdir(folder))


def run(folder, total, device="cpu", during=lambda step, model, optimizer: None, **options):
    model = net(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    options = {"every_steps": 2, **options}
    with Checkpointer(folder, model, optimizer, scheduler=scheduler, **options) as checkpoints:
        checkpoints.resume()
        for step in range(checkpoints.step, total):
            train(model, optimizer, 1)
            scheduler.step()
            during(step + 1, model, optimizer)
            checkpoints.after_step(extras={"done": step + 1})
    return model, optimizer, scheduler


def resumed_step(folder, **options):
    checkpoints = Checkpointer(folder, *untrained(), **options)
    assert checkpoints.resume(skip=["scheduler"], keep=["lr"]).extras == {"done": checkpoints.step}
    return checkpoints.step


@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_run_ends_as_the_uninterrupted_one(tmp_path, device, background):
    run(tmp_path / "twice", 5, device, background=background)
    assert_same(run(tmp_path / "twice", 9, device, background=background), run(tmp_path / "once", 9, device))


def test_an_empty_or_missing_folder_has_nothing_to_resume(tmp_path):
    for folder in (tmp_path, tmp_path / "new"):
        checkpoints = Checkpointer(folder, *untrained())
        assert checkpoints.resume() is None
        assert checkpoints.step == 0


@pytest.mark.parametrize(("keep_last", "kept"), [(None, [2, 4, 6, 8]), (1, [8]), (3, [4, 6, 8])])
def test_it_keeps_the_last_few_also_across_a_restart(tmp_path, keep_last, kept):
    run(tmp_path, 5, keep_last=keep_last)
    run(tmp_path, 9, keep_last=keep_last)
    assert names(tmp_path) == list(map(name, kept))
    assert latest_checkpoint(tmp_path) == tmp_path / name(8)


def test_it_saves_by_the_clock(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    run(tmp_path, 8, during=lambda step, *_: now.__setitem__(0, 10 * step), every_steps=None, every_seconds=25)
    assert names(tmp_path) == [name(4), name(7)]


def test_it_deletes_only_its_own_files(tmp_path):
    run(tmp_path, 2)
    others = ["best.pt", "checkpoint-1.pt", name(1), "checkpoint-0000000001.pt"]
    for other in others:
        save_checkpoint(tmp_path / other, *trained())
    (tmp_path / name(0)).write_text("notes")
    (tmp_path / name(3)).mkdir()
    (tmp_path / name(3) / "notes.txt").touch()
    with pytest.warns(UserWarning, match="unusable"):
        run(tmp_path, 6, keep_last=1, every_steps=6)
    assert set(names(tmp_path)) >= {*others, name(0), name(3), name(6)}
    assert name(2) not in names(tmp_path)


def cut_short(path, _):
    os.truncate(path, path.stat().st_size // 2)


DAMAGE = {
    "cut short": cut_short,
    "empty": lambda path, _: path.write_bytes(b""),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "a weight": lambda path, saved: flip_byte(path, saved["model"]["4.weight"]),
    "a moment": lambda path, saved: flip_byte(path, saved["optimizer"]["state"][0]["exp_avg"]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_it_falls_back_past_a_damaged_checkpoint(tmp_path, device, damage):
    run(tmp_path / "damaged", 4, device)
    newest = tmp_path / "damaged" / name(4)
    DAMAGE[damage](newest, torch.load(newest, weights_only=True))
    with pytest.warns(UserWarning, match=f"Resumed from {name(2)}"):
        continued = run(tmp_path / "damaged", 7, device)
    assert_same(continued, run(tmp_path / "whole", 7, device))


def test_a_damaged_checkpoint_is_not_one_of_those_kept(tmp_path):
    run(tmp_path, 4)
    cut_short(tmp_path / name(4), None)
    with pytest.warns(UserWarning, match="unusable"):
        run(tmp_path, 5, every_steps=5, keep_last=2)
    assert names(tmp_path) == [name(2), name(5)]


def test_it_does_not_start_again_when_none_is_usable(tmp_path):
    run(tmp_path, 4)
    for step in (2, 4):
        cut_short(tmp_path / name(step), None)
    with pytest.raises(CheckpointError, match="none can be used"):
        run(tmp_path, 6)


def test_another_model_is_no_reason_to_fall_back(tmp_path):
    run(tmp_path, 4)
    with pytest.raises(MismatchError, match=name(4)):
        Checkpointer(tmp_path, net(width=9)).resume()


def test_a_read_error_is_no_reason_to_fall_back(tmp_path, monkeypatch):
    run(tmp_path, 4)
    span_of = reader.span_of

    def fails_on_the_newest(path):
        if path.endswith(name(4)):
            raise OSError(errno.EIO, "Input/output error")
        return span_of(path)

    monkeypatch.setattr(reader, "span_of", fails_on_the_newest)
    with pytest.raises(CheckpointError, match="Input/output error"):
        resumed_step(tmp_path)


def test_a_run_is_not_overwritten_by_one_that_did_not_resume(tmp_path):
    run(tmp_path, 2)
    with pytest.raises(CheckpointError, match=r"Call resume\(\)"):
        Checkpointer(tmp_path, *untrained(), every_steps=1).after_step()


def test_a_run_that_was_saved_another_way_is_taken_over_only_when_asked(tmp_path):
    save_checkpoint(tmp_path / "pretrained.pt", net())
    assert Checkpointer(tmp_path, *untrained()).resume() is None
    save_checkpoint(tmp_path / "last.pt", *trained(), extras={"step": 40})
    pair = untrained()
    with Checkpointer(tmp_path, *pair) as checkpoints:
        with pytest.raises(CheckpointError, match=r"last\.pt was not written by a Checkpointer"):
            checkpoints.resume()
        checkpoints.step = safe_resume(tmp_path / "last.pt", *pair).extras["step"]
        checkpoints.save({"done": 40})
    assert resumed_step(tmp_path) == 40


def test_a_sharded_save_that_was_never_committed_is_ignored_and_then_removed(tmp_path):
    run(tmp_path, 2)
    (tmp_path / name(3) / "shards-0123456789ab").mkdir(parents=True)
    run(tmp_path, 4)
    assert names(tmp_path) == [name(2), name(4)]


SPOILERS = {
    "a NaN weight": lambda model, optimizer: model[4].weight.data[-1, -1].fill_(torch.nan),
    "an infinite weight": lambda model, optimizer: model[0].bias.data[0].fill_(-torch.inf),
    "a statistic": lambda model, optimizer: model[1].running_var.fill_(torch.inf),
    "a moment": lambda model, optimizer: optimizer.state[model[0].bias]["exp_avg_sq"].fill_(torch.inf),
}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_non_finite_state_never_pushes_out_the_last_good_checkpoint(tmp_path, device, spoiler, background):
    def spoil(step, model, optimizer):
        if step > 3:
            SPOILERS[spoiler](model, optimizer)

    with pytest.warns(UserWarning, match="holds NaN or Inf at step"):
        run(tmp_path, 8, device, spoil, keep_last=1, background=background)
    assert names(tmp_path) == [name(2), name(8, "-non-finite")]
    with pytest.warns(UserWarning, match="holds NaN or Inf"):
        assert resumed_step(tmp_path) == 2
    assert resumed_step(tmp_path, check_finite=False) == 8


@pytest.mark.filterwarnings("error")
def test_latest_checkpoint_passes_over_a_non_finite_one(tmp_path):
    model, optimizer = trained()
    checkpoints = Checkpointer(tmp_path, model, optimizer, every_steps=1, background=False)
    checkpoints.after_step()
    model[0].bias.data[0] = torch.nan
    with pytest.warns(UserWarning, match="holds NaN or Inf"):
        checkpoints.after_step()
    with pytest.warns(UserWarning, match="Passing over .*2-non-finite.pt.* NaN or Inf"):
        assert latest_checkpoint(tmp_path) == tmp_path / name(1)
    (tmp_path / name(1)).unlink()
    with pytest.raises(CheckpointError, match=r"none can be used.*2-non-finite\.pt"):
        latest_checkpoint(tmp_path)


def test_a_mask_and_a_best_score_may_be_infinite(tmp_path):
    model = net()
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    with Checkpointer(tmp_path, model, every_steps=1) as checkpoints:
        checkpoints.after_step({"best": torch.tensor(torch.inf), "loss": torch.nan})
    assert names(tmp_path) == [name(1)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_step_that_it_came_in_and_exits(tmp_path, number):
    earlier = signal.getsignal(number)
    with pytest.raises(SystemExit) as stopped:
        run(tmp_path, 9, during=lambda step, *_: step == 3 and signal.raise_signal(number))
    assert stopped.value.code == 128 + number
    assert names(tmp_path) == [name(2), name(3)]
    assert signal.getsignal(number) is earlier


def test_a_signal_after_the_last_step_goes_to_the_earlier_handler(tmp_path):
    received = []
    earlier = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    try:
        with Checkpointer(tmp_path, net()):
            signal.raise_signal(signal.SIGUSR1)
            assert received == []
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert received == [signal.SIGUSR1]


def test_outside_the_main_thread_it_says_that_it_gets_no_signals(tmp_path):
    thread = threading.Thread(target=run, args=(tmp_path, 2))
    with pytest.warns(UserWarning, match="outside the main thread"):
        thread.start()
        thread.join()
    assert names(tmp_path) == [name(2)]


@pytest.mark.parametrize(
    "options",
    [{"every_steps": 0}, {"every_steps": 1.5}, {"every_seconds": "1h"}, {"keep_last": 0}, {"others": {"epoch": 3}}],
)
def test_bad_arguments_are_refused_at_once(tmp_path, options):
    with pytest.raises(CheckpointError, match=r"must be|no load_state_dict"):
        Checkpointer(tmp_path, net(), **options)


def test_a_file_is_no_folder(path):
    path.touch()
    with pytest.raises(CheckpointError, match="is a file"):
        Checkpointer(path, net()).resume()
