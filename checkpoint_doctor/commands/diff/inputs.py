"""Tells whether diff was given checkpoints or recordings."""

import contextlib

from ...base.errors import CheckpointError
from ...checkpoints.storage.file_bytes import opened, read_at, source_of
from ...checkpoints.storage.paths import PathLike, local_path, location

_RECORDING = b'{"event":'


def are_checkpoints(*paths: PathLike) -> bool:
    """Whether diff was given checkpoints. Beside a recording, anything else is for the recordings' reader to refuse."""
    return not any(map(_is_recording, paths))


def _is_recording(path: PathLike) -> bool:
    name = location(path)
    with contextlib.suppress(OSError, CheckpointError), opened(source_of(local_path(name))) as file:
        if read_at(file, 0, len(_RECORDING)) == _RECORDING:
            return True
    return name.endswith(".jsonl")
