"""The side file: where it goes, when it is applied, and what is said when it cannot be."""

import concurrent.futures
import contextlib
import copy
import io
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import exact_loops as loops
import pytest
import safetensors.torch
import torch
from exact_loops import Run, train
from torch.utils.data import DataLoader

from checkpoint_doctor import enable_safe_resume
from checkpoint_doctor.fixes.exact import side_files
from checkpoint_doctor.fixes.exact.recorder import Recorder

pytestmark = loops.MARKS
SAMPLE = Path(__file__).parents[3] / "samples" / "exact-v1"
EXACT = "the random numbers and the data go on as in the saved run."
LOOP, SAVE_AT = loops.endless, 7


@pytest.fixture(scope="module")
def rest():
    """The losses after the save, in a run that nothing interrupts."""
    _, losses = train(LOOP, "none", exact=False, save_at=-1)
    return {step: loss for step, loss in losses.items() if step > SAVE_AT}


def killed(path, kind=Run, **options):
    lines, _ = train(LOOP, path, kind=kind, save_at=SAVE_AT, killed_in=SAVE_AT + 3, **options)
    assert lines == []
    return path


def sides(folder):
    return sorted(folder.glob(f"{side_files.PREFIX}*"))


class ByATemporaryName(Run):
    def write(self, state):
        with open(f"{self.path}.tmp", "wb") as file:
            torch.save(state, file)
        os.replace(f"{self.path}.tmp", self.path)


class ByABuffer(Run):
    def write(self, state):
        torch.save(state, buffer := io.BytesIO())
        self.path.write_bytes(buffer.getvalue())


class ByAnotherFolder(Run):
    def write(self, state):
        (staging := self.path.parent.with_name("staging")).mkdir()
        torch.save(state, staging / "new.pt")
        shutil.copyfile(staging / "new.pt", self.path)
        (staging / "new.pt").unlink()
        staging.rmdir()


class ByATemporaryFolder(Run):
    def write(self, state):
        (staging := self.path.parent.with_name("staging")).mkdir()
        torch.save(state, staging / self.path.name)
        os.replace(staging, self.path.parent)


class LaterOnAThread(Run):
    def write(self, state):
        self.copied = copy.deepcopy(state)

    def update(self, loss):
        super().update(loss)
        if self.step == SAVE_AT + 2 and hasattr(self, "copied"):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(torch.save, self.copied, self.path).result()


class AsSafetensors(Run):
    def write(self, state):
        moments = {f"moment {key}": item["momentum_buffer"] for key, item in state["optimizer"]["state"].items()}
        safetensors.torch.save_file(state["model"] | moments, self.path)

    def load(self):
        saved, own = safetensors.torch.load_file(self.path), self.optimizer.state_dict()
        own["state"] = {key: {"momentum_buffer": saved.pop(f"moment {key}")} for key in range(4)}
        self.model.load_state_dict(saved)
        self.optimizer.load_state_dict(own)
        self.step = SAVE_AT


