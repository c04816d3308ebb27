"""report and diff, which read recordings and run nothing."""

import contextlib

from .. import allocator
from ..core.errors import CheckpointError
from ..core.results import Diff, RunReport
from ..core.secrets import hiding_secrets
from ..core.text import parse_size
from ..diagnose.compare.two_runs import diagnose_pair
from ..diagnose.need.snapshot import diagnose_snapshot
from ..diagnose.run.verdict import diagnose_run
from ..recording.allocations import AllocatorTrace
from ..recording.reader import read_recording
from ..storage.file_bytes import opened, read_at, source_of
from ..storage.paths import PathLike, local_path, location

_PICKLE = b"\x80"
_RECORDING = b'{"event":'


def is_snapshot(path: PathLike) -> bool:
    """Whether it is a pickle, as PyTorch's memory snapshots are. Any error is left for the reading."""
    with contextlib.suppress(OSError, CheckpointError), opened(source_of(local_path(path))) as file:
        return read_at(file, 0, 1) == _PICKLE
    return False


@hiding_secrets
def report(path: PathLike, memory_limit: str | int | None = None) -> RunReport:
    """`memory_limit` is the limit that a snapshot's run had, or the card against which to forecast a resume."""
    limit = None if memory_limit is None else parse_size(memory_limit)
    if is_snapshot(path):
        return diagnose_snapshot(allocator.read_snapshot(local_path(path), limit_bytes=limit))
    recording = read_recording(local_path(path))
    for process in recording.processes:
        for event in process.all(AllocatorTrace):
            event.capacity_bytes = limit or event.capacity_bytes
    return diagnose_run(recording)


def are_checkpoints(*paths: PathLike) -> bool:
    """Whether diff was given checkpoints. Beside a recording, anything else is for the recordings' reader to refuse."""
    return not any(map(_is_recording, paths))


def _is_recording(path: PathLike) -> bool:
    name = location(path)
    with contextlib.suppress(OSError, CheckpointError), opened(source_of(local_path(name))) as file:
        if read_at(file, 0, len(_RECORDING)) == _RECORDING:
            return True
    return name.endswith(".jsonl")


@hiding_secrets
def diff(a: PathLike, b: PathLike) -> Diff:
    return diagnose_pair(read_recording(local_path(a)), read_recording(local_path(b)))
