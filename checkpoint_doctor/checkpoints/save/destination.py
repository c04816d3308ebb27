"""Whether a save writes a file or a folder, and where. Rank 0 decides, by what it finds at the path."""

import io
import os
import re
import secrets
from dataclasses import dataclass
from typing import IO, cast

from ...base.errors import UsageError
from ..live.ranks import RankGroup
from ..storage import entries
from ..storage.atomic import can_rename_in
from ..storage.paths import PathLike, is_remote, join, location, split
from .agree import Agreement
from .collect import RankState

GENERATION = re.compile(r"shards-[0-9a-f]{12}")
# A local path, a URL, or the caller's open file.
Place = str | IO[bytes]


@dataclass(frozen=True)
class Destination:
    """Of a checkpoint that is a folder."""

    path: str
    # The subfolder for this save's data.
    generation: str
    replaces_file: bool

    @property
    def folder(self) -> str:
        """Where the checkpoint is put together: beside the path, for as long as a file is there."""
        if not self.replaces_file:
            return self.path
        parent, name = os.path.split(os.path.realpath(self.path))
        return os.path.join(parent, f".{name}.ckpt-doctor.new")

    @property
    def data_folder(self) -> str:
        return join(self.folder, self.generation)


def place_of(path: PathLike | IO[bytes]) -> Place:
    if isinstance(path, str | os.PathLike) or not callable(getattr(path, "write", None)):
        return fixed_location(cast(PathLike, path))
    if getattr(path, "closed", False):
        raise UsageError("The file to save to is closed. Nothing was written.")
    if isinstance(path, io.TextIOBase) or (isinstance(path, io.IOBase) and not path.writable()):
        raise UsageError('The file to save to must be open for writing bytes, as with "wb". Nothing was written.')
    return path


def fixed_location(path: PathLike) -> str:
    """It names the same place after the script has changed its working folder."""
    name = location(path)
    if is_remote(name) or os.path.isabs(name) or not name:
        return name
    return os.path.join(os.getcwd(), name)


def choose_destination(place: Place, own: RankState, agreement: Agreement, ranks: RankGroup) -> Destination | None:
    """None where the checkpoint is one file."""
    if not isinstance(place, str):
        if agreement.sharded or agreement.own_files:
            raise UsageError(
                "State that is sharded, or that differs by rank, is saved as a folder, which an open file cannot hold. "
                "Give a path or a URL. Nothing was written."
            )
        return None
    chosen = _choose(place, own, agreement, ranks) if ranks.writes else None
    generation, replaces_file = ranks.broadcast(chosen)
    return Destination(place, generation, replaces_file) if generation else None


def _choose(path: str, own: RankState, agreement: Agreement, ranks: RankGroup) -> tuple[str, bool]:
    is_file = entries.is_file(path)
    is_folder = not is_file and entries.is_folder(path)
    if not is_file and not is_folder and not is_remote(path) and entries.exists(path):
        raise UsageError(f"{path} is a device, a pipe or a socket, and saving would replace it. Give a file's path.")
    # Ranks may differ at one save and agree at the next, as under local SGD. The path then stays a folder.
    stays_folder = ranks.together and is_folder and any(map(GENERATION.fullmatch, entries.names_in(path)))
    if not (agreement.sharded or agreement.own_files or stays_folder):
        _check_file_name(path, is_folder)
        return "", False
    if is_file:
        _check_file_may_give_way(path, own)
    return f"shards-{secrets.token_hex(6)}", is_file


def _check_file_name(path: str, is_folder: bool) -> None:
    _, name = split(path)
    if is_folder or not name:
        raise UsageError(f"{path or repr(path)} is a folder. Give the path of the file to write.")
    if name.endswith(".safetensors"):
        raise UsageError(f"{path} would be a torch.save file, which torch.load cannot open under that name. Use .pt.")


def _check_file_may_give_way(path: str, own: RankState) -> None:
    if any(section.has_dtensors for section in own.sections.values()):
        raise UsageError(f"{path} is a file, and a sharded model is saved as a folder. Give another path.")
    if is_remote(path) or not can_rename_in(os.path.dirname(path)):
        raise UsageError(
            f"{path} is a file, and state that differs by rank is saved as a folder. In a bucket, the one cannot "
            "safely take the other's place. Give another name."
        )
    if not os.stat(path).st_mode & 0o222:
        raise UsageError(f"{path} is read-only, and saving would replace it. Give another path, or make it writable.")
