"""A torch.distributed.checkpoint folder: a pickled `.metadata`, and data files that are many small zips end to end."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....base.errors import DamagedError, TruncatedError
from ...index import (
    HEADER_KEY,
    CompoundTensor,
    Damage,
    DenseTensor,
    Index,
    KeyPath,
    SavedTensor,
    refuse_newer_version,
)
from ...keys import OTHER_RANKS_KEY, STORED_RANKS_KEY, WORLD_SIZE
from ...storage.entries import exists, names_in
from ...storage.file_bytes import opened
from ...storage.paths import join, split
from ..pickles.tensor_calls import integer
from ..sections.state_dicts import optimizer_state
from .distributed_metadata import DataFiles, Place, differing, has_gaps, merged, rank_metadata_names, read_entries, text
from .torch_zip import read_torch_zip

METADATA_NAME = ".metadata"
_STATE, _GROUPS = "state.", "param_groups."
_SEARCH_DEPTH = 6


def is_distributed(names: list[str]) -> bool:
    return METADATA_NAME in names or any(name.endswith(".distcp") for name in names)


def read_distributed(folder: str, rank: int | None = None) -> Index:
    """In a folder where each rank has its own metadata, `rank` says whose entries to give."""
    index = Index(folder, "dcp", {}, [], "torch.distributed.checkpoint")
    files = DataFiles(index)
    with _malformed_as_damage():
        by_rank = [read_entries(files, name) for name in _metadata_names(folder)]
        entries = by_rank[0] if len(by_rank) == 1 else merged(by_rank, rank)
        for name, entry in entries.items():
            value = entry.value
            if isinstance(value, CompoundTensor) and entry.path[0] == STORED_RANKS_KEY:
                value.parts["one_ranks_part"] = True
            _insert(files, entry.path, files.read_object(name, value) if isinstance(value, Place) else value)
        if ranks_with_metadata(index) and (gap := next(filter(lambda name: has_gaps(entries[name]), entries), None)):
            missing = f"a part of {gap} is in no file, so a rank's files are missing, perhaps on its node's own disk"
            index.damage.append(Damage("truncated", missing))
        # save_checkpoint stores all that is not sharded as one leaf.
        match index.root.get(HEADER_KEY):
            case (dict() as unsharded,):
                index.root.update(unsharded)
                # Before its layout is judged, since one that this release does not know would look damaged.
                refuse_newer_version(index)
                _lift_first_rank(index)
            case _:
                paths = [entry.path for entry in entries.values()]
                _restore_numbered_state(index.root, paths)
                index.root = unflatten_optimizers(index.root, paths)
    return index


def ranks_with_metadata(index: Index) -> int:
    """How many ranks wrote a metadata file of their own. Zero for a folder that has one for all, and for a file."""
    names = [split(source.path)[1] for source in index.sources] if index.format == "dcp" else []
    return sum(name.endswith(METADATA_NAME) and name != METADATA_NAME for name in names)


def paths_that_differ_by_rank(folder: str) -> list[KeyPath]:
    """For a whole folder where each rank has its own metadata."""
    files = DataFiles(Index(folder, "dcp", {}, []))
    with _malformed_as_damage():
        return [entry.path for entry in differing([read_entries(files, name) for name in _metadata_names(folder)])]


def unpack(chunk: DenseTensor) -> DenseTensor:
    """A chunk as a view of its bytes. Its zip is opened only now, so a rank never touches another's shards."""
    storage = chunk.storage
    if storage is None or storage.encoding != "archive" or storage.offset is None:
        return chunk
    with opened(storage.source) as file:
        inner = read_torch_zip(file, storage.source, storage.offset, storage.offset + storage.encoded_bytes)
    tensor = inner.root
    if (
        inner.damage
        or not isinstance(tensor, DenseTensor)
        or (tensor.shape, tensor.dtype) != (chunk.shape, chunk.dtype)
    ):
        raise DamagedError(f"a chunk of {storage.key} in {storage.source.path} is not what {METADATA_NAME} describes")
    return tensor


def _metadata_names(folder: str) -> list[str]:
    if exists(join(folder, METADATA_NAME)):
        return [METADATA_NAME]
    if names := rank_metadata_names(names_in(folder)):
        return names
    raise TruncatedError(
        f"it has .distcp files but no {METADATA_NAME}, a hidden file that is written last, and only on rank 0's node"
    )


@contextmanager
def _malformed_as_damage() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError):
        raise DamagedError(f"its {METADATA_NAME} is malformed") from None


