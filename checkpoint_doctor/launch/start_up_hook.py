"""Makes every Python process of a command import our sitecustomize."""

import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping

from ..base.warn import say
from ..recording.places import START_UP_FOLDER
from .recorded import with_python_path

# probe/site/sitecustomize.py reads it.
_CURE_VARIABLE = "CKPT_DOCTOR_RUN"
# Each gets a shim, if it is on the PATH.
_PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(10, 30)))
_LAUNCHERS = (*_PYTHONS, "torchrun", "accelerate", "deepspeed")


def with_start_up_hook(
    command: list[str], folder: str, checks: Mapping[str, str] | None = None, users: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The environment to run the command in. It may refer to files in `folder`.

    A trial has `checks`: for some programs, shell code that runs before them. Its guard must also reach a Python that
    the script itself starts through a shell.
    """
    environment, path = with_python_path(dict(users), START_UP_FOLDER), users.get("PATH", os.defpath)
    if os.name == "posix" and (checks or not os.path.basename(command[0]).startswith(_LAUNCHERS)):
        environment["PATH"] = os.pathsep.join([_write_shims(folder, checks or {}, path), path])
    return environment


def with_cure(command: list[str], exact: bool = False) -> dict[str, str]:
    """The environment in which every Python process of the command cures its loads."""
    try:
        environment = with_start_up_hook(command, _lasting_folder())
    except OSError as error:
        say(
            f"a wrapper that replaces PYTHONPATH will run uncured, because {error.filename} cannot be written. Set "
            "XDG_CACHE_HOME to a folder that can."
        )
        environment = with_python_path(dict(os.environ), START_UP_FOLDER)
    return {**environment, _CURE_VARIABLE: "exact" if exact else "1"}


def _lasting_folder() -> str:
    """`run` leaves no process behind to clean up, so runs that need the same shims share them."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    contents = repr([START_UP_FOLDER, *filter(shutil.which, _LAUNCHERS)])
    return os.path.join(os.path.abspath(cache), "checkpoint-doctor", hashlib.sha256(contents.encode()).hexdigest()[:16])


def _write_shims(folder: str, checks: Mapping[str, str], path: str) -> str:
    """Shell wrappers often say `PYTHONPATH=. python train.py`, which would drop the hook. These put it back."""
    shims = os.path.join(folder, "bin")
    os.makedirs(shims, exist_ok=True)
    for name in (name for name in (*_LAUNCHERS, *checks) if shutil.which(name, path=path)):
        # Another run may be using the shim, so it is replaced whole.
        with tempfile.NamedTemporaryFile("w", dir=shims, delete=False) as shim:
            shim.write(_shim(name, shims, checks.get(name, "")))
        os.chmod(shim.name, 0o755)
        os.replace(shim.name, os.path.join(shims, name))
    return shims


def _shim(name: str, shims: str, check: str) -> str:
    return f"""#!/bin/sh
{check}probe={shlex.quote(START_UP_FOLDER)}
shims={shlex.quote(shims)}
case "$PYTHONPATH" in "$probe"*) ;; *) export PYTHONPATH="$probe${{PYTHONPATH:+:$PYTHONPATH}}";; esac
# Look past this folder for the real program. It stays on the PATH, for that program's own children.
rest=":$PATH:"
while case "$rest" in *:"$shims":*) true;; *) false;; esac; do rest="${{rest%%:"$shims":*}}:${{rest#*:"$shims":}}"; done
rest="${{rest#:}}"
real=$(PATH="${{rest%:}}"; command -v {name}) || {{ echo "{name}: not found" >&2; exit 127; }}
exec "$real" "$@"
"""
