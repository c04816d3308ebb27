"""The last two stages of a save into a folder: every rank writes its own file, and rank 0 commits them.

Each save writes its data into a new subfolder, and becomes the checkpoint when `.metadata` is replaced. That one
rename is atomic on every filesystem, which swapping two folders is not.
"""

import contextlib
import json
import os
import pickle
from dataclasses import asdict
from typing import IO

from ..core.errors import CheckpointError
from ..core.index import HEADER_KEY
from ..core.text import listing
from ..formats.readers.distributed_folder import METADATA_NAME
from ..live.ranks import RankGroup
from ..storage import entries
from ..storage.atomic import not_saved, replace_file, sync_folder
from ..storage.paths import is_remote, join
from .archive.writer import Writing
from .contents import Contents
from .destination import GENERATION, Destination
from .readable import refuse_unreadable
from .shard_files import Written, data_file_name, describe, write_items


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
    reports = ranks.gather(json.dumps([asdict(item) for item in written]).encode())
    return [[Written(**item) for item in json.loads(report)] for report in reports]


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
        if not is_remote(destination.folder):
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
