"""Traces a size that the resumed run trains with, and the fresh run does not, to its key in the checkpoint."""

import contextlib
import json
import math
import re
from collections.abc import Iterator

from ..base.errors import CheckpointError
from ..base.findings import Finding, finding
from ..checkpoints.formats.reader import read_index
from ..checkpoints.tree import leaves_by_path
from ..recording.events import ProcessStart, Step
from ..recording.memory_events import FilesRead
from ..recording.places import short_path
from ..recording.reader import Process
from .processes import accumulation, batch_shapes, checkpoint_loads
from .state_diff.frameworks import remedy_for_setting

# A number alone may be in a file by chance, so its key must name the same thing.
_KEYS = {
    "batch size": re.compile(r"batch_?size|(^|_)bsz?$", re.IGNORECASE),
    "size of a sample": re.compile(
        r"(seq|context|max|block|img|image|input|crop)\w*(len|size)|resolution", re.IGNORECASE
    ),
    "number of backward passes a step": re.compile(r"accum|update_freq", re.IGNORECASE),
}
_JSON_BYTES, _MOST_VALUES = 2**24, 10**6


def settings_from_the_checkpoint(fresh: Process, resumed: Process) -> list[Finding]:
    """It reads the files that only the resumed run read, and only where the two runs' sizes differ."""
    asked = {word.rpartition("=")[2] for start in resumed.all(ProcessStart) for word in start.argv}
    sizes = [(what, wanted, used) for what, wanted, used in _other_sizes(fresh, resumed) if str(used) not in asked]
    files = _files_of(resumed).keys() - _files_of(fresh).keys() if sizes else set()
    numbers = [(path, *item) for path in sorted(files) for item in _whole_numbers(path)]
    findings = {}
    for what, wanted, used in sizes:
        matches = ((path, keys) for path, keys, number in numbers if number == used and _KEYS[what].search(keys[-1]))
        if match := next(matches, None):
            path, key = match[0], ".".join(match[1])
            message = (
                f"The resumed run's {what} is {used:,}, not {wanted:,}: it is `{key}` in {short_path(path)}, which "
                "only the resume reads."
            )
            fix = remedy_for_setting(path, key) or "Set it again after the load, or do not restore that key."
            findings[what] = finding("settings-overwritten", message, fix, None, _files_of(resumed)[path], key)
    return list(findings.values())


def _other_sizes(fresh: Process, resumed: Process) -> Iterator[tuple[str, int, int]]:
    steps = fresh.all(Step), resumed.all(Step)
    wanted, used = (max(batch_shapes(of_run), key=math.prod, default=()) for of_run in steps)
    for axis, (one, other) in enumerate(zip(wanted, used, strict=False)):
        if one != other:
            yield "size of a sample" if axis else "batch size", one, other
    wanted_passes, used_passes = accumulation(fresh), accumulation(resumed)
    if wanted_passes and used_passes and wanted_passes != used_passes:
        yield "number of backward passes a step", wanted_passes, used_passes


def _files_of(process: Process) -> dict[str, str | None]:
    """Its checkpoints and its JSON files, each with the line that loaded it, where that is known."""
    read = (path for files in process.all(FilesRead) for path in files.sizes if path.endswith(".json"))
    return dict.fromkeys(read) | {load.path: load.location for load in checkpoint_loads(process) if load.path}


def _whole_numbers(path: str) -> Iterator[tuple[list[str], int]]:
    """The trial may have made the file, or it may be of a kind that cannot be read from here."""
    with contextlib.suppress(OSError, ValueError, RecursionError, CheckpointError):
        if path.endswith(".json"):
            with open(path) as file:
                root = json.loads(file.read(_JSON_BYTES))
        else:
            root = read_index(path).root
        for keys, value in leaves_by_path(root, lambda _: True, most=_MOST_VALUES):
            if keys and type(value) is int:
                yield list(map(str, keys)), value
