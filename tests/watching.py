"""Runs scripts, alone or under `watch`, in forks of a process that has imported torch, which takes most of the time."""

import atexit
import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import ROOT, SCRIPTS, doctor, python

from checkpoint_doctor.analysis.run.verdict import diagnose_run
from checkpoint_doctor.launch.guard.trials import Guard
from checkpoint_doctor.recording.events import Ending
from checkpoint_doctor.recording.reader import read_recording


class Watched(NamedTuple):
    result: dict
    stdout: str
    stderr: str
    events: list


class _Server:
    def __init__(self, watched):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.recording = self.folder / "all.jsonl"
        watch = [sys.executable, "-m", "checkpoint_doctor", "watch", "--output", self.recording, "--"]
        search_path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
        self.process = subprocess.Popen(
            [*watch * watched, sys.executable, SCRIPTS / "fork_server.py"],
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": search_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        atexit.register(self.process.communicate)

    def run(self, arguments, cwd, status):
        request = {"arguments": list(map(str, arguments)), "cwd": str(cwd), "output": str(self.folder)}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        ended = int(self.process.stdout.readline())
        stdout, stderr = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        assert ended == status, stderr[-4000:]
        return stdout, stderr

    def lines(self):
        return self.recording.read_text().splitlines(keepends=True) if self.recording.exists() else []


_server = functools.cache(_Server)


@functools.cache
def warm_python(*modules):
    """The words that stand in for `python`, with these modules imported already. It can run torchrun too."""
    # A socket's path must be short. A TemporaryDirectory would be removed by a fork that drops its exit handlers.
    folder = tempfile.mkdtemp(dir="/tmp")
    script, address = str(SCRIPTS / "warm_python.py"), f"{folder}/socket"
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, script, "serve", address, "torch._dynamo", *modules]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, env=variables)
    atexit.register(lambda: (server.kill(), server.communicate(), shutil.rmtree(folder)))
    client = shlex.join([sys.executable, "-S", script, "run", address])
    program = Path(folder, "python")
    # The guard enters a trial through an isolated Python.
    program.write_text(f'#!/bin/sh\n[ "$1" = -I ] && exec {shlex.quote(sys.executable)} "$@"\nexec {client} "$@"\n')
    program.chmod(0o755)
    server.stdout.readline()
    return [str(program)]


@functools.cache
def _has_view():
    with tempfile.TemporaryDirectory() as scratch:
        return Guard.strongest(scratch, allow_writes=True).level == "view"


def python_for_trials(device="cpu", *modules):
    """A fork can join a trial's view, but not its restrictions, and CUDA does not survive a fork."""
    return warm_python(*modules) if _has_view() and device == "cpu" else [sys.executable]


def run_alone(path, *arguments, cwd, device="cpu"):
    """What the script prints."""
    if device == "cuda":
        return python(path, *arguments, cwd=cwd, env={"DEVICE": device}).stdout
    return _server(False).run([path, *arguments], cwd, 0)[0]


def run_watched(path, *arguments, cwd=None, device="cpu", status=0):
    cwd = cwd or path.parent
    recording = cwd / "watched.jsonl"
    # CUDA does not survive a fork.
    if device == "cuda":
        words = ["--json", "--output", recording, "--", sys.executable, path, *arguments]
        done = doctor("watch", *words, cwd=cwd, env={"DEVICE": device})
        assert done.returncode == status, done.stderr[-4000:]
        result, stdout, stderr = json.loads(done.stdout), done.stderr, done.stderr
    else:
        server = _server(True)
        earlier = max(1, len(server.lines()))
        stdout, stderr = server.run([path, *arguments], cwd, status)
        lines = server.lines()
        recording.write_text("".join([lines[0], *lines[earlier:]]))
        contents = read_recording(str(recording))
        contents.ending = Ending(status=status)
        result = json.loads(json.dumps(diagnose_run(contents).to_dict()))
    assert "the probe failed" not in stderr
    return Watched(result, stdout, stderr, [json.loads(line) for line in recording.read_text().splitlines()])


def report_of(path, *arguments, **options):
    return run_watched(path, *arguments, **options).result
