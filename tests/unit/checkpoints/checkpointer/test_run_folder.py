"""One live job in a folder, rollbacks, links, and what a save may cost or replace."""

# ruff: noqa: F811

import itertools
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
from stores import memory_url, s3, store_url  # noqa: F401

from checkpoint_doctor import Checkpointer, CheckpointError, latest_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.checkpointer import claim
from checkpoint_doctor.checkpoints.formats import limits
from checkpoint_doctor.checkpoints.storage import entries
from checkpoint_doctor.checkpoints.storage.atomic import replace_file
from checkpoint_doctor.checkpoints.storage.paths import join


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else f"{request.getfixturevalue('s3').url}/run"


@pytest.fixture
def other_machines(monkeypatch):
    """No claim is known to be this machine's, so only an answer shows that its job lives."""
    numbers = itertools.count()
    monkeypatch.setattr(claim, "_machine", lambda: f"{next(numbers):012x}")
    monkeypatch.setattr(claim, "_ANSWER_EVERY_SECONDS", 0.05)


def name(step):
    return f"checkpoint-{step:09d}.pt"


def names(folder):
    return sorted(entries.names_in(str(folder)))


def job(folder, **options):
    checkpoints = Checkpointer(folder, torch.nn.Linear(2, 2), **{"every_steps": 1, "background": False, **options})
    checkpoints.resume()
    return checkpoints


def run(folder, total, branch=0, back_to=None, **options):
    with job(folder, **options) as checkpoints:
        if back_to is not None:
            checkpoints.step = back_to
        for _ in range(checkpoints.step, total):
            checkpoints.after_step({"branch": branch})


def test_a_second_live_job_raises_and_the_first_goes_on(folder, other_machines):
    with job(folder, keep_last=1) as first:
        first.after_step()
        with pytest.raises(CheckpointError, match=f"Another job .process {os.getpid()} on"):
            run(folder, 5, keep_last=1)
        first.after_step()
    assert names(folder) == [name(2)]


def test_a_job_that_does_not_answer_is_replaced_and_cannot_save_again(folder, other_machines, monkeypatch):
    monkeypatch.setattr(claim, "_WAIT_SECONDS", 0.2)
    with job(folder) as suspended:
        suspended.after_step()
        suspended._folder._claim._answering.stop()
        run(folder, 3, branch=1)
        with pytest.raises(CheckpointError, match="Another job has saved"):
            suspended.after_step({"branch": 0})
    assert safe_resume(join(folder, name(2))).extras == {"branch": 1}


def test_of_two_jobs_that_start_together_one_gets_the_folder(tmp_path, other_machines, monkeypatch):
    monkeypatch.setattr(claim, "_WAIT_SECONDS", 0.3)
    monkeypatch.setattr(claim.secrets, "randbelow", lambda _, delays=[0, 5000]: delays.pop())
    both_claimed, claims, errors = threading.Barrier(2), [claim.Claim(str(tmp_path)) for _ in range(2)], []
    monkeypatch.setattr(claim, "replace_file", lambda *arguments: (replace_file(*arguments), both_claimed.wait(30)))

    def take(one):
        try:
            one.take()
        except CheckpointError as error:
            errors.append(error)

    threads = [threading.Thread(target=take, args=(one,)) for one in claims]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(one.is_held() for one in claims) == [False, True]
    assert len(errors) == 1
    for one in claims:
        one.release()


