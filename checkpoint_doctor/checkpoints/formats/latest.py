"""The checkpoint in a folder that a run should continue from."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ...base.collector import collector_paused
from ...base.errors import (
    CheckpointError,
    DamagedError,
    StorageError,
    TooNewError,
    UnreadableError,
    UsageError,
    is_failed_read,
)
from ...base.host import distributed_rank
from ...base.text import listing
from ...base.warn import warn
from ..index import Index
from ..pending_save import report_failed_save, wait_for_pending_save
from ..storage import entries
from ..storage.fetched import threads_for
from ..storage.paths import PathLike, as_url, for_caller, is_remote, join, location, split
from ..storage.remote.driver import Driver
from ..threads import in_parallel
from .layouts import deepspeed
from .layouts.folders import checkpoints_in
from .names import FINISHED_MARK, RESUMABLE_NAME, UNFINISHED_NAME, Saved
from .reader import read_index
from .readers.distributed_folder import METADATA_NAME
from .readers.folder_files import StoredFolder, natural_order
from .scalars import Number, RecordedProgress, Scalars, read_progress
from .verify import verify_data

_NUMBER = re.compile(r"\d+\.\d+|\d+")


@dataclass(eq=False)
class _Candidate:
    path: str
    written_at_ns: int
    progress: RecordedProgress = field(default_factory=RecordedProgress)
    has_optimizer: bool = False
    # Why it cannot be used, as a sentence that starts with its path.
    fault: str | None = None
    # Set where the fault is the reader's or the disk's, so that the checkpoint may well be whole.
    obstacle: type[CheckpointError] | None = None
    name: str = field(init=False)
    # Its name with the numbers blanked, and the whole numbers among them. A decimal is a score, and no count.
    pattern: str = field(init=False)
    numbers: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.name = split(self.path)[1]
        self.pattern = _NUMBER.sub("#", self.name)
        self.numbers = tuple(int(number) for number in _NUMBER.findall(self.name) if "." not in number)


def latest_checkpoint(folder: PathLike, *, verify: bool = False) -> Path | str | None:
    """Find the whole checkpoint that is furthest into the run.

    Checkpoints are compared by the step that they record, else by the number in names of one pattern, else by the
    time they were written. One with optimizer state is preferred to any of weights only. DeepSpeed's file `latest`
    is followed. One that a Checkpointer named as non-finite is never chosen. It warns when it passes over a later
    checkpoint that is damaged, and when step and time disagree. It first waits for this process's background save.

    Args:
        folder: The folder that directly holds the checkpoints, as a path or a URL. It need not exist yet.
        verify: Also read the chosen checkpoint's data. It is passed over if it does not match its checksums, or if
            its weights or optimizer state hold NaN or Inf.

    Returns:
        The checkpoint's Path, or for a URL its URL as text. None where the folder holds no checkpoint.

    Raises:
        CheckpointError: The folder has checkpoints but none is usable, or one that may be the latest is too new for
            this release or cannot be read. Also where `folder` is a file or cannot be listed, and for a URL any
            request that fails or is refused.
    """
    root = location(folder)
    if (url := as_url(root)) and url.is_http:
        raise UsageError(f"{root} cannot be listed, as HTTP has no folders. Give safe_resume the URL of one file.")
    wait_for_pending_save()
    report_failed_save()
    if (listed := _listed(root)) is None:
        return None
    with collector_paused():
        chosen, messages = _choose(listed, verify)
    for message in messages:
        warn(message)
    return None if chosen is None else for_caller(chosen)


def _listed(root: str) -> StoredFolder | None:
    """None only where the folder is known not to exist. os.path.exists is also false for a disk that fails."""
    is_a_file = UsageError(f"{root} is a file. Give latest_checkpoint the folder that holds the checkpoints.")
    if url := as_url(root):
        if not entries.exists(root):
            _check_repository(Driver(url))
            return None
        if not entries.is_folder(root):
            raise is_a_file
    try:
        return StoredFolder(root)
    except FileNotFoundError:
        if entries.is_link(root):
            raise UnreadableError(f"{root} is a link to a folder that is gone. Check that it is mounted.") from None
        return None
    except NotADirectoryError:
        raise is_a_file from None
    except OSError as error:
        raise UnreadableError(f"{root} cannot be listed ({error.strerror}). Check its permissions.") from None


def _check_repository(driver: Driver) -> None:
    """The Hub answers alike for a missing folder and for a repository that is misspelt or private."""
    if driver.is_of("huggingface_hub"):
        try:
            driver.call(lambda: driver.fs.resolve_path(driver.path))
        except FileNotFoundError:
            raise driver.failed(
                "there is no such repository or revision, or it is private", "Check its name and the token."
            ) from None


def _choose(folder: StoredFolder, verify: bool) -> tuple[str | None, list[str]]:
    """The path, and what to warn of."""
    names = _candidate_names(folder)
    messages = []
    tag = deepspeed.latest_name(folder)
    if tag and (tag in names or any(name.startswith("global_step") for name in names)):
        named = _examine(_inside(folder, tag)) if tag in folder.names else None
        if named and verify and not named.fault:
            _check_data(named)
        if named and not named.fault:
            return named.path, []
        if named and named.obstacle:
            return _not_passed_over(named)
        names.discard(tag)
        fault = named.fault if named else f"{tag}: the file `latest` names it, but there is no such checkpoint."
        messages.append(f"Passing over {fault}")

    examined = in_parallel(_examine, [_inside(folder, name) for name in names], threads_for(folder.path))
    newest_first = sorted(
        filter(None, examined), key=lambda item: (item.written_at_ns, natural_order(item.name)), reverse=True
    )
    while (chosen := _best(newest_first)) and verify:
        _check_data(chosen)
        if not chosen.fault:
            break
    for item in newest_first:
        if item.obstacle and (chosen is None or _may_be_later(item, chosen)):
            return _not_passed_over(item)
    if chosen:
        return chosen.path, messages + _warnings(chosen, newest_first)
    if faults := messages + [str(item.fault) for item in newest_first]:
        raise DamagedError(
            f"{folder.path} has checkpoints, but none can be used. To start the run again, move them away. "
            + " ".join(faults[:3])
        )
    return None, []


def _candidate_names(folder: StoredFolder) -> set[str]:
    """Those that are checkpoints by content, and those that are named like one and may be damaged or unreadable."""
    known = checkpoints_in(folder)
    patterns = {_NUMBER.sub("#", name) for name in known}
    names = [
        name
        for name in folder.names
        if RESUMABLE_NAME.fullmatch(name) or name.endswith(".safetensors") or _NUMBER.sub("#", name) in patterns
    ]
    return {name for name in names if not _is_unfinished(folder, name)}


def _is_unfinished(folder: StoredFolder, name: str) -> bool:
    """A Checkpointer's sharded save is committed by its metadata, and then marked in case a copy loses that."""
    if Saved.named(name) and (inside := folder.subfolder(name)):
        return not {METADATA_NAME, FINISHED_MARK} & set(inside.names)
    return bool(UNFINISHED_NAME.fullmatch(name))


