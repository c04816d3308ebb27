"""save_checkpoint. The stages of a save are in stages.py."""

from concurrent.futures import Future
from typing import IO, Any, Literal, overload

import torch

from ..storage.paths import PathLike
from .stages import Request, save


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
