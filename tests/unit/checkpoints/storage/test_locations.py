"""Paths and URLs: telling them apart, joining them, and showing them without credentials."""

import copy
from pathlib import Path

import pytest

from checkpoint_doctor import CheckpointError
from checkpoint_doctor.checkpoints.storage.paths import for_caller, is_remote, join, location, shown, split


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://bucket/last.pt", "s3://bucket/last.pt"),
        ("S3://bucket/Last.pt", "s3://bucket/Last.pt"),
        ("hf://someone/model@main/last.pt", "hf://someone/model@main/last.pt"),
        ("sftp://me:SECRET@host:22/last.pt", "sftp://***@host:22/last.pt"),
        ("https://SECRET@host/last.pt", "https://***@host/last.pt"),
        ("s3://key:SEC/RET@SECRET@bucket/last.pt", "s3://***@bucket/last.pt"),
        ("ftp://me:SEC::RET@host/last.pt", "ftp://***@host/last.pt"),
        ("ftp://me:SEC?RET@host/last.pt", "ftp://***@?***"),
        ("https://host/last.pt?signature=SECRET", "https://host/last.pt?***"),
        ("https://host:443/last.pt?who=me@there&signature=SECRET", "https://***@?***"),
        ("zip://last.pt::ftp://me:SECRET@host/all.zip", "zip://last.pt::ftp://***@host/all.zip"),
        ("simplecache::s3://key:SECRET@bucket/last.pt", "s3://***@bucket/last.pt"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, expected):
    assert f"{location(url)}" == expected
    assert repr(location(url)) == repr(expected)
    assert type(shown(url)) is str


@pytest.mark.parametrize(
    ("folder", "joined"),
    [
        ("s3://bucket", "s3://bucket/a/last.pt"),
        ("s3://bucket/run/", "s3://bucket/run/a/last.pt"),
        ("memory://", "memory://a/last.pt"),
        ("sftp://me:SECRET@host/run", "sftp://me:SECRET@host/run/a/last.pt"),
        ("https://host/run?token=SE/CRET", "https://host/run/a/last.pt?token=SE/CRET"),
        ("zip://run::s3://bucket/all.zip", "zip://run/a/last.pt::s3://bucket/all.zip"),
    ],
)
def test_joining_and_splitting_keep_the_credentials(folder, joined):
    path = join(location(folder), "a", "last.pt")
    assert for_caller(path) == joined
    assert for_caller(copy.deepcopy(path)) == joined
    assert split(path)[1] == "last.pt"
    assert for_caller(join(*split(path))) == joined


def test_a_file_url_is_a_local_path(tmp_path):
    path = location(f"file://{tmp_path}/last.pt")
    assert not is_remote(path)
    assert for_caller(path) == tmp_path / "last.pt"


@pytest.mark.parametrize("mangled", [Path("s3://key:SECRET@bucket/last.pt"), "runs/s3://key:SECRET@bucket/last.pt"])
def test_a_url_that_went_through_path_functions_is_refused(mangled):
    with pytest.raises(CheckpointError, match="Give the URL as a plain string") as raised:
        location(mangled)
    assert "SECRET" not in str(raised.value)