def _insert(files: DataFiles, path: tuple[Any, ...], value: object) -> None:
    """Undo the flattening: text in a path is a dict's key, and a number is a list's position."""
    node = files.index.root
    for key, following in zip(path, [*path[1:], None], strict=True):
        child = value
        if following is not None:
            child = {} if isinstance(following, str) else []
        if isinstance(node, list):
            files.count(max(0, integer(key) - len(node)))
            node.extend([None] * (key + 1 - len(node)))
            if node[key] is None:
                node[key] = child
        else:
            node.setdefault(text(key), child)
        node = node[key]


def _restore_numbered_state(root: dict[str, Any], paths: list[KeyPath]) -> None:
    """Flattening makes every key text. In a plain `optimizer.state_dict()` the state's keys must be numbers again."""
    for parent in {path[:-3] for path in paths if path[-3:-2] == ("param_groups",) and path[-1] == "params"}:
        node = functools.reduce(operator.getitem, parent, root)
        if (optimizer := optimizer_state(node)) and isinstance(node.get("state"), dict):
            ids = {str(saved_id): saved_id for group in optimizer["param_groups"] for saved_id in group["params"]}
            node["state"] = {ids.get(key, key): entry for key, entry in node["state"].items()}


def _lift_first_rank(index: Index) -> None:
    """Of sections that each rank wrote for itself, rank 0's take the usual places, and the rest become one section."""
    if index.damage or STORED_RANKS_KEY not in index.root or index.header.get("format_version", 1) < 2:
        return
    by_rank = index.root.pop(STORED_RANKS_KEY)
    if len(by_rank) != index.header[WORLD_SIZE]:
        raise ValueError("a rank is missing")
    first = by_rank.pop("0")
    del first[HEADER_KEY]
    roles = index.header["sections"]
    tree = index.root | first
    index.root = {key: tree[key] for key in roles if key in tree} | tree | {OTHER_RANKS_KEY: by_rank}
    roles[OTHER_RANKS_KEY] = "other"


class FlatOptimizer(dict[str, Any]):
    """The ordinary state dict that a flat one stands for.

    A flat one has the keys `state.<parameter>.<name>` and `param_groups.<parameter>.<setting>`, all in one dict.
    The file does not say where one group ends, so neighbours that have the same settings are taken to be one group.
    """

    def __init__(self, flat: dict[str, Any]) -> None:
        self.flat = flat
        # Each parameter's settings, by its name.
        self.settings: dict[str, dict[str, Any]] = {}
        for key, value in flat.items():
            if key.startswith(_GROUPS):
                name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
                self.settings.setdefault(name, {})[setting] = value
        groups: list[dict[str, Any]] = []
        for name, settings in self.settings.items():
            if not groups or not same_settings(self.settings[groups[-1]["params"][0]], settings):
                groups.append({**settings, "params": []})
            groups[-1]["params"].append(name)
        super().__init__(state=self._state(), param_groups=groups)

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, value in self.flat.items():
            if not key.startswith(_STATE):
                continue
            parts = key.removeprefix(_STATE).split(".")
            # What follows the parameter's name is a path, since an entry may hold dicts of its own.
            end = len(parts) - 1
            while end > 1 and ".".join(parts[:end]) not in self.settings:
                end -= 1
            entry = state.setdefault(".".join(parts[:end]), {})
            for part in parts[end:-1]:
                entry = entry.setdefault(part, {})
            entry[parts[-1]] = value
        return state


def same_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """A setting that is a tensor is not read, and counts as the same."""
    if ours.keys() != theirs.keys():
        return False
    return all(isinstance(value, SavedTensor) or value == theirs[key] for key, value in ours.items())


def is_flat_optimizer(node: object) -> bool:
    if not isinstance(node, dict) or not all(
        isinstance(key, str) and key.startswith((_STATE, _GROUPS)) for key in node
    ):
        return False
    return any(key.startswith(_GROUPS) and key.count(".") > 1 for key in node)


def unflatten_optimizers(node: object, paths: list[tuple[Any, ...]]) -> object:
    """The tree with each flat optimizer made ordinary. `paths` are those of the folder's entries."""
    parents = {
        path[:at]
        for path in paths
        for at, key in enumerate(path[:_SEARCH_DEPTH])
        if isinstance(key, str) and key.startswith(_GROUPS)
    }
    top: Any = [node]
    for parent in sorted(parents, key=len, reverse=True):
        holder, key = top, 0
        for following in parent:
            holder, key = holder[key], following
        if is_flat_optimizer(holder[key]):
            holder[key] = FlatOptimizer(holder[key])
    return top[0]
