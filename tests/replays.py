"""Real runs of the commands, kept in samples/runs/ with their results. Replaying one tests diagnosis in a moment.

python tests/replays.py accept [NAME...]          after a deliberate change: keeps what the replays give now
python tests/replays.py record NAME [FOLDER...]   runs it again for real, with the scripts in fixtures/ or these folders

To add one, write NAME.json with `prepare`, a shell's line that makes its checkpoint, and `arguments`, and record it.
"""

import contextlib
import io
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
    stored = lzma.decompress((FOLDER / f"{name}.runs.xz").read_bytes()).decode()
    with _project([ROOT / "fixtures"]) as folder:
        runs = json.loads(stored.replace(PROJECT, folder))

        def run(*_, **__):
            stored = runs.pop(0)
            Path("run.jsonl").write_text(stored["recording"])
            recording = read_recording("run.jsonl")
            return Run(recording, recording.ending, stored["log"])

        no_guard = mock.patch.object(Guard, "strongest", lambda scratch, _: Guard(scratch))
        with mock.patch.object(Launcher, "run", run), no_guard:
            result = _result_of(case(name)["arguments"], folder)
    assert not runs, "the command asked for fewer runs than it did"
    return result


def record(name, *scripts):
    runs, launch = [], Launcher.run

    def run(*args, **options):
        done = launch(*args, **options)
        log = done.log_tail if done.ending.status else ""
        runs.append({"recording": Path(done.recording.path).read_text(), "log": log})
        return done

    with _project([ROOT / "fixtures", *scripts]) as folder, mock.patch.object(Launcher, "run", run):
        subprocess.run(case(name)["prepare"], shell=True, check=True)
        _result_of(case(name)["arguments"], folder)
    text = json.dumps(runs).replace(folder, PROJECT).replace(sys.prefix, "/python").replace(str(ROOT), "/source")
    text = text.replace(f'"{Path.home()}/', '"/home/')
    (FOLDER / f"{name}.runs.xz").write_bytes(lzma.compress(text.encode()))
    accept(name)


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
