"""Runs commands under one level of the guard, as this user or as an ordinary one."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, SCRIPTS

ORDINARY_USER, PROJECT_GROUP = 1234, 4321
AS_ORDINARY = {"user": ORDINARY_USER, "group": ORDINARY_USER, "extra_groups": [PROJECT_GROUP]}


@functools.cache
def python_of_ordinary_user():
    """Ours may be in root's home."""
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        test = f"open({str(SCRIPTS / 'in_a_trial.py')!r}); open({pytest.__file__!r})"
        if (
            subprocess.run(["sh", "-c", '"$0" -c "$1"', python, test], capture_output=True, **AS_ORDINARY).returncode
            == 0
        ):
            return python
    pytest.skip("an ordinary user can run no Python here")


def snapshot(folder):
    """All that a change would show in."""
    paths = [Path(parent, name) for parent, folders, files in os.walk(folder) for name in (".", *folders, *files)]
    return {
        path: (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, path.is_file() and path.read_bytes())
        for path in paths
        if (status := path.lstat())
    }


@dataclass
class Host:
    level: str
    is_ordinary: bool

    def __post_init__(self):
        self.python = python_of_ordinary_user() if self.is_ordinary else sys.executable
        self.folder = Path(tempfile.mkdtemp(dir="/tmp")).resolve()
        self.folder.chmod(0o755)
        self.home = self.folder / "home"
        self.make({"home/.keep": ""})

    def remove(self):
        shutil.rmtree(self.folder)

    def make(self, files, group=ORDINARY_USER):
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(text[3:]) if text.startswith("-> ") else path.write_text(textwrap.dedent(text))
            for entry in (path, *list(path.parents)[: len(Path(name).parts) - 1]) if self.is_ordinary else ():
                os.chown(entry, ORDINARY_USER, group, follow_symlinks=False)

    def unguarded(self, *command, cwd="project", env=None, before=()):
        search_path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"], os.path.dirname(pytest.__path__[0])])
        variables = {"PYTHONPATH": search_path, "HOME": str(self.home), "CKPT_DOCTOR_MAX_GUARD": self.level}
        user = AS_ORDINARY if self.is_ordinary else {}
        if before:
            ids = ["setpriv", f"--reuid={ORDINARY_USER}", f"--regid={ORDINARY_USER}", "--clear-groups"]
            command, user = [*before, *(ids if user else ()), *command], {}
        options = {"cwd": self.folder / cwd, "env": {**os.environ, **variables, **(env or {})}, **user}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def trials(self, *commands, **options):
        """Text is a shell's line. It asserts that no real file changed."""
        words = [["sh", "-c", item] if isinstance(item, str) else list(map(str, item)) for item in commands]
        before = snapshot(self.folder)
        result = json.loads(self.unguarded(self.python, SCRIPTS / "in_a_trial.py", json.dumps(words), **options))
        if result["level"] != self.level:
            pytest.skip(f"this host does not allow the level {self.level}")
        assert snapshot(self.folder) == before
        for run in result["runs"]:
            # Some systems' own start-up hooks write there.
            run["refusals"] = [item for item in run["refusals"] if "site-packages" not in item[1]]
        return [SimpleNamespace(**run) for run in result["runs"]]

    def trial(self, command, **options):
        return self.trials(command, **options)[0]

    def code(self, source):
        return [self.python, "-c", textwrap.dedent(source)]

    def passes(self, source, **options):
        run = self.trial(self.code(source), **options)
        assert run.status == 0, run.stderr
        return run


def hosts(*levels, ordinary=True):
    """Runs a test with a `host` at each level."""
    users = (False, True) if ordinary and os.getuid() == 0 else (False,)
    cases = [(level, is_ordinary) for level in levels for is_ordinary in users]
    names = [f"{level}{'-ordinary' * is_ordinary}" for level, is_ordinary in cases]
    return pytest.mark.parametrize("host", cases, ids=names, indirect=True)
