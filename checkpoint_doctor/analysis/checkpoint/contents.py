"""What was read from a checkpoint, and a summary of it. The checks are pure functions of this."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...base.findings import Finding
from ...base.results import OptimizerSummary, SectionSummary, TensorSummary
from ...base.text import clip
from ...checkpoints.formats.salvage import is_whole
from ...checkpoints.formats.scalars import SHOWN_GROUPS, RecordedProgress, Scalars, plain_value
from ...checkpoints.formats.sections.state_dicts import is_module
from ...checkpoints.formats.verify import Verification
from ...checkpoints.index import (
    CompoundTensor,
    DenseTensor,
    Index,
    KeyPath,
    SavedTensor,
    Section,
    Storage,
    dotted,
    key_text,
)
from ...checkpoints.optimizer_kinds import PARAMETER_LIST_KEYS, saved_kind
from ...checkpoints.storage.paths import shown
from ...checkpoints.tree import named_children, storages, tensors
from .underflow import Underflow

_WRITERS = {"torch-zip": "torch.save", "torch-legacy": "torch.save, in the format before 1.6"}


def bytes_by(found: dict[Storage, DenseTensor]) -> tuple[dict[str, int], dict[str, int]]:
    """By dtype, and by saved device."""
    dtypes: Counter[str] = Counter()
    devices: Counter[str] = Counter()
    for storage, tensor in found.items():
        dtypes[tensor.dtype] += storage.nbytes
        devices[storage.device] += storage.nbytes
    return dict(dtypes.most_common()), dict(devices.most_common())


def summarise_sections(index: Index) -> list[SectionSummary]:
    """A storage that sections share counts for one of them, a model before any other, so the sizes add up."""
    claimed: set[Storage] = set()
    summaries = {}
    for section in sorted(index.sections, key=lambda section: (section.role != "model", section.role != "optimizer")):
        own = {storage: tensor for storage, tensor in storages(section.node).items() if storage not in claimed}
        claimed.update(own)
        count = sum(1 for _ in tensors(section.node))
        summaries[section] = SectionSummary(
            section.role, section.key, sum(storage.nbytes for storage in own), count, *bytes_by(own)
        )
    return [summaries[section] for section in index.sections]


def named_tensors(index: Index) -> list[tuple[KeyPath, SavedTensor]]:
    """A pickled module's tensors go by their state dict names."""
    names = {
        tensor: (*section.path, key)
        for section in index.sections
        if is_module(section.node) and isinstance(section.state, dict)
        for key, tensor in reversed(section.state.items())
    }
    return [(names.get(tensor, path), tensor) for path, tensor in tensors(index.root)]


def summarise_tensor(path: KeyPath, tensor: SavedTensor) -> TensorSummary:
    if isinstance(tensor, CompoundTensor):
        parts = storages(tensor)
        device = next((part.device for part in parts), "meta")
        kind, nbytes = str(tensor.kind), sum(part.nbytes for part in parts)
    elif isinstance(tensor, DenseTensor) and tensor.storage:
        device, kind, nbytes = tensor.storage.device, "dense", min(tensor.nbytes, tensor.span_bytes)
    else:
        device, kind, nbytes = "meta", "meta", 0
    return TensorSummary(dotted(path), tensor.dtype, list(tensor.shape), nbytes, device, kind)


def summarise_optimizer(section: Section, scalars: Scalars) -> OptimizerSummary:
    groups = section.state["param_groups"]
    entry = next((entry for entry in section.state["state"].values() if isinstance(entry, dict) and entry), {})
    keys = [key_text(key) for key in entry]
    settings = [
        {key_text(key): _setting(value, scalars) for key, value in group.items() if key not in PARAMETER_LIST_KEYS}
        for group in groups[:SHOWN_GROUPS]
    ]
    name = _optimizer_name(settings[0] if settings else {}, keys)
    return OptimizerSummary(section.key, name, sum(len(group["params"]) for group in groups), keys, settings)


def _optimizer_name(settings: dict[str, object], state_keys: list[str]) -> str | None:
    if any("quant_state" in key or key.startswith("qmap") or key == "state1" for key in state_keys):
        return "bitsandbytes"
    kind = saved_kind(settings, state_keys)
    if kind is None:
        return None
    if kind.name != "Adam":
        return kind.name
    if "decoupled_weight_decay" not in settings:
        return "Adam or AdamW"
    return "AdamW" if settings["decoupled_weight_decay"] else "Adam"


def _setting(value: object, scalars: Scalars, nested: bool = False) -> object:
    if isinstance(value, list | tuple) and not nested:
        return tuple(_setting(item, scalars, nested=True) for item in value[:8])
    value = plain_value(value)
    if value is None or isinstance(value, bool):
        return value
    number = scalars.number(value)
    return clip(key_text(value), 80) if number is None else number


def is_partitioned(index: Index) -> bool:
    """Whether it has DeepSpeed's flat ZeRO partitions, which nothing else can load."""
    return any(section.is_partitioned for section in index.with_role("optimizer"))


def producer(index: Index) -> str | None:
    top = named_children(index.root)
    if index.header:
        return f"save_checkpoint, torch {clip(key_text(index.header.get('torch_version')), 40)}"
    if "pytorch-lightning_version" in top:
        return f"Lightning {clip(key_text(top['pytorch-lightning_version']), 40)}"
    if "ds_version" in top or "ds_config" in top:
        return "DeepSpeed"
    return index.producer or _WRITERS.get(index.format)


@dataclass
class Evidence:
    index: Index
    scalars: Scalars = field(default_factory=Scalars)
    progress: RecordedProgress = field(default_factory=RecordedProgress)
    # These two come from the tensors' data, and are empty where it was not read.
    verification: Verification = field(default_factory=Verification)
    underflow: list[Underflow] = field(default_factory=list)

    @property
    def repair_command(self) -> str:
        suffix = ".safetensors" if self.index.format == "safetensors" else ".pt"
        return f"`ckpt-doctor repair {shlex.quote(shown(self.index.path))} mended{suffix}`"

    @cached_property
    def broken(self) -> list[Section]:
        corrupt = self.verification.corrupt_storages
        return [section for section in self.index.sections if not is_whole(self.index, section, corrupt)]


Check = Callable[[Evidence], Iterator[Finding]]
