"""The folders of Transformers, its Trainer, accelerate, peft and diffusers. The weights are `model` in the tree."""

import re
from typing import Any

from ....base.errors import TruncatedError, UnreadableError
from ...index import Index
from ..readers.distributed_folder import is_distributed, read_distributed
from ..readers.folder_files import Folder, absorb, add_parts, noting_damage, read_part, read_shards
from ..sections.roles import EMA_NAME
from . import deepspeed

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SINGLE_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    *_ADAPTER_FILES,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "pytorch_lora_weights.safetensors",
)
# The first that exists is the weights.
_WEIGHTS = [
    *(f"{name}{sharded}" for name in _SINGLE_FILES for sharded in ("", ".index.json")),
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
]
_PLAIN_WEIGHTS = ("model.pt", "model.pth")
_COMPANION = re.compile(
    r"(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint|training_args)"
    r"(_\d+)?(_rank\d+)?\.(pt|pth|bin|pkl)|(model|pytorch_model)_\d+\.(safetensors|bin)"
    r"|(trainer_state|adapter_config)\.json"
)
# What accelerate writes for FSDP besides the first model: further models, and each rank's own file.
_FSDP_FILE = re.compile(r"pytorch_model_fsdp(_\d+|(_\d+)?_rank\d+)\.bin")
_FSDP_FOLDER = re.compile(r"(pytorch_model_fsdp|optimizer)_(\d+)")
_TRAINER_FILES = ("trainer_state.json", "training_args.bin")


def has_weights(folder: Folder) -> bool:
    found = _weights_name(folder) or _named_adapters(folder) or _components(folder)
    return bool(found) or any(map(_FSDP_FILE.fullmatch, folder.names))


def is_trainers(folder: Folder) -> bool:
    return any(name in folder.names for name in _TRAINER_FILES)


def _is_accelerates(folder: Folder) -> bool:
    return any(name.startswith("random_states_") for name in folder.names)


def _weights_name(folder: Folder) -> str | None:
    # model.pt alone is one checkpoint among others. Beside optimizer.pt it is half of one.
    has_optimizer = any(name.startswith("optimizer.") for name in folder.names)
    wanted = [*_WEIGHTS, *_PLAIN_WEIGHTS] if has_optimizer else _WEIGHTS
    return next((name for name in wanted if name in folder.names), None)


def _components(folder: Folder) -> dict[str, tuple[Folder, str]]:
    """The models that diffusers' scripts save beside accelerate's files, each in a subfolder such as unet/."""
    if not _is_accelerates(folder):
        return {}
    found = {}
    for name in filter(str.isprintable, folder.names):
        inside = folder.subfolder(name)
        if inside is None or _is_accelerates(inside) or "config.json" not in inside.names:
            continue
        # Beside a model that accelerate saved itself, it is an export of that model, unless it is an average.
        if (weights := _weights_name(inside)) and (not _weights_name(folder) or EMA_NAME.search(name)):
            found[name] = inside, weights
    return found


def _named_adapters(folder: Folder) -> dict[str, str]:
    """Each adapter that peft saved in a subfolder of its name, with the file of its weights.

    A subfolder may also be a save of its own, such as checkpoint-10. peft writes a README.md at the top of each save.
    """

    def is_top_of_a_save(place: Folder) -> bool:
        return "README.md" in place.names or is_trainers(place) or _is_accelerates(place)

    weights = _weights_name(folder)
    if weights not in _ADAPTER_FILES and (weights or not is_top_of_a_save(folder)):
        return {}
    found = {}
    for name in filter(str.isprintable, folder.names):
        inside = folder.subfolder(name)
        if inside is None or is_top_of_a_save(inside) or re.fullmatch(r"(tmp-)?checkpoint-\d+", name):
            continue
        if files := [file for file in _ADAPTER_FILES if file in inside.names]:
            found[name] = files[0]
    return found


