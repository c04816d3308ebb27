"""Resuming from the newest checkpoint that every rank can use."""

from collections.abc import Callable

from ...base.errors import (
    CheckpointError,
    DamagedError,
    StorageError,
    TooNewError,
    UnreadableError,
    UsageError,
    is_failed_read,
)
from ...base.text import listing
from ...base.warn import warn
from ..formats.layouts.folders import checkpoints_in as checkpoints_by_content
from ..formats.names import RESUMABLE_NAME, UNFINISHED_NAME, Saved
from ..formats.reader import read_whole_index
from ..formats.readers.folder_files import StoredFolder
from ..live.ranks import RankGroup
from ..resume.job import Resumed
from ..resume.ranks.local_disks import SHARE_THE_FILES
from ..storage import entries
from ..storage.paths import is_remote, join
from .folder import RunFolder


def checkpoints_in(folder: RunFolder, collective: bool) -> list[Saved]:
    """Newest first, as rank 0 sees them. Raises if the folder has none, but holds a run that was saved otherwise."""
    ranks = RankGroup(collective)
    with ranks.all_or_none():
        found = folder.newest_first() if ranks.writes else []
        if ranks.writes and not found:
            _refuse_another_run(folder.path)
        found = [Saved(**fields) for fields in ranks.broadcast(found)]
        # A job that is started again may get its nodes in another order.
        if not found and not ranks.writes and not is_remote(folder.path) and (own := folder.newest_first()):
            raise StorageError(f"{folder.path_of(own[0])} is there, and rank 0 does not see it. {SHARE_THE_FILES}")
    return found


def _refuse_another_run(path: str) -> None:
    """Weights alone are no run. What cannot be read may be one."""
    if not entries.is_folder(path):
        return
    folder = StoredFolder(path)
    for name in sorted({*checkpoints_by_content(folder), *filter(RESUMABLE_NAME.fullmatch, folder.names)}):
        if UNFINISHED_NAME.fullmatch(name) or Saved.named(name):
            continue
        try:
            index = read_whole_index(join(path, name))
        except (DamagedError, UnreadableError) as error:
            raise type(error)(
                f"{path} may hold a run, which would start again. To do that, move {name} away. {error}"
            ) from None
        if index.with_role("optimizer"):
            raise UsageError(
                f"{index.path} was not written by a Checkpointer, so its step is not known, and the run would start "
                "again. To go on from it, call safe_resume on it, set checkpoints.step and call checkpoints.save(), "
                "once. To start again, give another folder."
            )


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
        except Exception as error:
            if not _all_blame_the_checkpoint(error, collective):
                raise
            folder.note_damaged(saved)
            faults.append(str(error))
            continue
        for fault in faults:
            warn(f"Resumed from {saved.name}, since a later checkpoint is unusable: {fault}")
        return saved, resumed
    raise DamagedError(
        f"{folder.path} has checkpoints, but none can be used: {listing([saved.name for saved in found])}. To start "
        f"the run again, move them away. The newest: {faults[0]}"
    )


def _all_blame_the_checkpoint(error: Exception, collective: bool) -> bool:
    """A rank that was only told of another's failure has a plain CheckpointError, and no opinion."""
    opinion = None if type(error) is CheckpointError else _is_damage(error)
    ranks = RankGroup(collective)
    with ranks.all_or_none():
        return bool(ranks.broadcast(set(ranks.gather(opinion)) - {None} == {True}))


def _is_damage(error: Exception) -> bool:
    """Going back a checkpoint loses work. It is no answer to a wrong model, a refused read or too old a release."""
    is_of_its_bytes = isinstance(error, DamagedError | UnreadableError) and not isinstance(error, TooNewError)
    return is_of_its_bytes and not is_failed_read(error)
