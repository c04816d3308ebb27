"""A frame or an error in a reference cycle keeps every caller's variables, and their GPU memory, until a collection."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
from support import flip_byte, train, trained
from torch.utils.data import DataLoader

from checkpoint_doctor import Checkpointer, CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.storage.atomic import replace_file
from checkpoint_doctor.checkpoints.threads import share


def save(folder, model, optimizer):
    loader = DataLoader(torch.ones(4, 6), 2)
    for _ in loader:
        save_checkpoint(folder / "last.pt", model, optimizer, others={"loader": loader})


def save_beside_a_thread(folder, model, optimizer):
    saved = threading.Event()
    (thread := threading.Thread(target=saved.wait)).start()
    save_checkpoint(folder / "last.pt", model, optimizer)
    saved.set()
    thread.join()


def save_in_the_background(folder, model, optimizer):
    save_checkpoint(folder / "last.pt", model, optimizer, background=True).result()


def save_and_resume_at_a_url(folder, model, optimizer):
    save_checkpoint(f"memory://{folder.name}/last.pt", model, optimizer)
    safe_resume(f"memory://{folder.name}/last.pt", model, optimizer)


def save_where_it_cannot(folder, model, optimizer):
    (folder / "file").touch()
    with pytest.raises(CheckpointError):
        save_checkpoint(folder / "file" / "last.pt", model, optimizer)


def fail_to_upload(folder, model, optimizer):
    def write(file):
        file._file.write = None
        file.write(b"more")

    with pytest.raises(CheckpointError):
        replace_file(f"memory://{folder.name}/last.pt", write)


def resume(folder, model, optimizer):
    save_checkpoint(folder / "last.pt", model, optimizer)
    safe_resume(folder / "last.pt", model, optimizer)


def resume_from_damage(folder, model, optimizer):
    save_checkpoint(folder / "last.pt", model, optimizer)
    flip_byte(folder / "last.pt", model[0].weight)
    with pytest.raises(CheckpointError):
        safe_resume(folder / "last.pt", model, optimizer)


def fail_on_another_thread(folder, model, optimizer):
    both_work = threading.Barrier(2)

    def work(tasks):
        both_work.wait()
        if threading.current_thread() is not caller:
            raise OSError

    caller = threading.current_thread()
    with pytest.raises(OSError):
        share([1, 2], work, threads=2)


def checkpointer(folder, model, optimizer):
    for background in (False, True):
        with Checkpointer(folder, model, optimizer, every_steps=1, background=background) as checkpoints:
            checkpoints.resume()
            train(model, optimizer, 1)
            checkpoints.after_step()


def checkpointer_that_falls_back(folder, model, optimizer):
    checkpointer(folder, model, optimizer)
    flip_byte(max(folder.glob("*.pt")), model[0].weight)
    with Checkpointer(folder, model, optimizer, every_steps=1) as checkpoints:
        checkpoints.resume()
        assert checkpoints.step == 1


def checkpointer_where_it_cannot(folder, model, optimizer):
    (folder / "file").touch()
    with pytest.raises(CheckpointError), Checkpointer(folder / "file", model, optimizer, every_steps=1) as checkpoints:
        checkpoints.resume()
        checkpoints.after_step()


@contextlib.contextmanager
def no_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*damaged")
@pytest.mark.parametrize(
    "use",
    [
        save,
        save_beside_a_thread,
        save_in_the_background,
        save_and_resume_at_a_url,
        save_where_it_cannot,
        fail_to_upload,
        resume,
        resume_from_damage,
        fail_on_another_thread,
        checkpointer,
        checkpointer_that_falls_back,
        checkpointer_where_it_cannot,
    ],
)
def test_a_callers_variables_go_when_it_returns(use, tmp_path, device):
    def one_fold(folder):
        folder.mkdir()
        model, optimizer = trained(device)
        activations = torch.ones(3, device=device)
        use(folder, model, optimizer)
        return [weakref.ref(item) for item in (activations, model, optimizer, model[0].weight)]

    # A first import leaves cycles of its own.
    one_fold(tmp_path / f"{use.__name__}-first")
    with no_collections():
        assert [kept() for kept in one_fold(tmp_path / use.__name__) if kept() is not None] == []
