"""Replacing, listing and removing files at a URL."""

# ruff: noqa: F811

import gc
import io
import random
import sys

import pytest
import torch
from stores import memory_url, s3, store_url  # noqa: F401

from checkpoint_doctor import CheckpointError
from checkpoint_doctor.base.errors import StorageError
from checkpoint_doctor.checkpoints.storage import entries
from checkpoint_doctor.checkpoints.storage.atomic import replace_file
from checkpoint_doctor.checkpoints.storage.paths import join
from checkpoint_doctor.checkpoints.storage.remote import upload

fsspec = pytest.importorskip("fsspec")
PART = 5 * 2**20


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", PART)


def put(path, data):
    replace_file(path, lambda file: file.write(data))


def content(url):
    fs, path = fsspec.core.url_to_fs(url)
    return fs.cat_file(path)


@pytest.mark.parametrize("nbytes", [0, 10, PART, PART + 1])
def test_a_file_is_replaced_and_nothing_else_is_left(store_url, nbytes):
    url, data = join(store_url, "last.pt"), random.Random(0).randbytes(nbytes)
    put(url, b"earlier")
    put(url, data)
    assert content(url) == data
    assert entries.names_in(store_url) == ["last.pt"]


def test_torch_saves_to_the_stream(store_url):
    url = join(store_url, "last.pt")
    replace_file(url, lambda file: torch.save({"weight": torch.arange(5)}, file))
    assert torch.load(io.BytesIO(content(url)))["weight"].tolist() == [0, 1, 2, 3, 4]


def test_one_large_write_is_uploaded_in_parts(s3):
    put(f"{s3.url}/last.pt", bytes(2 * PART + 1))
    assert sum("partNumber" in request.query for request in s3.server.requests) == 3


@pytest.mark.parametrize("nbytes", [10, PART + 10])
def test_an_interrupted_upload_leaves_the_earlier_file(store_url, nbytes):
    url = join(store_url, "last.pt")
    put(url, b"earlier")
    seen_meanwhile = []

    def write(file):
        file.write(bytes(nbytes))
        seen_meanwhile.append(content(url))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replace_file(url, write)
    gc.collect(1)
    assert seen_meanwhile == [b"earlier"]
    assert content(url) == b"earlier"
    assert entries.names_in(store_url) == ["last.pt"]


@pytest.mark.parametrize("refused", ["partNumber=2", "partNumber=3", "the commit"])
def test_a_refused_upload_is_aborted_and_named(s3, refused):
    url = s3.put("last.pt", b"earlier")

    def refuse(request):
        is_commit = request.method == "POST" and "uploadId" in request.query
        return 403 if refused in request.query or (is_commit and refused == "the commit") else None

    s3.server.before = refuse
    with pytest.raises(StorageError, match=r"could not be saved .*Access Denied.* still whole"):
        replace_file(url, lambda file: torch.save(torch.zeros(2 * PART + 10, dtype=torch.uint8), file))
    assert s3.get("last.pt") == b"earlier"
    assert s3.unfinished_uploads() == []


def test_a_writer_that_ignores_a_failed_write_commits_nothing(s3):
    def write(file):
        s3.server.before = lambda request: 403
        with pytest.raises(StorageError):
            file.write(bytes(PART))
        s3.server.before = None

    with pytest.raises(StorageError):
        replace_file(f"{s3.url}/last.pt", write)
    assert s3.keys() == []


def test_a_save_clears_what_a_killed_save_of_the_same_name_left(s3):
    # moto dates every upload in 2010.
    for key in ("last.pt", "last.pt.other"):
        s3.fs.call_s3("create_multipart_upload", Bucket=s3.name, Key=key)
    put(f"{s3.url}/last.pt", b"new")
    assert s3.unfinished_uploads() == ["last.pt.other"]


def test_a_missing_bucket_is_an_error_and_is_not_made(s3):
    url = "s3://no-such-bucket/run"
    for call in (entries.exists, entries.names_in, entries.make_folder, lambda path: put(path, b"new")):
        with pytest.raises(StorageError, match="no such bucket"):
            call(url)
    assert not s3.fs.exists("no-such-bucket")


def test_what_another_process_wrote_is_seen(s3):
    s3.put("run/a.pt", b"a")
    assert entries.names_in(f"{s3.url}/run") == ["a.pt"]
    url = s3.put("run/b.pt", b"bb")
    assert entries.file_size(url) == 2
    assert entries.names_in(f"{s3.url}/run") == ["a.pt", "b.pt"]


@pytest.mark.parametrize("call", [entries.exists, entries.is_folder, entries.names_in, entries.remove])
def test_a_refusal_is_never_taken_for_absence(s3, call):
    s3.server.before = lambda request: 403
    with pytest.raises(StorageError, match="Check the credentials"):
        call(f"{s3.url}/run")


def check_removal(root):
    for name in ("step[12]/shards/a", "step[12]/.metadata", "step1/a", "*.pt", "last.pt"):
        put(join(root, name), b"data")
    assert entries.is_folder(join(root, "step1"))
    assert entries.is_file(join(root, "last.pt"))
    for name in ("step[12]", "*.pt", "never-there"):
        entries.remove(join(root, name))
    entries.remove_if_empty(join(root, "step1"))
    assert sorted(entries.names_in(root)) == ["last.pt", "step1"]
    assert not entries.exists(join(root, "step[12]"))


def test_removing_takes_a_name_as_it_is(store_url):
    check_removal(store_url)


def test_removing_works_the_same_on_disk(tmp_path):
    check_removal(str(tmp_path))


def test_a_missing_driver_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gs", raising=False)
    with pytest.raises(CheckpointError, match="pip install gcsfs"):
        entries.exists("gs://bucket/last.pt")


def test_an_unknown_scheme_is_named():
    with pytest.raises(CheckpointError, match="fsspec knows no s4://"):
        entries.exists("s4://bucket/last.pt")


def test_a_chained_url_cannot_be_written():
    with pytest.raises(CheckpointError, match="can only be read"):
        put("zip://last.pt::memory://all.zip", b"new")


def test_the_callers_own_driver_sees_a_save_and_a_removal(s3):
    own = fsspec.filesystem("s3")
    earlier = s3.put("run/a.pt", b"a")
    own.ls(f"{s3.name}/run")
    put(f"{s3.url}/run/b.pt", b"b")
    assert own.exists(f"{s3.url}/run/b.pt")
    own.ls(f"{s3.name}/run")
    entries.remove(earlier)
    assert not own.exists(earlier)
