"""What goes wrong, or costs memory, when a checkpoint is loaded in the usual way."""

import re
from collections import Counter
from collections.abc import Iterator

from ...base.dtypes import ITEM_BYTES, is_floating
from ...base.findings import Finding, finding
from ...base.text import format_size, listing
from ...checkpoints.formats.sections.pairing import distinct_weights, moments, pair_state
from ...checkpoints.formats.weights_only import refusals
from ...checkpoints.index import CompoundTensor, DenseTensor, Index, KeyPath, Section, Storage, dotted
from ...checkpoints.keys import WRAPPER_PARTS
from ...checkpoints.tree import dense_tensors, named_children, siblings, storages, tensors, wasted_bytes
from .contents import Check, Evidence, is_partitioned

_SAFE_RESUME_READS_IT = "safe_resume() reads it without running any of its code."
_SAVE_IT_WHOLE = "No cast brings back what was rounded away, so save the state in the dtype that it trains in."
_KEEP_AS_SAVED = 'state_dtype="saved" keeps it as saved, for an optimizer that accepts that.'
# These frameworks load their own files, and choose the device themselves.
_LOADED_BY_FRAMEWORK = ("transformers-trainer", "accelerate", "deepspeed", "stable-baselines3")
# TensorDict's containers keep their contents in an attribute called `module`, and its parameters record a batch size.
_TENSORDICT_KEY = re.compile(r"(^|\.)(module\.\d+\.module\.|__batch_size$)")


