"""latest_checkpoint never lets a run start again, or go back, past a checkpoint that is still there."""

import builtins
import errno
import http.server
import os
import shutil
import threading

import pytest
import torch
from support import SAMPLES, net

from checkpoint_doctor import DamagedError, StorageError, UnreadableError, latest_checkpoint, save_checkpoint
from checkpoint_doctor.base.errors import TooNewError
from checkpoint_doctor.checkpoints.formats.reader import read_index
from checkpoint_doctor.checkpoints.index import FORMAT_VERSION


@pytest.fixture
def run(tmp_path):
    for step in (1, 2):
        save_checkpoint(tmp_path / f"step-{step}.bin", net())
        os.utime(tmp_path / f"step-{step}.bin", (step, step))
    return tmp_path


def fail_to(monkeypatch, module, function, name):
    works = getattr(module, function)

    def fails(path, *arguments, **options):
        if str(path).endswith(name):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return works(path, *arguments, **options)

    monkeypatch.setattr(module, function, fails)


def test_only_cut_checkpoints_are_an_error(run):
    for file in run.iterdir():
        os.truncate(file, file.stat().st_size - 100)
    with pytest.raises(DamagedError, match=r"none can be used.*step-2\.bin"):
        latest_checkpoint(run)


def test_only_a_non_finite_checkpoint_is_an_error(tmp_path):
    save_checkpoint(tmp_path / "checkpoint-000000002-non-finite.pt", net())
    with pytest.raises(DamagedError, match="NaN or Inf"):
        latest_checkpoint(tmp_path)


def test_a_checkpointers_first_save_that_was_killed_is_no_checkpoint(tmp_path):
    folder = shutil.copytree(SAMPLES / "sharded-v1", tmp_path / "checkpoint-000000001.pt")
    (folder / ".metadata").unlink()
    assert latest_checkpoint(tmp_path) is None
    (folder / "finished").touch()
    with pytest.raises(DamagedError):
        latest_checkpoint(tmp_path)


def test_one_that_is_too_new_is_an_error_only_if_it_may_be_the_latest(run):
    for name, seconds in (("step-0.bin", 0.5), ("step-3.bin", 3)):
        assert latest_checkpoint(run).name == "step-2.bin"
        torch.save({"checkpoint_doctor": {"format_version": FORMAT_VERSION + 1}}, run / name)
        os.utime(run / name, (seconds, seconds))
    with pytest.raises(TooNewError, match=r"step-3\.bin"):
        latest_checkpoint(run)


def test_a_folder_of_a_later_version_is_too_new_whatever_its_layout(tmp_path):
    from torch.distributed.checkpoint import save

    header = {"checkpoint_doctor": {"format_version": FORMAT_VERSION + 1}}
    with pytest.warns(UserWarning, match="single process"):
        save({"checkpoint_doctor": (header,), "checkpoint_doctor_ranks": {"a": torch.ones(1)}}, checkpoint_id=tmp_path)
    with pytest.raises(TooNewError):
        read_index(tmp_path)


def test_one_that_cannot_be_read_is_an_error_only_if_it_may_be_the_latest(run, monkeypatch):
    with monkeypatch.context() as patch:
        fail_to(patch, builtins, "open", "step-1.bin")
        assert latest_checkpoint(run).name == "step-2.bin"
    fail_to(monkeypatch, builtins, "open", "step-2.bin")
    with pytest.raises(UnreadableError, match=r"step-2\.bin.*not passed over"):
        latest_checkpoint(run)


def test_a_folder_that_cannot_be_reached_is_not_an_empty_one(run, monkeypatch):
    (run / "link").symlink_to(run / "unmounted")
    with pytest.raises(UnreadableError, match="link to a folder that is gone"):
        latest_checkpoint(run / "link")
    for function in ("stat", "listdir"):
        fail_to(monkeypatch, os, function, run.name)
    with pytest.raises(UnreadableError, match="cannot be listed"):
        latest_checkpoint(run)


class Hub(http.server.BaseHTTPRequestHandler):
    """It has one repository, which is empty."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        is_known, is_listing = path.startswith("/api/models/team/known"), "/tree/" in path
        body = b'{"id": "team/known"}' if not is_listing else b"[]"
        if is_known and not path.endswith("/runs"):
            self.send_response(200)
        else:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"[]")

    def log_message(self, *_):
        pass


def test_a_hub_repository_that_cannot_be_seen_is_an_error(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    import fsspec

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setitem(fsspec.config.conf, "hf", options)
        monkeypatch.setattr(constants, "ENDPOINT", options["endpoint"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            assert latest_checkpoint("hf://team/known/runs") is None
            with pytest.raises(StorageError, match="no such repository"):
                latest_checkpoint("hf://team/private/runs")
        finally:
            server.shutdown()
