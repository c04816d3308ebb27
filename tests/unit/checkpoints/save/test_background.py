"""save_checkpoint(background=True)."""

import copy
import os
import threading
from concurrent.futures import Future

import pytest
import torch
from support import Position, assert_same, train, trained, untrained

from checkpoint_doctor import CheckpointError, latest_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints import pending_save
from checkpoint_doctor.checkpoints.save import checkpoint, snapshot


@pytest.fixture(autouse=True)
def nothing_left_over():
    snapshot.release_kept_memory()
    yield
    pending_save.take_failure()


@pytest.fixture
def gate(monkeypatch):
    """The write starts only once this is set."""
    opened, agree = threading.Event(), checkpoint.agree

    def agree_later(*arguments):
        assert opened.wait(60)
        return agree(*arguments)

    monkeypatch.setattr(checkpoint, "agree", agree_later)
    yield opened
    opened.set()


def test_it_holds_the_moment_of_the_call(path, device, gate):
    (model, optimizer), position, losses = trained(device), Position([1]), [torch.ones(2, device=device)]
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    future = save_checkpoint(
        path, model, optimizer, others={"at": position}, extras={"losses": losses}, background=True
    )
    next_numbers = torch.rand(3, device=device)
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = 5
    position.at.append(2)
    losses[0].zero_()
    assert isinstance(future, Future)
    assert not future.done()
    assert not future.cancel()
    gate.set()
    assert future.result() is None

    again = untrained(device)
    resumed = safe_resume(path, *again, others={"at": position}, placement="now")
    assert_same(expected, [item.state_dict() for item in again])
    assert position.at == [1]
    assert resumed.extras["losses"][0].tolist() == [1, 1]
    assert torch.equal(torch.rand(3, device=device), next_numbers)


@pytest.mark.parametrize("background", [False, True])
def test_the_next_save_waits_for_the_pending_one(path, gate, background):
    first = save_checkpoint(path, extras={"step": torch.tensor(1)}, background=True)
    threading.Timer(0.05, gate.set).start()
    save_checkpoint(path, extras={"step": torch.tensor(2)}, background=background)
    assert first.done()
    pending_save.take_failure()
    assert safe_resume(path).extras["step"] == 2


def test_a_relative_path_outlasts_a_change_of_folder(tmp_path, monkeypatch, gate):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    future = save_checkpoint("last.pt", extras={"step": 1}, background=True)
    monkeypatch.chdir("elsewhere")
    gate.set()
    future.result()
    assert (tmp_path / "last.pt").exists()


def test_memory_is_used_again_and_grows_with_the_state(path, device):
    model, optimizer = untrained(device)
    sizes = []
    for _ in range(3):
        save_checkpoint(path, model, optimizer, background=True).result()
        sizes.append([(id(buffer), buffer.nbytes) for buffer in snapshot._kept])
        again = untrained(device)
        safe_resume(path, *again, placement="now")
        assert_same([model, optimizer], again)
        train(model, optimizer)
    assert sizes[1][:1] == sizes[0]
    assert sizes[2] == sizes[1]


def test_memory_that_has_become_too_small_is_given_back(path):
    for count in (1000, 2000, 3000):
        save_checkpoint(path, extras={"replay": torch.ones(count * 16)}, background=True).result()
    assert [buffer.nbytes for buffer in snapshot._kept] == [3000 * 64]


@pytest.mark.cuda
def test_the_memory_is_pinned(path):
    save_checkpoint(path, *trained("cuda"), background=True).result()
    assert [torch.frombuffer(buffer.region, dtype=torch.uint8).is_pinned() for buffer in snapshot._kept] == [True]


def test_without_room_it_saves_in_the_foreground_and_says_so(path, device, monkeypatch):
    monkeypatch.setattr(snapshot, "host_free_bytes", lambda: 1000)
    first, second = trained(device), untrained(device)
    with pytest.warns(UserWarning, match="Saving in the foreground.*no room") as warned:
        future = save_checkpoint(path, *first, background=True)
    assert future.done()
    assert warned[0].filename == __file__
    assert snapshot._kept == []
    safe_resume(path, *second, placement="now")
    assert_same(first, second)


def test_a_failure_is_raised_by_the_future_and_by_the_next_save(path):
    path.touch()
    future = save_checkpoint(path / "inside.pt", *untrained(), background=True)
    with pytest.raises(CheckpointError, match=r"inside\.pt could not be saved"):
        future.result()
    with pytest.raises(CheckpointError, match=r"in the background failed.*inside\.pt.*This save was written"):
        save_checkpoint(path, extras={"step": 1}, background=True)
    assert safe_resume(path).extras == {"step": 1}
    save_checkpoint(path, extras={"step": 2})
    assert safe_resume(path).extras == {"step": 2}


@pytest.fixture
def failed(path, monkeypatch):
    """Step 1 is at the path, and the save of step 2 over it has failed."""

    def fail(*_):
        raise CheckpointError("The disk is full.")

    save_checkpoint(path, extras={"step": 1})
    monkeypatch.setattr(checkpoint, "write_values", fail)
    return save_checkpoint(path, extras={"step": 2}, background=True)


def test_what_a_failed_save_left_is_resumed_only_once_the_caller_knows(path, failed, monkeypatch):
    monkeypatch.chdir(path.parent)
    with pytest.raises(CheckpointError, match=r"in the background failed: The disk is full\. Nothing was changed"):
        safe_resume(path.name)
    with pytest.warns(UserWarning, match="The disk is full"):
        assert safe_resume(path).extras == {"step": 1}


def test_any_other_checkpoint_is_found_and_resumed_with_a_warning(path, failed):
    torch.save({"step": 0}, path.with_name("first.pt"))
    with pytest.warns(UserWarning, match="The disk is full"):
        assert latest_checkpoint(path.parent) == path
    with pytest.warns(UserWarning, match="The disk is full") as warned:
        assert safe_resume(path.with_name("first.pt")).extras == {"step": 0}
    assert warned[0].filename == __file__
    assert not failed.was_asked


def test_a_bad_argument_is_raised_at_once(path):
    with pytest.raises(CheckpointError, match="running code"):
        save_checkpoint(path, extras={"callback": print}, background=True)
    assert os.listdir(path.parent) == []


def test_a_save_inside_a_save_leaves_the_outer_ones_copy_alone(tmp_path):
    class Interrupted(Position):
        def state_dict(self):
            save_checkpoint(tmp_path / "inner.pt", extras={"other": torch.zeros(50)}, background=True)
            return super().state_dict()

    first, second = trained(), untrained()
    save_checkpoint(tmp_path / "outer.pt", *first, background=True).result()
    save_checkpoint(tmp_path / "outer.pt", *first, others={"at": Interrupted(1)}, background=True).result()
    safe_resume(tmp_path / "outer.pt", *second)
    assert_same(first, second)