def test_a_killed_job_is_replaced_at_once_although_its_worker_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_WAIT_SECONDS", 10**6)
    monkeypatch.setattr(claim, "_ANSWER_EVERY_SECONDS", 0.05)
    read_end, write_end = os.pipe()

    def killed():
        os.close(write_end)
        checkpoints = job(tmp_path, every_steps=None)
        checkpoints.after_step()
        if os.fork() == 0:
            os.read(read_end, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    try:
        while process.exitcode is None:
            time.sleep(0.01)
        assert [item.startswith(".claim") for item in names(tmp_path)] == [True]
        run(tmp_path, 1)
    finally:
        os.close(write_end)
        os.close(read_end)
    assert names(tmp_path) == [name(1)]


def test_a_new_checkpointer_of_this_process_takes_over(tmp_path):
    earlier = job(tmp_path)
    earlier.after_step()
    run(tmp_path, 2)
    assert names(tmp_path) == [name(1), name(2)]


def test_a_job_that_only_resumes_leaves_the_live_one_alone(tmp_path, other_machines):
    with job(tmp_path) as live:
        live.after_step()
        with job(tmp_path) as reading:
            assert reading.step == 1
        live.after_step()


def test_a_trial_neither_claims_nor_is_refused(tmp_path, other_machines, monkeypatch):
    with job(tmp_path) as live:
        live.after_step()
        trial = job(tmp_path, every_steps=None)
        live.after_step()
        before = names(tmp_path)
        with monkeypatch.context() as patch:
            patch.setenv("CKPT_DOCTOR_GUARD", "view")
            with trial:
                trial.after_step()
        assert names(tmp_path) == before


def test_an_unwritable_store_shows_at_the_first_step(s3):
    s3.server.before = lambda request: 403 if request.method in ("PUT", "POST") else None
    with pytest.raises(CheckpointError, match="cannot be written, so no checkpoint could be saved"):
        run(f"{s3.url}/run", 1, every_steps=1000)


def test_a_restart_follows_a_rollback(folder):
    run(folder, 6, every_steps=2)
    with pytest.warns(UserWarning, match=f"{name(4)}, {name(6)} .* set aside"):
        run(folder, 3, branch=1, back_to=2, every_steps=3, keep_last=1)
    assert job(folder).step == 3
    assert str(latest_checkpoint(folder)).endswith(name(3))
    aside = [item for item in names(folder) if item.startswith(".abandoned")]
    assert [safe_resume(join(folder, item)).extras for item in aside] == [{"branch": 0}] * 2


def test_a_rollback_in_the_middle_of_a_job_takes_links_along(tmp_path):
    with job(tmp_path) as checkpoints:
        for _ in range(3):
            checkpoints.after_step({"branch": 0})
        (tmp_path / "best.pt").symlink_to(name(2))
        checkpoints.step = 1
        with pytest.warns(UserWarning, match="set aside"):
            checkpoints.after_step({"branch": 1})
    assert job(tmp_path).step == 2
    assert safe_resume(tmp_path / "best.pt").extras == {"branch": 0}


def test_a_folder_is_moved_whole(store_url):
    for file in ("a/shards/data", "a/.metadata"):
        replace_file(join(store_url, file), lambda out: out.write(b"123"))
    entries.move(join(store_url, "a"), join(store_url, "b"))
    assert names(store_url) == ["b"]
    assert [entries.file_size(join(store_url, "b", file)) for file in ("shards/data", ".metadata")] == [3, 3]


def test_rotation_spares_what_a_link_points_to(tmp_path):
    run(tmp_path, 1)
    (tmp_path / "best.pt").symlink_to(name(1))
    run(tmp_path, 3, keep_last=1)
    assert names(tmp_path) == ["best.pt", name(1), name(3)]
    (tmp_path / "best.pt").unlink()
    run(tmp_path, 4, keep_last=1)
    assert names(tmp_path) == [name(4)]


@pytest.mark.parametrize("nbytes", [0, 600])
@pytest.mark.parametrize("has_weights_too", [False, True])
def test_it_does_not_start_again_past_another_scripts_damaged_checkpoint(tmp_path, nbytes, has_weights_too):
    model = torch.nn.Linear(64, 64)
    if has_weights_too:
        torch.save(model.state_dict(), tmp_path / "best.pt")
    save_checkpoint(tmp_path / "last.pt", model, torch.optim.SGD(model.parameters()))
    os.truncate(tmp_path / "last.pt", nbytes)
    with pytest.raises(CheckpointError, match=r"move last\.pt away"):
        job(tmp_path)


def test_it_does_not_start_again_where_a_link_leads_to_no_folder(tmp_path):
    (tmp_path / "run").symlink_to(tmp_path / "unmounted")
    with pytest.raises(CheckpointError, match="Check its mount"):
        job(tmp_path / "run")


UNREADABLE = {
    "bytes of index": (["x" * 2**17], {"INDEX_BYTES": 2**17}),
    "objects": ([[] for _ in range(5000)], {"CONTAINERS": 4000}),
    "tensors": ([torch.ones(1) for _ in range(50)], {"TENSORS": 40}),
    "parts in one dict key": ({tuple(range(300)): 1}, {}),
}


@pytest.mark.parametrize("limit", UNREADABLE)
def test_what_could_not_be_read_is_not_saved(tmp_path, monkeypatch, limit):
    value, lowered = UNREADABLE[limit]
    for key, number in lowered.items():
        monkeypatch.setattr(limits, key, number)
    with job(tmp_path, keep_last=1) as checkpoints:
        checkpoints.after_step()
        with pytest.raises(CheckpointError, match=f"could not be resumed: .* {limit}"):
            checkpoints.after_step({"seen": value})
    assert names(tmp_path) == [name(1)]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_save_to_s3_costs_the_same_however_many_there_are(s3, monkeypatch, is_sharded):
    monkeypatch.setattr(claim, "_ANSWER_EVERY_SECONDS", 1000)
    counts = []
    for count in (1, 6):
        folder = f"{s3.url}/{count}"
        for step in range(count):
            s3.put(f"{count}/{name(step)}" + ("/.metadata" if is_sharded else ""), b"earlier")
        save_checkpoint(f"{folder}/{name(count)}", torch.nn.Linear(2, 2))
        with job(folder) as checkpoints:
            s3.server.reset()
            checkpoints.after_step()
            counts.append(len(s3.server.requests))
    assert counts[0] == counts[1]
