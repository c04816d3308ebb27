"""Real runs of the commands, kept in samples/runs/ with their results. Replaying one tests diagnosis in a moment.

python tests/replays.py accept [NAME...]          after a deliberate change: keeps what the replays give now
python tests/replays.py record NAME [FOLDER...]   runs it again for real, with the scripts in fixtures/ or these folders

To add one, write NAME.json with `prepare`, a shell's line that makes its checkpoint, and `arguments`, and record it.
"""

import contextlib
import importlib.util
import io
import itertools
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

from checkpoint_doctor.commands.app import app
from checkpoint_doctor.launch.commands import Launcher
from checkpoint_doctor.launch.guard.trials import Guard
from checkpoint_doctor.launch.recorded import Run
from checkpoint_doctor.recording.reader import read_recording

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "tests" / "samples" / "runs"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
# Stands for the working folder.
PROJECT = "/project"
# They are for charts, and long.
_SUMMED_UP = ("timeline", "allocator", "growth")


def case(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def replay(name):
    with _project([ROOT / "fixtures"]) as folder, replaying(FOLDER / f"{name}.runs.xz", folder):
        return _result_of(case(name)["arguments"], folder)


def record(name, *scripts):
    path = FOLDER / f"{name}.runs.xz"
    # A replay cannot tell whether a script from elsewhere has changed.
    with _project([ROOT / "fixtures", *scripts]) as folder, recording(path, folder, keeps_requests=not scripts):
        subprocess.run(case(name)["prepare"], shell=True, check=True)
        _result_of(case(name)["arguments"], folder)
    accept(name)


@contextlib.contextmanager
def replaying(path, folder):
    """No command is started. Each launch gets the next of the runs in `path`, as if it had run in `folder`."""
    runs = json.loads(lzma.decompress(path.read_bytes()).decode().replace(PROJECT, folder))

    def run(launcher, command, plan, *_):
        assert runs, "the command asked for more runs than were recorded"
        stored = runs.pop(0)
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            print(stored["recording"], end="", file=file, flush=True)
            contents = read_recording(file.name)
        if stored.get("request"):
            is_same = _arguments(command) == _arguments(contents.header.command)
            assert is_same and stored["request"] == _request(command, plan), "the command has changed: record it again"
        return Run(contents, contents.ending, stored["log"])

    no_guard = mock.patch.object(Guard, "strongest", lambda scratch, _: Guard(scratch))
    with mock.patch.object(Launcher, "run", run), no_guard:
        yield
    assert not runs, "the command asked for fewer runs than it did"


@contextlib.contextmanager
def recording(path, folder, keeps_requests=True):
    """Commands run for real, in `folder`, and their runs are kept in `path`."""
    runs, launch = [], Launcher.run

    def run(launcher, command, plan, *args):
        done = launch(launcher, command, plan, *args)
        log = done.log_tail if done.ending.status else ""
        request = _request(command, plan) if keeps_requests else None
        runs.append({"recording": Path(done.recording.path).read_text(), "log": log, "request": request})
        return done

    with mock.patch.object(Launcher, "run", run):
        yield
    text = json.dumps(runs).replace(folder, PROJECT).replace(sys.prefix, "/python").replace(str(ROOT), "/source")
    packages = Path(importlib.util.find_spec("torch").origin).parent.parent
    text = text.replace(str(packages), "/python/site-packages").replace(f'"{Path.home()}/', '"/home/')
    path.write_bytes(lzma.compress(text.encode()))


def _arguments(command):
    return list(itertools.takewhile(lambda word: not word.endswith(".py"), reversed(command)))


def _request(command, plan):
    """What decides a run of check-resume, whose trials depend on what the earlier ones showed."""
    if plan.check_resume is None:
        return None
    script = [Path(word) for word in command if word.endswith(".py")][-1]
    check = plan.check_resume
    return [zlib.crc32(script.read_bytes()), check.is_fresh, check.steps, check.copied_after, check.transplants]


def accept(*names):
    for name in names or NAMES:
        text = json.dumps({**case(name), "result": replay(name)}, indent=1)
        (FOLDER / f"{name}.json").write_text(f"{text}\n")


@contextlib.contextmanager
def _project(folders):
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        for script in (script for source in folders for script in Path(source).glob("*.py")):
            shutil.copy(script, folder)
        os.chdir(folder)
        try:
            yield os.path.realpath(folder)
        finally:
            os.chdir(before)


def _result_of(arguments, folder):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app([arguments[0], "--json", *arguments[1:]], standalone_mode=False)
    return json.loads(printed.getvalue().replace(folder, PROJECT), object_hook=_shortened)


def _shortened(fields):
    summed_up = {key: f"#{zlib.crc32(json.dumps(fields[key]).encode()):x}" for key in _SUMMED_UP if fields.get(key)}
    return {key: value for key, value in (fields | summed_up).items() if value not in (None, [], {})}


if __name__ == "__main__":
    {"accept": accept, "record": record}[sys.argv[1]](*sys.argv[2:])