class AsDistributedCheckpoint(Run):
    calls_a_copy = True

    def write(self, state):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict

        dcp.save(dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True)), checkpoint_id=self.path)

    def load(self):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        state = dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))
        dcp.load(state, checkpoint_id=self.path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        self.step = SAVE_AT


WAYS = [ByATemporaryName, ByABuffer, ByAnotherFolder, ByATemporaryFolder, LaterOnAThread, AsDistributedCheckpoint]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", WAYS)
def test_it_follows_the_checkpoint(kind, tmp_path, rest):
    (tmp_path / "out").mkdir()
    (line,), losses = train(LOOP, killed(tmp_path / "out" / "last.pt", kind), kind=kind, save_at=-1)
    assert losses == rest and line.endswith(EXACT)


def test_enable_safe_resume_follows_safetensors(tmp_path, rest, capsys):
    path = killed(tmp_path / "last.safetensors", AsSafetensors)
    with enable_safe_resume(exact=True):
        _, losses = train(LOOP, path, exact=False, kind=AsSafetensors, save_at=-1)
    assert losses == rest and capsys.readouterr().err.endswith(f"{EXACT}\n")
    assert train(LOOP, path, exact=False, kind=AsSafetensors, save_at=-1)[1] != rest


def test_a_kill_straight_after_a_safe_save_over_an_earlier_one_blames_no_other_file(tmp_path):
    path = killed(tmp_path / "last.pt")
    with mock.patch.object(Recorder, "close"), enable_safe_resume(exact=True):
        train(LOOP, path, exact=False, save_at=9, killed_in=9)
    (line,), _ = train(LOOP, path, save_at=-1)
    assert "was stopped before its next step" in line


def test_it_serves_a_copy_and_goes_with_the_last_one(tmp_path, rest):
    path = killed(tmp_path / "last.pt")
    shutil.copy(path, tmp_path / "best.pt")
    train(LOOP, path, save_at=9)
    assert len(sides(tmp_path)) == 2
    assert train(LOOP, tmp_path / "best.pt", save_at=-1)[1] == rest
    (tmp_path / "best.pt").unlink()
    train(LOOP, path, save_at=11)
    assert [side.name for side in sides(tmp_path)] == [side_files.name_of(str(path))]


def test_the_checkpoint_is_unchanged_and_stays_the_newest_file(tmp_path):
    (tmp_path / "plain").mkdir()
    train(LOOP, tmp_path / "plain" / "last.pt", exact=False, save_at=SAVE_AT)
    path = killed(tmp_path / "last.pt")
    ours, plain = (torch.load(item) for item in (path, tmp_path / "plain" / "last.pt"))
    torch.testing.assert_close(ours["model"], plain["model"], rtol=0, atol=0)
    assert ours.keys() == plain.keys() and path.stat().st_size == (tmp_path / "plain" / "last.pt").stat().st_size
    (side,) = sides(tmp_path)
    assert side.stat().st_size < 2**16 and min(tmp_path.iterdir(), key=os.path.getmtime) == side


class InThreeFiles(Run):
    """It saves after step 3 too. The later save is stopped once `files` of the three are written."""

    order, files, stop = ("model", "optimizer", "counts"), 3, loops.Killed

    def save(self, epoch=0):
        writers = {
            "model": lambda: safetensors.torch.save_file(self.model.state_dict(), self.path.with_name("model.sft")),
            "optimizer": lambda: torch.save(self.optimizer.state_dict(), self.path),
            "counts": lambda: self.path.with_name("counts.json").write_text(str(self.step)),
        }
        for number, name in enumerate(self.order if self.step in (3, self.save_at) else ()):
            if number == self.files and self.step == self.save_at:
                raise self.stop
            writers[name]()
        self.path.with_name("progress.txt").write_text(str(self.step))

    def load(self):
        self.model.load_state_dict(safetensors.torch.load(self.path.with_name("model.sft").read_bytes()))
        self.optimizer.load_state_dict(torch.load(self.path))
        self.step = int(self.path.with_name("counts.json").read_text())


@pytest.mark.parametrize(
    ("order", "files", "stop", "words"),
    [
        ("model optimizer counts", 3, None, None),
        ("model optimizer counts", 1, loops.Killed, "model.sft, which the script reads too, has changed since"),
        ("counts optimizer model", 1, loops.Killed, "counts.json, which the script reads too, has changed since"),
        ("model optimizer counts", 2, loops.Killed, "counts.json, which the script reads too, is as an earlier save"),
        ("counts optimizer model", 2, SystemExit, "model.sft, which the script reads too, is as an earlier save"),
    ],
)
def test_a_kill_between_the_files_of_one_checkpoint_is_named(order, files, stop, words, tmp_path, rest):
    kind = type("Stopped", (InThreeFiles,), {"order": order.split(), "files": files, "stop": stop})
    with contextlib.suppress(SystemExit):
        killed(tmp_path / "optimizer.pt", kind)
    (line,), losses = train(LOOP, tmp_path / "optimizer.pt", kind=kind, save_at=-1)
    assert (losses == rest) is (words is None)
    assert f"may not be exact, because {words}" in line if words else line.endswith(EXACT)


def as_without_us(path, **options):
    (line,), losses = train(LOOP, path, save_at=-1, **options)
    assert losses == train(LOOP, path, exact=False, save_at=-1, **options)[1]
    return line


def test_a_stale_one_is_never_applied(tmp_path):
    path = killed(tmp_path / "last.pt")
    train(LOOP, path, exact=False, save_at=9)
    assert "not exact, because it has no side file" in as_without_us(path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda record: record | {"exact_version": 2}, "a later release"),
        (lambda record: record | {"ranks": record["ranks"] * 2}, "saved by 2 ranks, and there are now 1"),
        (lambda record: record | {"ranks": [None]}, "stopped before its side file was complete"),
        (lambda record: record | {"ranks": [record["ranks"][0] | {"states": ["[3, 4]"]}]}, "damaged"),
        (lambda record: [record], "damaged"),
    ],
)
def test_one_that_cannot_be_used_changes_nothing(change, reason, tmp_path):
    path = killed(tmp_path / "last.pt")
    (side,) = sides(tmp_path)
    side.write_text(json.dumps(change(json.loads(side.read_text()))))
    assert reason in as_without_us(path)


