"""A URL is never taken for a local path."""

import os
from pathlib import Path

import pytest
from support import doctor

from checkpoint_doctor import (
    CheckpointError,
    compare_resume,
    inspect_checkpoint,
    latest_checkpoint,
    safe_resume,
    save_checkpoint,
)

# None of these is sent anywhere: each has been through pathlib or os.path.
MANGLED_URLS = [
    Path("s3://key:SECRET@bucket/last.pt"),
    Path("simplecache::s3://bucket/last.pt"),
    os.path.join("runs", "s3://bucket/last.pt"),
    os.path.normpath("https://example.invalid/SECRET/last.pt?token=SECRET"),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("call", [save_checkpoint, safe_resume, latest_checkpoint, inspect_checkpoint, compare_resume])
def test_every_function_refuses_a_mangled_url(call):
    for url in MANGLED_URLS:
        with pytest.raises(CheckpointError, match="is a URL") as raised:
            call(url)
        assert "SECRET" not in str(raised.value)
    assert os.listdir() == []


@pytest.mark.parametrize("flag", ["--html", "--markdown"])
def test_an_output_cannot_be_a_url(flag):
    done = doctor("inspect", "last.pt", flag, "s3://key:SECRET@bucket/report")
    assert done.returncode == 2
    assert "s3://... is a URL" in done.stderr
    assert "SECRET" not in done.stdout + done.stderr


def test_the_scratch_folder_cannot_be_a_url(monkeypatch):
    monkeypatch.setenv("CKPT_DOCTOR_SCRATCH", "s3://key:SECRET@bucket/scratch")
    with pytest.raises(CheckpointError, match=r"^CKPT_DOCTOR_SCRATCH is a URL\. Set it to a local folder, or unset it"):
        compare_resume(workload="mlp")


@pytest.mark.parametrize("name", ["12:30/last.pt", "lr:0.1/last.pt", "a::b.pt", "runs/note:/last.pt", "C:/last.pt"])
def test_a_colon_alone_makes_no_url(name):
    save_checkpoint(name, extras={"step": 1})
    assert safe_resume(name).extras == {"step": 1}


def test_a_folder_named_like_a_scheme_opens_only_by_a_plainly_local_path(tmp_path):
    os.mkdir("s3:")
    save_checkpoint("./s3:/bucket/last.pt", extras={"step": 1})
    with pytest.raises(CheckpointError, match="is a URL"):
        save_checkpoint(Path("s3://bucket/last.pt"), extras={"step": 2})
    assert safe_resume(tmp_path / "s3:/bucket/last.pt").extras == {"step": 1}
