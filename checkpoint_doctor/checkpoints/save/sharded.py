"""The last two stages of a save into a folder: every rank writes its own file, and rank 0 commits them.

Each save writes its data into a new subfolder, and becomes the checkpoint when `.metadata` is replaced. That one
rename is atomic on every filesystem, which swapping two folders is not.

They are written here because torch's own writer uses collectives, and turns Ctrl-C into an error of its own.
"""

import contextlib
import os
import pickle
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from ...base.dtypes import dtype_text
from ...base.errors import CheckpointError, UsageError
from ...base.mounts import may_be_bucket
from ...base.text import listing
from ..formats.readers.distributed_folder import METADATA_NAME
from ..index import HEADER_KEY, KeyPath, dotted
from ..live.ranks import RankGroup
from ..live.torch_internals import dense_copy_on_host, is_dtensor, own_shard
from ..storage import entries
from ..storage.atomic import not_saved, replace_file, sync_folder
from ..storage.paths import is_remote, join
from ..tensors.reading import run_of
from .contents import Contents
from .destination import GENERATION, Destination
from .pickling import Alone
from .zip_writer import Writing, refuse_unreadable, write_values


@dataclass
class Written:
    """One item of a rank's file. It goes to rank 0 as JSON."""

    path: list[str | int]
    start: int
    nbytes: int
    # For a tensor: its dtype and its whole shape.
    dtype: str | None = None
    shape: list[int] | None = None
    # For the part of a tensor that this item holds: where it starts, and its shape. None where it holds no part.
    chunk: tuple[list[int], list[int]] | None = None


def data_file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def write_items(path: str, items: dict[KeyPath, Any], writing: Writing) -> list[Written]:
    """Write one rank's file. Each item is a torch.save zip of its own."""
    written = []
    # The items that have something to write, and that.
    filled: list[tuple[Written, object]] = []
    for key_path, value in items.items():
        item = Written(list(key_path), 0, 0)
        written.append(item)
        if not _is_dense(value):
            filled.append((item, value))
            continue
        item.dtype, item.shape = dtype_text(value.dtype), list(value.shape)
        if shard := own_shard(value) if is_dtensor(value) else (value.detach(), (0,) * value.dim()):
            local, offsets = shard
            item.chunk = list(offsets), list(local.shape)
            filled.append((item, _alone(local)))
    at = 0
    for (item, _), nbytes in zip(filled, write_values(path, [value for _, value in filled], writing), strict=True):
        item.start, item.nbytes = at, nbytes
        at += nbytes
    return written


def _is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not value.is_quantized and not value.is_meta


def _alone(tensor: torch.Tensor) -> Alone:
    """An ordinary tensor is streamed from where it is, unless most of what lies between its values is another's."""
    is_ordinary = type(tensor) is torch.Tensor and not tensor.is_conj() and not tensor.is_neg()
    if is_ordinary and tensor.device.type in ("cpu", "cuda") and run_of(tensor).nbytes <= 2 * tensor.nbytes:
        return Alone(tensor)
    return Alone(dense_copy_on_host(tensor))


def describe(written_by_rank: list[list[Written]], subfolder: str) -> metadata.Metadata:
    """The contents of `.metadata`, for data files that lie in `subfolder`."""
    entries: dict[str, Any] = {}
    paths: dict[str, KeyPath] = {}
    places = {}
    for rank, written in enumerate(written_by_rank):
        for item in written:
            path = tuple(item.path)
            name = dotted(path)
            if paths.setdefault(name, path) != path:
                raise UsageError(f"Two entries would both be saved as {name!r}. Rename one. Nothing was written.")
            place = filesystem._StorageInfo(f"{subfolder}/{data_file_name(rank)}", item.start, item.nbytes)
            if item.dtype is None or item.shape is None:
                entries[name] = metadata.BytesStorageMetadata()
                places[metadata.MetadataIndex(name)] = place
                continue
            if name not in entries:
                properties = metadata.TensorProperties(dtype=getattr(torch, item.dtype))
                entries[name] = metadata.TensorStorageMetadata(properties, torch.Size(item.shape), [])
            if item.chunk is not None:
                offsets, shape = map(torch.Size, item.chunk)
                places[metadata.MetadataIndex(name, offsets, len(entries[name].chunks))] = place
                entries[name].chunks.append(metadata.ChunkStorageMetadata(offsets, shape))
    described = metadata.Metadata(entries, planner_data=paths, storage_data=places)
    if hasattr(filesystem, "CURRENT_DCP_VERSION"):
        described.version = filesystem.CURRENT_DCP_VERSION
    return described