class FineTuning(Run):
    def load(self):
        self.model.load_state_dict(torch.load(self.path)["model"])
        # accelerate does this to move the state.
        self.optimizer.load_state_dict(dict(self.optimizer.state_dict()))


def test_weights_alone_get_nothing(tmp_path):
    assert "no optimizer was loaded" in as_without_us(killed(tmp_path / "last.pt"), kind=FineTuning)


class GoingBack(Run):
    has_gone_back = False

    def update(self, loss):
        super().update(loss)
        if self.step == SAVE_AT + 2 and not self.has_gone_back:
            self.has_gone_back = True
            self.load()


def test_a_run_that_goes_back_to_its_own_save_is_left_alone(tmp_path):
    plain = train(LOOP, tmp_path / "plain.pt", exact=False, kind=GoingBack, save_at=SAVE_AT)
    assert train(LOOP, tmp_path / "last.pt", kind=GoingBack, save_at=SAVE_AT) == plain


def test_another_batch_size_is_named(tmp_path, monkeypatch):
    path = killed(tmp_path / "last.pt")
    monkeypatch.setitem(loops.LOADERS, "shuffled", lambda: DataLoader(loops.Noisy(), 5, shuffle=True))
    (line,), _ = train(LOOP, path, save_at=-1)
    assert line.endswith("not exact, because the data loader has changed: its batch size was 2, and is now 5.")


class Live(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.tensor(list(os.urandom(4))) / 255 for _ in range(10))


def test_a_stream_that_cannot_be_replayed_is_not_called_exact(tmp_path, monkeypatch):
    monkeypatch.setitem(loops.LOADERS, "shuffled", lambda: DataLoader(Live(), 2))
    (line,), _ = train(LOOP, killed(tmp_path / "last.pt"), save_at=-1)
    assert "not exact, because its first step got other inputs" in line


def test_a_script_that_drops_the_rest_of_its_epoch_gets_whole_epochs(tmp_path):
    def loop(run):
        for epoch in range(run.epoch, loops.EPOCHS):
            for batch in run.loader:
                run.update(run.forward(batch))
                run.save(epoch + 1)

    train(loop, tmp_path / "last.pt", save_at=2, killed_in=4)
    (line,), losses = train(loop, tmp_path / "last.pt", save_at=-1)
    assert len(losses) == 2 * loops.BATCHES and "goes on with epoch 1" in line


class Scaled(Run):
    def set_up(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        super().set_up()

    def update(self, loss):
        if self.step + 1 == self.killed_in:
            raise loops.Killed
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.step += 1
        self.losses[self.step] = self.scaler.get_scale()


def test_a_scaler_that_was_not_saved_goes_on(tmp_path):
    _, scales = train(LOOP, killed(tmp_path / "last.pt", Scaled), kind=Scaled, save_at=-1)
    assert scales == {step: 4.0 * 2 ** (step // 3) for step in range(SAVE_AT + 1, loops.STEPS + 1)}


def test_version_1_opens(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (line,), _ = train(LOOP, tmp_path / "last.pt", save_at=-1, loader_kind="workers")
    assert line.endswith(EXACT)
