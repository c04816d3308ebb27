"""Whose code a file is, and where something happened: on which line of the user's, and on which rank."""

import contextlib
import functools
import glob
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .. import __path__ as _package_path
from ..base.frames import frames
from ..base.host import distributed_rank
from .events import Place

PACKAGE_FOLDER = os.path.abspath(_package_path[0])
# It holds our sitecustomize, and goes first on a command's PYTHONPATH.
START_UP_FOLDER = os.path.join(PACKAGE_FOLDER, "probe", "site")
_OURS = os.path.join(PACKAGE_FOLDER, "")
# As frames spell it. sysconfig may say "Lib" where they say "lib".
_STANDARD = os.path.join(os.path.dirname(glob.__file__), "")
_INSTALLED = re.compile(r"(?:.*[/\\])?(?:site|dist)-packages[/\\](.*)")
_SHOWN_CALLERS, _SHOWN_LIBRARY_FRAMES = 3, 3

# A file's name, and the number of a line in it.
Line = tuple[str, int]


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    if not filename or filename.startswith((_STANDARD, "<frozen", "<eval_with_key")) or is_ours(filename):
        return False
    return not is_installed(filename)


def is_installed(path: str) -> bool:
    return _installed_name(path) is not None


@functools.lru_cache(maxsize=4096)
def _installed_name(filename: str) -> str | None:
    """For a file of an installed package, its path from the package on, such as `peft/peft_model.py`."""
    if installed := _INSTALLED.match(filename):
        return installed[1]
    # The first entry is the script's own folder.
    for entry in sys.path[1:]:
        folder = os.path.join(os.path.abspath(entry), "")
        if filename.startswith(folder) and _is_install_target(folder):
            return filename.removeprefix(folder)
    return None


@functools.cache
def _is_install_target(folder: str) -> bool:
    """As `pip install --target` leaves it."""
    return not os.path.join(os.getcwd(), "").startswith(folder) and bool(glob.glob("*.dist-info", root_dir=folder))


def _cell_name(filename: str) -> str | None:
    """A notebook keeps each cell's code under a file name that tells its user nothing."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # Before IPython 8 a cell has no other name.
    names = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(filename)
    return str(names[1]) if names else None


def label(filename: str, line: int) -> str:
    if cell := _cell_name(filename):
        return f"{cell}:{line}"
    name = short_path(filename) if os.path.isabs(filename) else filename
    return f"{os.path.basename(filename) if name.startswith('..') or os.path.isabs(name) else name}:{line}"


def short_path(path: str, folder: str = os.curdir) -> str:
    """Relative to the folder, if it is inside that. A URL, or a path on another drive, stays as it is."""
    with contextlib.suppress(ValueError):
        relative = os.path.relpath(path, folder)
        if "://" not in path and not relative.startswith(".."):
            return relative
    return path


def _package(filename: str) -> str | None:
    name = None if is_ours(filename) else _installed_name(filename)
    return name and name.partition(os.sep)[0]


def first_users(lines: Iterable[Line]) -> Line | None:
    """Of lines from the innermost outwards, the first in the user's code, or else the first outside torch and us."""
    lines = list(lines)
    users = (line for line in lines if is_users(line[0]))
    outside_torch = (line for line in lines if _package(line[0]) not in (None, "torch"))
    return next(users, None) or next(outside_torch, None)


def users_label(lines: Iterable[Line]) -> str | None:
    place = first_users(lines)
    return label(*place) if place else None


def place_at(filename: str, line: int, via: str | None = None) -> Place:
    return Place(location=label(filename, line), source=linecache.getline(filename, line).strip()[:300], via=via)


def running_lines(error: BaseException | None = None) -> list[Line]:
    """From the innermost outwards. With an error, they begin where that was raised."""
    raised_in = reversed(list(traceback.walk_tb(error.__traceback__))) if error else ()
    lines = [(frame.f_code.co_filename, line) for frame, line in raised_in]
    return lines + [(frame.f_code.co_filename, frame.f_lineno) for frame in frames()]


def here(error: BaseException | None = None) -> Place:
    """The user's line, its text, and the library that made the call on its behalf, if any."""
    lines = running_lines(error)
    place = first_users(lines)
    if place is None:
        return Place()
    packages = [_package(filename) for filename, _ in lines[: lines.index(place)]]
    via = next((name for name in reversed(packages) if name not in (None, "torch", "safetensors")), None)
    return place_at(*place, via)


class Origin(NamedTuple):
    """A line of the user's code, with what is around it on the stack. Both lists begin with the innermost."""

    location: str | None = None
    # The user's lines that led to it.
    callers: tuple[str, ...] = ()
    # The libraries' lines beneath it. Those of torch are left out where there are others.
    library: tuple[str, ...] = ()


def origin_of(lines: Sequence[Line]) -> Origin:
    """`lines` are a stack, from the innermost outwards."""
    place = first_users(lines)
    if place is None:
        return Origin()
    at = lines.index(place)
    callers = [label(*line) for line in lines[at + 1 :] if is_users(line[0]) and not line[0].startswith("<")]
    beneath = [line for line in lines[:at] if _package(line[0])]
    beneath = [line for line in beneath if _package(line[0]) != "torch"] or beneath[:1]
    library = [f"{_installed_name(filename)}:{number}" for filename, number in beneath]
    return Origin(label(*place), tuple(callers[:_SHOWN_CALLERS]), tuple(library[:_SHOWN_LIBRARY_FRAMES]))


class RankOf(NamedTuple):
    rank: int
    world_size: int


def rank_of_process() -> RankOf:
    if in_group := distributed_rank():
        return RankOf(*in_group)
    by_srun = ["SLURM_PROCID"] if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" else []
    rank = next(filter(None, map(os.environ.get, ["RANK", "OMPI_COMM_WORLD_RANK", *by_srun, "LOCAL_RANK"])), "")
    return RankOf(int(rank) if rank.isdecimal() else 0, 1)
