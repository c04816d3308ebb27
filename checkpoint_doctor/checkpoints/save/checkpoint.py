"""save_checkpoint, in four stages: collect this rank's state, agree with the other ranks, write, and commit.

Only the first touches live objects, and only it can run a collective. In the background, the other three work on a
copy of what it collected.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import IO, Any, Literal, Protocol, overload

import torch

from ...base.errors import CheckpointError, UsageError
from ...base.warn import warn
from .. import pending_save
from ..index import Role
from ..live.ranks import RankGroup
from ..live.targets import Target, cuda_device, targets_of
from ..storage.paths import PathLike
from .agree import agree
from .collect import RankState, check_names, collect
from .concurrent_updates import ConcurrentUpdateCheck
from .contents import assemble
from .destination import Place, choose_destination, place_of
from .snapshot import Snapshot, release_kept_memory
from .zip_writer import Writing, write_values

# Each one competes with training for a core and for the GIL. More hardly make the disk faster.
_BACKGROUND_THREADS = 2


@overload
def save_checkpoint(
    path: PathLike | IO[bytes],
    model: torch.nn.Module | None = None,
    optimizer: object = None,
    *,
    scheduler: object = None,
    scaler: object = None,
    others: dict[str, Any] | None = None,
    extras: dict[str, Any] | None = None,
    collective: bool = True,
    background: Literal[True],
) -> Future[None]: ...


@overload
def save_checkpoint(
    path: PathLike | IO[bytes],
    model: torch.nn.Module | None = None,
    optimizer: object = None,
    *,
    scheduler: object = None,
    scaler: object = None,
    others: dict[str, Any] | None = None,
    extras: dict[str, Any] | None = None,
    collective: bool = True,
    background: bool = False,
) -> Future[None] | None: ...


def save_checkpoint(
    path: PathLike | IO[bytes],
    model: torch.nn.Module | None = None,
    optimizer: object = None,
    *,
    scheduler: object = None,
    scaler: object = None,
    others: dict[str, Any] | None = None,
    extras: dict[str, Any] | None = None,
    collective: bool = True,
    background: bool = False,
) -> Future[None] | None:
    """Save the given objects, `extras` and the RNG state to a file that torch.load(weights_only=True) opens.

    What is at `path` is replaced only once the new checkpoint is whole and on disk. A save first waits for the one
    that is still being written in the background, if there is one.

    Under torch.distributed the ranks compare their state. What they have alike is saved once, and each keeps its own
    of the rest. Weights or optimizer state that are sharded, or that differ by rank, make the checkpoint a folder,
    which must be on a filesystem or at a URL that all ranks share.

    Args:
        path: Where to save: a path, a URL such as "s3://bucket/last.pt", or a binary file that is open for writing.
            Missing parent folders are made. An open file is written from where it stands, and is left open.
        model: The module whose weights and buffers to save.
        optimizer: An optimizer, or a list of them.
        scheduler: A learning-rate scheduler, or a list of them.
        scaler: A GradScaler.
        others: Other objects that have `state_dict` and `load_state_dict`, by name, such as `{"ema": ema}`.
        extras: Plain values by name, such as `{"epoch": 3}`. safe_resume gives them back in its result's `extras`.
        collective: Whether every rank makes this call. Pass False for a call under `if rank == 0:`, which saves that
            rank's state alone and compares nothing.
        background: Return as soon as the state has been copied to host memory, and write it on another thread. Where
            the host has no room for the copy, it warns and saves before it returns.

    Returns:
        With `background=True`, a Future that is done once the checkpoint is on disk. Otherwise None.

    Raises:
        CheckpointError: On every rank, if the save failed on any. An earlier checkpoint at `path` is still whole. A
            failure in the background is raised by the Future, and again by the next save, once that is written.
    """
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    return save(Request(path, objects, others, extras, collective, background))  # type: ignore[arg-type]


class EarlierState(Protocol):
    """The state of a moment that has passed, which can be saved for as long as `check` does not raise."""

    def collect(self, ranks: RankGroup) -> RankState: ...

    def check(self) -> None: ...


@dataclass
class Request:
    path: PathLike | IO[bytes]
    objects: dict[Role, object]
    others: dict[str, Any] | None
    extras: dict[str, Any] | None
    collective: bool
    background: bool
    # More entries for the checkpoint's header.
    header: dict[str, object] = field(default_factory=dict)
    # Called on every rank with the state that is about to be written. It returns the path to use in place of `path`.
    choose_path: Callable[[RankState, RankGroup, Writing], str] | None = None
    # Called on the rank that commits, once the checkpoint is durable.
    committed: Callable[[], None] = lambda: None
    # Whether the caller reports a failure in the background, so that the next save need not.
    has_owner: bool = False
    # Saved in place of the present state, and in the foreground.
    earlier: EarlierState | None = None


def save(request: Request) -> Future[None] | None:
    with pending_save.turn_to_save() as interrupts_a_save:
        failure = pending_save.take_failure()
        try:
            future, failure_on_any_rank = _save(request, interrupts_a_save, str(failure or ""))
        except BaseException:
            if failure is not None:
                warn(str(failure))
            raise
    if failure_on_any_rank:
        raise CheckpointError(f"{failure_on_any_rank} This save was written.") from failure and failure.__cause__
    return future


def _save(request: Request, interrupts_a_save: bool, failure: str) -> tuple[Future[None] | None, str]:
    """After a failure it saves in the foreground, since the caller is about to get an error."""
    ranks = RankGroup(request.collective)
    if interrupts_a_save and ranks.together:
        raise UsageError("This save interrupted another, which the other ranks are still in. Nothing was written.")
    with ranks.all_or_none():
        place = place_of(request.path)
        targets = targets_of(request.objects, request.others)
        check_names(targets, request.extras)
        source = request.earlier or ConcurrentUpdateCheck(targets)
        # The ranks meet here. A state_dict() may be a collective, as FSDP1's is, and would wait for a failed rank.
        failure = ranks.first(failure)
        is_copy = False
        if not isinstance(source, ConcurrentUpdateCheck):
            own = source.collect(ranks)
        elif request.background and not failure and not interrupts_a_save and not pending_save.is_exiting():
            own, is_copy = _collect_a_copy(request, targets, ranks, source)
        else:
            own = collect(targets, request.extras or {}, ranks)
            source.collected()
        if not is_copy:
            _finish(request, place, own, ranks, Writing(check=source.check))
            return pending_save.finished() if request.background else None, failure

    def finish_in_background() -> None:
        with ranks.all_or_none():
            _finish(request, place, own, ranks, Writing(_BACKGROUND_THREADS))

    return pending_save.start(finish_in_background, place if isinstance(place, str) else None, request.has_owner), ""


def _collect_a_copy(
    request: Request, targets: list[Target], ranks: RankGroup, stillness: ConcurrentUpdateCheck
) -> tuple[RankState, bool]:
    """The state, and whether it is a copy. It is the live state where there is no room for one."""
    with Snapshot(cuda_device(targets)) as snapshot:
        own = collect(targets, request.extras or {}, ranks, snapshot.begin)
        stillness.collected()
        reason = snapshot.make_room(ranks)
        if reason is None:
            own = snapshot.of(own)
    if reason is None:
        stillness.check()
        return own, True
    release_kept_memory()
    warn(f"Saving in the foreground, since there is no room for a copy of the state: {reason}.")
    return own, False


def _finish(request: Request, place: Place, own: RankState, ranks: RankGroup, writing: Writing) -> None:
    if request.choose_path is not None:
        place = request.choose_path(own, ranks, writing)
    agreement = agree(own, ranks)
    destination = choose_destination(place, own, agreement, ranks)
    if ranks.together:
        # A rank that writes no file has no later chance.
        writing.check()
    contents = assemble(own, agreement, ranks, request.header)
    if destination is not None:
        # Importing torch.distributed.checkpoint takes a second.
        from .sharded import save_folder

        save_folder(destination, contents, ranks, writing)
    elif ranks.writes:
        write_values(place, [contents.unsharded], writing)
    if ranks.writes:
        request.committed()
