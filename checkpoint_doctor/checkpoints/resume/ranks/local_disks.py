"""Tells a checkpoint that is spread over the nodes' own disks from one that is damaged."""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from ....base.errors import DamagedError, StorageError, UnreadableError
from ....base.text import counted
from ...live.ranks import RankGroup
from ...storage.paths import is_remote, location

SHARE_THE_FILES = (
    "The nodes seem to have disks of their own. Save to a filesystem that all of them share, or to a URL. To use what "
    "is saved, copy every node's files to each of the others."
)


@contextmanager
def explaining_local_disks(path: object, ranks: RankGroup) -> Iterator[None]:
    """Every rank enters it. Ranks may rightly see different files, so that is only raised if reading them fails."""
    difference = _difference(path, ranks) if ranks.together else ""
    try:
        yield
    except (DamagedError, UnreadableError) as error:
        if difference:
            raise StorageError(f"{difference} {SHARE_THE_FILES}") from error
        raise


def _difference(path: object, ranks: RankGroup) -> str:
    place = location(path) if isinstance(path, str | os.PathLike) else ""
    own = [place, socket.gethostname(), *_seen_at(place)] if place and not is_remote(place) else ["", "", "", ""]
    first_with: dict[str, tuple[str, str]] = {}
    difference = ""
    for rank, (given, host, seen, digest) in enumerate(ranks.gather(own)):
        words = f"rank {rank} on {host} sees {seen}"
        first_words, first_digest = first_with.setdefault(given, (words, digest))
        if digest != first_digest and not difference:
            difference = f"The ranks do not see the same files at {given}: {first_words}, and {words}."
    return str(ranks.broadcast(difference))


def _seen_at(place: str) -> tuple[str, str]:
    """In words, and as a digest of the names. A read that fails in another way is left to the reader."""
    if not os.path.exists(place):
        return "nothing", ""
    if not os.path.isdir(place) or not os.access(place, os.R_OK):
        return "a file", "file"
    names = sorted(os.listdir(place))
    return f"a folder of {counted(len(names), 'file')}", hashlib.sha256(ascii(names).encode()).hexdigest()
