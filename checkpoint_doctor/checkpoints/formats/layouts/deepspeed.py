"""DeepSpeed's checkpoints: a folder for each tag with files for each rank, and a file `latest` that names a tag."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ....base.text import listing
from ...index import Damage, Index, Placeholder, SavedTensor
from ...storage.file_bytes import read_span
from ...tree import as_mapping, walk
from ..readers.folder_files import Folder, add_parts, checked_name, read_part
from ..sections.state_dicts import optimizer_state

_RANK_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt")
_MODEL_FILE = re.compile(r"(?P<zero3>zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")
_PARTITION_FILE = re.compile(r"(?P<prefix>(bf16_)?zero_pp_rank)_\d+_?mp_rank_\d+_optim_states\.pt")
_LAYER_FILE = re.compile(r"layer_(?P<layer>\d{1,9})(-model_\d+)?-model_states\.pt")
_MOST_TAG_BYTES = 255


def is_tag(folder: Folder) -> bool:
    return any(_RANK_FILE.fullmatch(name) or _LAYER_FILE.fullmatch(name) for name in folder.names)


def latest_name(folder: Folder) -> str | None:
    """What the file `latest` says."""
    if "latest" not in folder.names or not 0 < len(folder.head("latest")) <= _MOST_TAG_BYTES:
        return None
    name = read_span(folder.span("latest"), _MOST_TAG_BYTES).decode("utf-8-sig", "replace").strip()
    return name if name and name.isprintable() else None


def latest_tag(folder: Folder) -> Folder | None:
    name = latest_name(folder)
    tag = folder.subfolder(checked_name(name)) if name else None
    return tag if tag and is_tag(tag) else None


def read_tag(folder: Folder) -> Index:
    index = Index(folder.path, "deepspeed", {}, [], "DeepSpeed")
    layers = [match for name in folder.names if (match := _LAYER_FILE.fullmatch(name))]
    if layers and len({match["layer"] for match in layers}) == len(layers):
        index.root["model"] = _joined_layers(index, folder, layers)
    else:
        # Tensor parallelism cuts each layer into slices, and only the model's code knows how they join.
        add_parts(index, folder, [match[0] for match in layers])
    add_parts(index, folder, [name for name in folder.names if _RANK_FILE.fullmatch(name)])
    if missing := list(itertools.islice(_missing_files(index.root, folder.names), 1000)):
        index.damage.append(Damage("truncated", f"it lacks a rank's file: {listing(missing, 3)}"))
    elif not index.damage and _lacks_a_layer(index.root):
        index.damage.append(Damage("truncated", "it lacks the file of a pipeline layer that its optimizer trains"))
    if index.damage and "model" in index.root:
        # Nothing lists a pipeline's layers, so any damage may hide a lost one.
        index.incomplete.append(index.root["model"])
    return index


def add_optimizers(index: Index, folder: Folder) -> None:
    """For a Trainer folder, which has the weights in a file of its own and the optimizer under a DeepSpeed tag."""
    tag = latest_tag(folder)
    if tag is None:
        return
    part = read_tag(tag)
    index.sources += part.sources
    index.damage += part.damage
    for stem, tree in part.root.items():
        fields = as_mapping(tree) or {}
        if stem.endswith("optim_states"):
            index.root[stem] = tree
        elif fields.get("optimizer"):
            index.root[stem] = {"optimizer": fields["optimizer"]}


def _joined_layers(index: Index, folder: Folder, layers: list[re.Match[str]]) -> dict[str, Any]:
    """The state dict of a PipelineModule, or of an nn.Sequential of the same layers."""
    state = {}
    for match in layers:
        layer = as_mapping(read_part(index, folder, match[0])) or {}
        state.update({f"{int(match['layer'])}.{key}": value for key, value in layer.items() if isinstance(key, str)})
    return state


def _trees(root: dict[str, Any], kind: re.Pattern[str]) -> list[dict[Any, Any]]:
    return [as_mapping(tree) or {} for stem, tree in root.items() if kind.fullmatch(f"{stem}.pt")]


def _largest_count(values: list[Any]) -> int:
    """A count of ranks is one number, or one for each parameter group."""
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return max([1, *(item for item in flat if type(item) is int)])


def _missing_files(root: dict[str, Any], names: list[str]) -> Iterator[str]:
    """Each file records how many ranks there were. With no optimizer file at all, it is a checkpoint of weights."""
    partitions = [as_mapping(tree.get("optimizer_state_dict")) or {} for tree in _trees(root, _PARTITION_FILE)]
    data_ranks = _largest_count([partition.get("partition_count") for partition in partitions])
    model_ranks = _largest_count([tree.get("mp_world_size") for tree in _trees(root, _MODEL_FILE)])
    prefixes = {match["prefix"] for name in names if (match := _PARTITION_FILE.fullmatch(name))}
    is_zero3 = any((match := _MODEL_FILE.fullmatch(name)) and match["zero3"] for name in names)
    # Early releases left out the underscore before mp_rank.
    present = {re.sub(r"(\d)mp_rank", r"\1_mp_rank", name) for name in names}
    for model_rank in range(model_ranks):
        for data_rank in range(data_ranks):
            expected = [f"{prefix}_{data_rank}_mp_rank_{model_rank:02d}_optim_states.pt" for prefix in prefixes]
            if is_zero3:
                expected.append(f"zero_pp_rank_{data_rank}_mp_rank_{model_rank:02d}_model_states.pt")
            elif data_rank == 0:
                expected.append(f"mp_rank_{model_rank:02d}_model_states.pt")
            yield from (name for name in expected if name not in present)


def _lacks_a_layer(root: dict[str, Any]) -> bool:
    """A gap in the layers' numbers proves nothing, since a plain function has no file. The stages' records do."""
    stages = _trees(root, _MODEL_FILE)
    if not stages or any(stage.get("module", ()) is not None for stage in stages):
        return False
    layers = [root.get("model"), *_trees(root, _LAYER_FILE)]
    saved = Counter(node.shape for _, node in walk(layers) if isinstance(node, SavedTensor))
    trained = Counter(shape for stage in stages for shape in _trained_matrices(stage))
    return bool(trained - saved)


def _trained_matrices(stage: dict[Any, Any]) -> Iterator[tuple[int, ...]]:
    """The shapes of a stage's parameters of two dimensions or more. A vector could be a flat buffer of many."""
    groups = stage.get("param_shapes")
    for group in groups if isinstance(groups, list) else []:
        for saved in (as_mapping(group) or {}).values():
            match saved:
                case Placeholder(name="torch.Size", args=(tuple() as shape,)) if len(shape) > 1:
                    yield tuple(size for size in shape if type(size) is int)
    wrapper = as_mapping(stage.get("optimizer")) or {}
    optimizer = optimizer_state(wrapper.get("optimizer_state_dict", wrapper))
    for entry in optimizer["state"].values() if optimizer and not groups else []:
        moment = (as_mapping(entry) or {}).get("exp_avg")
        if isinstance(moment, SavedTensor) and len(moment.shape) > 1:
            yield moment.shape