def saved_on_gpu(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    on_gpu = [storage for storage in storages(index.root) if storage.device not in ("cpu", "meta")]
    if on_gpu:
        nbytes = sum(storage.nbytes for storage in on_gpu)
        devices = listing(sorted({storage.device for storage in on_gpu}))
        by_framework = index.format in _LOADED_BY_FRAMEWORK
        fix = (
            'Resume with safe_resume(), or pass map_location="cpu" and delete the loaded dict after use. '
            f"{evidence.repair_command} writes a copy that loads on the CPU."
        )
        if by_framework or is_partitioned(index):
            fix = "Nothing, if its own framework resumes it. To open its files yourself, pass map_location."
        yield finding(
            "saved-on-gpu",
            f"{format_size(nbytes)} was saved from {devices}. torch.load without map_location puts it there "
            "again, from every rank, and fails where there is no such device.",
            fix,
            nbytes,
            harmless=by_framework,
        )


def oversized_storage(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    views: dict[Storage, list[tuple[KeyPath, DenseTensor]]] = {}
    for path, tensor in dense_tensors(index.root):
        assert tensor.storage is not None
        views.setdefault(tensor.storage, []).append((path, tensor))
    wasted = []
    for storage, users in views.items():
        if waste := wasted_bytes(storage, [tensor for _, tensor in users]):
            wasted.append((waste, dotted(users[0][0])))
    if wasted:
        total = sum(waste for waste, _ in wasted)
        yield finding(
            "oversized-storage",
            f"{format_size(total)} belongs to no tensor: "
            f"{listing((name for _, name in sorted(wasted, reverse=True)), 3)} view part of a larger storage, "
            "which is saved and loaded whole.",
            "Clone such tensors before saving: {k: v.clone() for k, v in state.items()}. "
            f"{evidence.repair_command} writes a copy without the waste.",
            total,
        )


def key_prefix(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    for section in index.with_role("model"):
        keys = [key for key in section.state if isinstance(key, str)]
        parts = sorted({part for key in keys for part in key.split(".")[:-1]} & WRAPPER_PARTS)
        if "module" in parts and _is_from_tensordict(section, keys):
            parts.remove("module")
        if parts and index.format != "torchscript":
            where = f" in {section.key}" if section.key else ""
            quoted = " and ".join(f"`{part}.`" for part in parts)
            yield finding(
                "key-prefix",
                f"Keys{where} contain {quoted}, as DataParallel, DDP and torch.compile add. "
                "load_state_dict refuses them for a model that is not wrapped in the same way.",
                "safe_resume() matches keys with or without these parts. Or save the state dict of the unwrapped "
                "model. `ckpt-doctor convert --rename OLD=NEW` changes a prefix in a copy.",
            )


def _is_from_tensordict(section: Section, keys: list[str]) -> bool:
    """Later releases record the batch size in the state dict's metadata, and earlier ones under a key."""
    metadata = named_children(getattr(section.state, "_metadata", None))
    if any("batch_size" in named_children(entry) for entry in metadata.values()):
        return True
    return any(map(_TENSORDICT_KEY.search, keys))


def dtype_mismatch(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    weights = {key: value for section in index.with_role("model") for key, value in distinct_weights(section).items()}
    for section in index.with_role("optimizer"):
        if section.is_partitioned or _has_master_weights(index, section):
            continue
        casts: Counter[tuple[str, str]] = Counter()
        for saved_id, key in pair_state(index, section, weights).items():
            weight = weights[key]
            for moment in moments(section.state["state"].get(saved_id)).values():
                if is_floating(moment.dtype) and moment.shape == weight.shape and moment.dtype != weight.dtype:
                    casts[moment.dtype, weight.dtype] += moment.nbytes
        # Pairing by shape can swap two weights, which shows as casts in both directions.
        for (saved, wanted), nbytes in casts.items():
            if (wanted, saved) not in casts:
                yield finding(
                    "dtype-mismatch",
                    f"{format_size(nbytes)} of optimizer state is {saved}, and its weights are {wanted}. "
                    "load_state_dict casts it to the parameters' dtype without a word, and holds both copies "
                    "while the dict lives.",
                    "safe_resume() gives the dtype that your optimizer would create, and reports any cast. "
                    + (_SAVE_IT_WHOLE if ITEM_BYTES[saved] < ITEM_BYTES[wanted] else _KEEP_AS_SAVED),
                    nbytes,
                )


def _has_master_weights(index: Index, optimizer: Section) -> bool:
    """DeepSpeed, Megatron and Apex train float32 copies of the weights, and save them beside the optimizer."""
    keys = [key for key in siblings(index.root, optimizer.path) if isinstance(key, str)]
    return any(key.startswith(("fp32_groups", "fp32_from_")) for key in keys)


def needs_unpickling(evidence: Evidence) -> Iterator[Finding]:
    index, repair = evidence.index, f"{evidence.repair_command} writes a copy that torch.load opens."
    if index.format == "pickle":
        yield finding(
            "needs-unpickling",
            "pickle.dump wrote this, so torch.load cannot open it. pickle.load runs any code that it names, and has "
            "no map_location.",
            f"{_SAFE_RESUME_READS_IT} {repair} Save with torch.save or save_checkpoint().",
        )
    elif names := refusals(index):
        reader = "DeepSpeed's load_checkpoint() reads it." if is_partitioned(index) else _SAFE_RESUME_READS_IT
        if not is_partitioned(index) and not _has_tensor_subclass(index):
            reader += f" {repair}"
        yield finding(
            "needs-unpickling",
            f"torch.load refuses this by default (weights_only=True), because of {listing(names)}.",
            f"{reader} Pass weights_only=False only for a file that you trust.",
            harmless=not storages(index.root),
        )
    elif index.format == "torch-legacy":
        yield finding(
            "needs-unpickling",
            "From torch 2.16, torch.load refuses this by default (weights_only=True), because it is in the format from "
            "before torch 1.6.",
            f"{_SAFE_RESUME_READS_IT} {repair} Save without _use_new_zipfile_serialization=False.",
        )


def _has_tensor_subclass(index: Index) -> bool:
    """One that wraps other tensors, which has no plain form."""
    kinds = {tensor.kind for _, tensor in tensors(index.root) if isinstance(tensor, CompoundTensor)}
    return bool(kinds & {"dtensor", "subclass"})


CHECKS: list[Check] = [saved_on_gpu, oversized_storage, key_prefix, dtype_mismatch, needs_unpickling]
