"""Filesystems that are really full, or really have reflinks. Each is mounted where only the test's child sees it."""

import shlex
import shutil
import sys

import pytest
from support import MIB, SCRIPTS, needs_fsdp2, run

NO_ROOM = "could not be saved (No space left on device). Any earlier checkpoint there is still whole"


def python_on(namespace, mount, folder, *arguments):
    folder.mkdir()
    mounted = [*namespace.split(), "sh", "-c", f'{shlex.join([*map(str, mount), str(folder)])} && exec "$@"', "sh"]
    if not shutil.which("unshare") or run(*mounted, "true").returncode:
        pytest.skip("this user cannot mount a filesystem")
    done = run(*mounted, sys.executable, *arguments, folder)
    assert done.returncode == 0, done.stderr
    return done


def on_a_small_disk(tmp_path, script):
    mount = ["mount", "-t", "tmpfs", "-o", "size=128k", "none"]
    return python_on("unshare -Urm", mount, tmp_path / "disk", SCRIPTS / script, "full")


def test_a_full_disk_leaves_the_earlier_file_whole_and_nothing_else(tmp_path):
    done = on_a_small_disk(tmp_path, "interrupted_save.py")
    assert (done.stderr.count(NO_ROOM), done.stdout) == (1, "1 ['last.pt']\n")


def test_a_full_disk_costs_a_checkpointer_nothing_that_it_had_saved(tmp_path):
    done = on_a_small_disk(tmp_path, "full_disk_run.py")
    # Two warnings, and then the error.
    assert (done.stderr.count(NO_ROOM), done.stdout) == (3, "checkpoint-000000002.pt\n[5.0]\n")


@needs_fsdp2
def test_a_full_disk_leaves_the_earlier_folder_whole_and_raises_on_each_rank(tmp_path):
    done = on_a_small_disk(tmp_path, "interrupted_sharded_save.py")
    assert (done.stderr.count(NO_ROOM), done.stdout) == (2, "1 2\n")


@pytest.mark.skipif(not shutil.which("mkfs.xfs"), reason="needs mkfs.xfs")
def test_pending_state_waits_in_a_reflink(tmp_path):
    with open(tmp_path / "image", "wb") as image:
        image.truncate(320 * MIB)
    run("mkfs.xfs", "-m", "reflink=1", image.name, check=True)
    done = python_on("unshare -m", ["mount", "-o", "loop", image.name], tmp_path / "disk", SCRIPTS / "reflinked.py")
    assert done.stdout.endswith("waits in a reflink of the checkpoint\n")
