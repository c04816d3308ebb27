"""Telling whose folder it is, and whether it is one checkpoint at all."""

import itertools
import re

from ....base.errors import CheckpointError, StorageError, UnreadableError
from ....base.text import listing
from ...index import Index
from ...storage.fetched import threads_for
from ...threads import in_parallel
from ..readers.distributed_folder import is_distributed
from ..readers.folder_files import Folder, add_parts, read_part
from ..readers.single_file import looks_like_checkpoint
from . import deepspeed, hugging_face


def read_folder(folder: Folder) -> Index:
    index = read_known_layout(folder)
    if index is None:
        raise UnreadableError(_no_single_checkpoint(folder))
    return index


def read_known_layout(folder: Folder) -> Index | None:
    if is_distributed(folder.names):
        return hugging_face.read_sharded(folder)
    if deepspeed.is_tag(folder):
        return deepspeed.read_tag(folder)
    if hugging_face.has_weights(folder):
        return hugging_face.read_hugging_face(folder)
    if tag := deepspeed.latest_tag(folder):
        index = deepspeed.read_tag(tag)
        hugging_face.add_trainer_state(index, folder)
        return index
    if _is_stable_baselines(folder):
        return _read_stable_baselines(folder)
    return None


def _is_stable_baselines(folder: Folder) -> bool:
    return "data" in folder.names and "policy.pth" in folder.names


def _read_stable_baselines(folder: Folder) -> Index:
    """Each state dict is a file of its own. `data` is JSON, with the settings and the step count."""
    index = Index(folder.path, "stable-baselines3", {}, [], "stable-baselines3")
    add_parts(index, folder, [name for name in folder.names if name.endswith(".pth")])
    if folder.subfolder("data") is None:
        index.root["data"] = read_part(index, folder, "data", is_json=True)
    return index


def checkpoints_in(folder: Folder) -> list[str]:
    """The names of the files and folders directly inside that are checkpoints, by content."""
    answers = in_parallel(lambda name: _is_checkpoint(folder, name), folder.names, threads_for(folder.path))
    return list(itertools.compress(folder.names, answers))


def _is_checkpoint(folder: Folder, name: str) -> bool:
    try:
        if inside := folder.subfolder(name):
            return _is_checkpoint_folder(inside)
        return looks_like_checkpoint(folder.head(name))
    except StorageError:
        raise
    except (OSError, CheckpointError):
        return False


def _is_checkpoint_folder(folder: Folder) -> bool:
    return (
        is_distributed(folder.names)
        or deepspeed.is_tag(folder)
        or "trainer_state.json" in folder.names
        or hugging_face.has_weights(folder)
        or deepspeed.latest_tag(folder) is not None
        or _is_stable_baselines(folder)
    )


def _no_single_checkpoint(folder: Folder) -> str:
    names = folder.names
    if any(re.search(r"-\d{5}-of-\d{5}\.", name) for name in names):
        return "it has shards but no *.index.json. Copy or download the whole folder again"
    if "trainer_state.json" in names:
        return "it is a Trainer folder with no weights file. Copy the whole folder again"
    if found := checkpoints_in(folder):
        return f"it is a folder of checkpoints, not one checkpoint. Give one of them: {listing(found, 20)}"
    if "saved_model.pb" in names or any(".data-0000" in name for name in names):
        return "it is a TensorFlow checkpoint, not a PyTorch one. Open it with TensorFlow"
    return "it is a folder with no checkpoint in it. Give a checkpoint file, or the folder that a trainer saved"