def save_folder(destination: Destination, contents: Contents, ranks: RankGroup, writing: Writing) -> None:
    try:
        with ranks.all_or_none():
            written = _write(destination, contents, ranks, writing)
            if ranks.writes:
                _check_all_are_there(destination, written)
                metadata = pickle.dumps(describe(written, destination.generation))
                refuse_unreadable(destination.path, metadata)
    except BaseException:
        _discard(destination)
        raise
    # A rank that has discarded the data never comes here, so nothing is committed without it.
    ranks.meet()
    if ranks.writes:
        _commit(destination, metadata)


def _write(destination: Destination, contents: Contents, ranks: RankGroup, writing: Writing) -> list[list[Written]]:
    """Write this rank's file. Rank 0 learns what is in every rank's."""
    items = dict(contents.items)
    if ranks.writes:
        # In a tuple, which torch's own tools leave in one piece.
        items[(HEADER_KEY,)] = (contents.unsharded,)
    path = join(destination.data_folder, data_file_name(ranks.rank))
    written = write_items(path, items, writing) if items else []
    return [[Written(**item) for item in report] for report in ranks.gather(written)]


def _check_all_are_there(destination: Destination, written_by_rank: list[list[Written]]) -> None:
    absent = []
    for rank, written in enumerate(written_by_rank):
        path = join(destination.data_folder, data_file_name(rank))
        if written and entries.file_size(path) != sum(item.nbytes for item in written):
            absent.append(str(rank))
    if absent:
        raise CheckpointError(
            f"{destination.path} could not be saved: rank 0 cannot see the shards of rank {listing(absent)}. Give "
            "every rank the same path, on a filesystem that they all share. Any earlier checkpoint there is still "
            "whole."
        )


def _discard(destination: Destination) -> None:
    with contextlib.suppress(OSError, CheckpointError):
        entries.remove(destination.data_folder)
        entries.remove_if_empty(destination.folder)


def _commit(destination: Destination, metadata: bytes) -> None:
    def write(file: IO[bytes]) -> None:
        file.write(metadata)

    sync_folder(destination.data_folder)
    try:
        replace_file(join(destination.folder, METADATA_NAME), write)
    except CheckpointError:
        # A store may have taken the file, and only its answer was lost. The data is then the checkpoint's.
        if not is_remote(destination.folder) and not may_be_bucket(destination.folder):
            _discard(destination)
        raise
    # The checkpoint is whole. What cannot be removed now is removed by the next save.
    with contextlib.suppress(OSError, CheckpointError):
        for name in entries.names_in(destination.folder):
            if GENERATION.fullmatch(name) and name != destination.generation:
                entries.remove(join(destination.folder, name))
    if destination.replaces_file:
        _put_in_place_of_file(destination)


def _put_in_place_of_file(destination: Destination) -> None:
    """No rename puts a folder over a file. In between, the file has a name that latest_checkpoint finds."""
    path = os.path.realpath(destination.path)
    aside = f"{path}.before-{destination.generation}"
    try:
        os.rename(path, aside)
        os.rename(destination.folder, path)
        sync_folder(os.path.dirname(path))
        os.unlink(aside)
    except OSError as error:
        raise not_saved(destination.path, error) from error
    finally:
        if not os.path.exists(path):
            os.rename(aside, path)
