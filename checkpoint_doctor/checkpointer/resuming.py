"""Resuming from the newest checkpoint that every rank can use."""

import json
import warnings
from collections.abc import Callable

from ..core.errors import CheckpointError, DamagedError, TooNewError, UnreadableError, UsageError
from ..core.text import listing
from ..live.ranks import RankGroup
from ..resume.result import Resumed
from .folder import RunFolder, Saved


def checkpoints_in(folder: RunFolder, collective: bool) -> list[Saved]:
    """Newest first, as rank 0 sees them. Raises if the folder has none, but holds a run that was saved otherwise."""
    ranks = RankGroup(collective)
    with ranks.all_or_none():
        found = folder.newest_first() if ranks.writes else []
        if ranks.writes and not found and (other := folder.another_runs_checkpoint()):
            raise UsageError(
                f"{other} was not written by a Checkpointer, so its step is not known, and the run would start again. "
                "To go on from it, call safe_resume on it, set checkpoints.step and call checkpoints.save(), once. "
                "To start again, give another folder."
            )
        raw = ranks.broadcast(json.dumps([[saved.step, saved.is_finite] for saved in found]).encode())
    return [Saved(*fields) for fields in json.loads(raw)]


def resume_newest(
    folder: RunFolder, found: list[Saved], resume: Callable[[str], Resumed], collective: bool, check_finite: bool
) -> tuple[Saved, Resumed]:
    faults = []
    for saved in found:
        path = folder.path_of(saved)
        if check_finite and not saved.is_finite:
            faults.append(f"{path} holds NaN or Inf. If it does so on purpose, pass check_finite=False.")
            continue
        try:
            resumed = resume(path)
        except CheckpointError as error:
            if not _all_blame_the_checkpoint(error, collective):
                raise
            folder.note_damaged(saved)
            faults.append(str(error))
            continue
        for fault in faults:
            warnings.warn(f"Resumed from {saved.name}, since a later checkpoint is unusable: {fault}", stacklevel=3)
        return saved, resumed
    raise DamagedError(
        f"{folder.path} has checkpoints, but none can be used: {listing([saved.name for saved in found])}. To start "
        f"the run again, move them away. The newest: {faults[0]}"
    )


def _all_blame_the_checkpoint(error: CheckpointError, collective: bool) -> bool:
    """A rank that was only told of another's failure has a plain CheckpointError, and no opinion."""
    opinion = b""
    if type(error) is not CheckpointError:
        opinion = b"yes" if _is_damage(error) else b"no"
    ranks = RankGroup(collective)
    with ranks.all_or_none():
        opinions = set(ranks.gather(opinion)) - {b""}
        return ranks.broadcast(b"yes" if opinions == {b"yes"} else b"no") == b"yes"


def _is_damage(error: CheckpointError) -> bool:
    """Going back a checkpoint loses work. It is no answer to a wrong model, a refused read or too old a release."""
    if not isinstance(error, DamagedError | UnreadableError) or isinstance(error, TooNewError):
        return False
    cause = error.__context__
    while cause is not None:
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            return False
        cause = cause.__context__
    return True
