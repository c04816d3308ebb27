"""Stores whose copy empties its target at once, and fills it later or never, as Azure's may."""

import re
from urllib.parse import parse_qs

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from stores import Server

from checkpoint_doctor import CheckpointError
from checkpoint_doctor.checkpoints.storage.atomic import replace_file
from checkpoint_doctor.checkpoints.storage.remote import entries, upload


class NeverCopies(MemoryFileSystem):
    protocol = "never-copies"
    mv = fsspec.AbstractFileSystem.mv

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("never-copies://"))

    def cp_file(self, source, target):
        self.pipe_file(target, b"")


def test_the_source_stays_until_its_copy_is_whole(monkeypatch):
    monkeypatch.setattr(entries, "_COPY_SECONDS", 0)
    monkeypatch.setattr(NeverCopies, "store", {})
    monkeypatch.setattr(NeverCopies, "pseudo_dirs", [""])
    fsspec.register_implementation(NeverCopies.protocol, NeverCopies, clobber=True)
    with pytest.raises(CheckpointError, match=r"The whole file is never-copies://run/\.last\.pt"):
        replace_file("never-copies://run/last.pt", lambda file: file.write(b"new"))
    assert b"new" in [file.getvalue() for file in NeverCopies.store.values()]


@pytest.fixture
def blobs(monkeypatch):
    """The part of Blob Storage that uploads blocks and commits them. It refuses all else."""
    pytest.importorskip("adlfs")
    blobs, blocks = {"/account/box/last.pt": b"earlier"}, {}

    def application(environ, start_response):
        query = {key: values[0] for key, values in parse_qs(environ["QUERY_STRING"]).items()}
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        if query.get("comp") == "block":
            blocks[query["blockid"]] = body
        elif query.get("comp") == "blocklist":
            blobs[environ["PATH_INFO"]] = b"".join(map(blocks.get, re.findall(r"<Latest>(.*?)<", body.decode())))
        start_response("201 Created" if query.get("comp") in ("block", "blocklist") else "400 Bad Request", [])
        return []

    endpoint = f"{Server(application).endpoint}/account"
    connection = f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey=a2V5;BlobEndpoint={endpoint};"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": connection})
    return blobs


def test_azure_commits_in_place_and_only_what_is_whole(blobs, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 1024)

    def interrupted(file):
        file.write(bytes(3000))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replace_file("az://box/last.pt", interrupted)
    assert list(blobs.values()) == [b"earlier"]
    replace_file("az://box/last.pt", lambda file: file.write(b"new" * 1000))
    assert list(blobs.values()) == [b"new" * 1000]