def _not_passed_over(item: _Candidate) -> tuple[str, list[str]]:
    """Going back would lose work that is still there, and on one rank alone it would split the job."""
    assert item.obstacle is not None
    message = f"{item.fault} It may be the latest checkpoint, so it is not passed over. To go back, move it away."
    if item.obstacle is TooNewError or not distributed_rank():
        raise item.obstacle(message)
    # The other ranks may have read it, and would wait for this one. safe_resume tries again, and raises on all.
    return item.path, [message]


def _inside(folder: StoredFolder, name: str) -> str:
    path = join(folder.path, name)
    return path if is_remote(path) else str(Path(path))


def _examine(path: str) -> _Candidate | None:
    """None for a whole file that is no checkpoint of a model, such as saved predictions."""
    candidate = _Candidate(path, entries.written_at_ns(path))
    try:
        index = read_index(path)
        candidate.progress = read_progress(index, Scalars())
    except (CheckpointError, OSError) as error:
        _note_error(candidate, error)
        return candidate
    if index.damage:
        candidate.fault = f"{path}: {index.damage[0].message}."
    elif (saved := Saved.named(candidate.name)) and not saved.is_finite:
        candidate.fault = f"{path}: the Checkpointer that saved it found NaN or Inf in it."
    elif index.format == "transformers-trainer" and "trainer_state" not in index.root:
        candidate.fault = f"{path}: it has no trainer_state.json, which the Trainer writes last."
    elif not index.header and not index.with_role("model", "ema"):
        return None
    candidate.has_optimizer = bool(index.with_role("optimizer"))
    return candidate