def read_hugging_face(folder: Folder) -> Index:
    weights, adapters = _weights_name(folder), _named_adapters(folder)
    index = Index(folder.path, "folder", {}, [])
    if is_trainers(folder):
        index.format, index.producer = "transformers-trainer", "Transformers Trainer"
    elif _is_accelerates(folder):
        index.format, index.producer = "accelerate", "accelerate"
    elif adapters or (weights or "").startswith("adapter_model"):
        index.format, index.producer = "peft", "peft"
    elif (weights or "").endswith(".index.json"):
        index.format = "sharded"
    if weights:
        index.root["model"] = _read_weights(index, folder, weights)
    for name, file in adapters.items():
        _add_adapter(index, folder, name, file)
    for name, (inside, file) in _components(folder).items():
        _add_component(index, name, inside, file)
    for name in folder.names:
        if name != weights and (match := _FSDP_FOLDER.fullmatch(name)):
            _add_fsdp_folder(index, folder, match)
    add_parts(index, folder, [name for name in folder.names if _COMPANION.fullmatch(name)])
    add_parts(index, folder, [name for name in folder.names if _FSDP_FILE.fullmatch(name)])
    deepspeed.add_optimizers(index, folder)
    return index


def add_trainer_state(index: Index, folder: Folder) -> None:
    """Under ZeRO stage 3 the Trainer may leave the weights to DeepSpeed, and write only its own files."""
    add_parts(index, folder, [name for name in folder.names if name == "trainer_state.json"])


def _read_weights(index: Index, folder: Folder, name: str) -> Any:
    if name.endswith(".index.json"):
        return read_shards(index, folder, name)
    if _FSDP_FOLDER.fullmatch(name):
        return _read_fsdp_folder(index, folder, name, "model")
    return read_part(index, folder, name)


def _add_adapter(index: Index, folder: Folder, name: str, file: str) -> None:
    index.root.setdefault("adapters", {})[name] = read_part(index, folder, f"{name}/{file}")
    inside = folder.subfolder(name)
    if inside and "adapter_config.json" in inside.names:
        index.root.setdefault("adapter_configs", {})[name] = read_part(index, folder, f"{name}/adapter_config.json")


def _add_component(index: Index, name: str, inside: Folder, file: str) -> None:
    part = Index(inside.path, "folder", {}, [])
    part.root = _read_weights(part, inside, file)
    if EMA_NAME.search(name):
        # diffusers' EMAModel keeps its step and its decay there.
        index.root[f"{name}_config"] = read_part(part, inside, "config.json")
    index.root[name] = absorb(index, part, name)


def _add_fsdp_folder(index: Index, folder: Folder, match: re.Match[str]) -> None:
    role = "optimizer" if match[1] == "optimizer" else "model"
    key = role if match[2] == "0" else f"{role}_{match[2]}"
    # The first model's shards repeat the weights that the Trainer also gathered into one file.
    if key not in index.root and folder.subfolder(match[0]):
        index.root[key] = _read_fsdp_folder(index, folder, match[0], role)


def _read_fsdp_folder(index: Index, folder: Folder, name: str, key: str) -> Any:
    """accelerate saves each sharded state dict under one key, in a torch.distributed.checkpoint folder of its own."""
    with noting_damage(index, name):
        inside = folder.subfolder(name)
        if inside is None:
            raise UnreadableError("it is not a folder. Copy the whole checkpoint again")
        part = read_sharded(inside)
        # torch.load never opens these files, so what their pickles name is no obstacle to it.
        tree = absorb(index, part, name, part.globals)
        return tree.get(key, tree)
    return None


def read_sharded(folder: Folder) -> Index:
    """A torch.distributed.checkpoint folder."""
    if not is_distributed(folder.names):
        raise TruncatedError("it holds no shards")
    if folder.is_zipped:
        raise UnreadableError("it is a sharded checkpoint inside a zip. Unpack it first")
    return read_distributed(folder.path)
