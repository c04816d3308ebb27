"""A remote checkpoint on the local disk, for what reads it many times or with torch.load."""

import os
from collections.abc import Iterator

from ...base.errors import CheckpointError
from ...base.memory import CHUNK_BYTES
from ...base.text import MIB
from ..index import Index, Source
from ..storage import entries
from ..storage.fetched import PARALLEL_REQUESTS
from ..storage.file_bytes import opened, read_at, source_of
from ..storage.paths import SCRATCH_VARIABLE, PathLike, as_url, join, location, split
from ..threads import share
from .reader import read_whole_index
from .readers.folder_files import checked_name

# Files up to this size are copied even if they hold no tensors, since they tell what kind of folder it is.
_COMPANION_BYTES = MIB


def local_copy(checkpoint: PathLike, scratch: str) -> str:
    """The local path of a whole checkpoint. One at a URL is first downloaded into the folder `scratch`.

    Of a folder, only the checkpoint's own files are downloaded, and not the others that may lie beside them.
    """
    index = read_whole_index(checkpoint)
    url = as_url(index.path)
    if url is None:
        return index.path
    top, files = _files_of(index, url)
    folder = os.path.join(scratch, "downloaded")
    try:
        for source in files:
            _download(source, os.path.join(folder, *_names_below(top, source.path)))
    except OSError as error:
        raise CheckpointError(
            f"{location(checkpoint)} could not be copied to {scratch} ({error.strerror}). Set {SCRATCH_VARIABLE} to "
            "a folder with room."
        ) from None
    return os.path.join(folder, *_names_below(top, url))


def _files_of(index: Index, url: str) -> tuple[str, list[Source]]:
    """The folder that has them all, and the files."""
    files = {source.path: source for source in index.sources}
    if url in files:
        return split(url)[0], list(files.values())
    if not entries.is_folder(url):
        # A shard index, which names all the rest.
        return split(url)[0], [source_of(url), *files.values()]
    for folder in {url, *(split(path)[0] for path in files)}:
        files.update({source.path: source for source in _companions(folder) if source.path not in files})
    return url, list(files.values())


def _companions(folder: str) -> Iterator[Source]:
    for name in entries.names_in(folder):
        path = join(folder, checked_name(name))
        if entries.is_file(path):
            source = source_of(path)
            if source.size <= _COMPANION_BYTES or name.endswith(".json"):
                yield source


def _names_below(top: str, path: str) -> list[str]:
    names: list[str] = []
    while path.rstrip("/") != top.rstrip("/"):
        path, name = split(path)
        names.insert(0, checked_name(name))
    return names


def _download(source: Source, path: str) -> None:
    def copy_part(starts: Iterator[int]) -> None:
        with opened(source) as remote, open(path, "r+b") as local:
            for start in starts:
                local.seek(start)
                local.write(read_at(remote, start, CHUNK_BYTES))

    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "wb").close()
    share(range(0, source.size, CHUNK_BYTES), copy_part, PARALLEL_REQUESTS)