def _check_data(candidate: _Candidate) -> None:
    path = candidate.path
    try:
        index = read_index(path)
        checked = verify_data(index)
    except (CheckpointError, OSError) as error:
        _note_error(candidate, error)
        return
    if checked.corrupt:
        candidate.fault = f"{path}: {checked.corrupt[0]} does not match its checksum."
    elif names := [name for name in checked.with_nan + checked.trained_with_inf if _is_trained(index, name)]:
        candidate.fault = f"{path}: it has non-finite values (NaN or Inf) in {listing(names, 3)}."


def _note_error(candidate: _Candidate, error: CheckpointError | OSError) -> None:
    if isinstance(error, StorageError):
        raise error
    if isinstance(error, OSError):
        candidate.fault = f"{candidate.path}: it cannot be read ({error.strerror})."
    else:
        candidate.fault = f"{candidate.path}: {str(error).removeprefix(f'{candidate.path}: ')}"
    if isinstance(error, TooNewError):
        candidate.obstacle = TooNewError
    elif is_failed_read(error):
        candidate.obstacle = UnreadableError


def _is_trained(index: Index, name: str) -> bool:
    """A NaN elsewhere, as in a saved score, does not stop a run from continuing."""
    keys = [section.key for section in index.with_role("model", "ema", "optimizer")]
    return any(not key or name.startswith(f"{key}.") for key in keys)


def _best(newest_first: list[_Candidate]) -> _Candidate | None:
    """The newest usable one that no other is known to be ahead of."""
    usable = [item for item in newest_first if not item.fault]
    rivals = [item for item in usable if item.has_optimizer] or usable
    # Names and recorded steps can contradict each other in a circle. Time then decides.
    furthest = next((item for item in rivals if not any(_is_ahead(other, item) for other in rivals)), None)
    return furthest or next(iter(rivals), None)


def _is_ahead(one: _Candidate, other: _Candidate) -> bool:
    """By the first measure that both have, and in which they differ."""
    pairs: list[tuple[Number | None, Number | None]] = [
        (one.progress.run_step, other.progress.run_step),
        (one.progress.epoch, other.progress.epoch),
        (one.progress.step, other.progress.step),
        (one.progress.optimizer_step, other.progress.optimizer_step),
    ]
    for mine, theirs in pairs:
        if mine is not None and theirs is not None and mine != theirs:
            return mine > theirs
    return one.pattern == other.pattern and one.numbers > other.numbers


def _may_be_later(unusable: _Candidate, chosen: _Candidate) -> bool:
    if unusable.obstacle and not unusable.written_at_ns:
        # A disk that fails may give no time either.
        return not _is_ahead(chosen, unusable)
    return unusable.written_at_ns >= chosen.written_at_ns or _is_ahead(unusable, chosen)


def _warnings(chosen: _Candidate, newest_first: list[_Candidate]) -> list[str]:
    messages, newer_but_behind = [], []
    for item in newest_first:
        is_newer = item.written_at_ns > chosen.written_at_ns
        if item.fault:
            if _may_be_later(item, chosen):
                messages.append(f"Passing over {item.fault}")
        elif item.has_optimizer == chosen.has_optimizer:
            if is_newer:
                newer_but_behind.append(item.name)
        elif _is_ahead(item, chosen):
            messages.append(
                f"Passing over {item.path}: it is further into the run than {chosen.name}, but holds weights "
                "only, so it cannot continue the run."
            )
    if newer_but_behind:
        messages.append(
            f"Step and time disagree: {chosen.path} is the furthest into the run and was chosen, but "
            f"{listing(newer_but_behind, 3)} was written later. That is harmless after a copy. If the run was started "
            "again in this folder, move the old run's checkpoints away."
        )
    return messages
