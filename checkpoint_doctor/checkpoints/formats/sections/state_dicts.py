"""Recognising state dicts by structure, and reading them out of whole pickled objects."""

from collections import OrderedDict
from typing import Any, TypeGuard

from ...index import DenseTensor, Placeholder, SavedTensor
from ...tree import MAX_DEPTH, as_mapping, attributes
from .. import limits

_NON_TENSOR_PARTS = ("_extra_state", "_packed_params")
_GENERATOR_BYTES = {5056: "torch", 5048: "torch", 16: "cuda", 816: "cuda"}
# The keys of torch's ChainedScheduler, and of the schedulers of timm, mmengine and DeepSpeed.
_OTHER_SCHEDULERS = [
    ("_schedulers",),
    ("base_values", "param_group_field"),
    ("last_step", "param_name"),
    ("last_batch_iteration",),
]


def is_weights(mapping: dict[Any, Any]) -> bool:
    """A module's state dict: names to tensors, with the few non-tensors that torch itself puts there."""
    if hasattr(mapping, "_metadata") and mapping:
        return all(
            isinstance(key, str) and (isinstance(value, SavedTensor) or "." in key or _is_torchs_own_entry(key, value))
            for key, value in mapping.items()
        )
    values = [value for key, value in mapping.items() if not _is_torchs_own_entry(key, value)]
    return (
        bool(values)
        and all(isinstance(key, str) for key in mapping)
        and all(isinstance(value, SavedTensor) for value in values)
        and not all(rng_kind(value) for value in values)
        and (any(value.shape for value in values) or all("." in key for key in mapping))
    )


def _is_torchs_own_entry(key: object, value: object) -> bool:
    return (
        not isinstance(value, SavedTensor) and isinstance(key, str) and any(part in key for part in _NON_TENSOR_PARTS)
    )


def optimizer_state(node: object) -> dict[str, Any] | None:
    """An optimizer's state dict, from a saved one or from a whole pickled optimizer."""
    mapping = as_mapping(node) or attributes(node)
    groups, state = mapping.get("param_groups"), mapping.get("state", {})
    if not isinstance(groups, list) or not groups or not isinstance(state, dict | Placeholder):
        return None
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list | tuple) for group in groups):
        return None
    if sum(len(group["params"]) for group in groups) > limits.TENSORS:
        raise limits.past_limit("tensors", limits.TENSORS)
    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = as_mapping(state) or {}
    if all(isinstance(saved_id, int | str) for saved_id in ids):
        return {**mapping, "state": state}
    if not all(isinstance(saved_id, SavedTensor) for saved_id in ids):
        return None
    position = {param: number for number, param in enumerate(ids)}
    return {
        "state": {position[param]: entry for param, entry in state.items() if param in position},
        "param_groups": [{**group, "params": [position[param] for param in group["params"]]} for group in groups],
    }


def is_module(node: object) -> TypeGuard[Placeholder]:
    if not isinstance(node, Placeholder):
        return False
    return isinstance(attributes(node).get("_modules"), dict) or node.name.startswith("__torch__.")


def module_state(module: Placeholder) -> OrderedDict[str, Any]:
    """What `state_dict()` would give for a pickled or scripted module."""
    state: OrderedDict[str, Any] = OrderedDict()
    pending: list[tuple[str, Placeholder, tuple[int, ...]]] = [("", module, ())]
    budget = 4 * limits.TENSORS
    while pending:
        prefix, current, parents = pending.pop()
        if id(current) in parents or len(parents) > MAX_DEPTH:
            continue
        fields = attributes(current)
        groups: list[Any] = [fields]
        if "_modules" in fields:
            groups = [fields.get(name) for name in ("_parameters", "_buffers", "_modules")]
        transient = fields.get("_non_persistent_buffers_set")
        contents = [item for group in groups if isinstance(group, dict) for item in group.items()]
        # A shared submodule is listed under each of its names, so the count can grow exponentially.
        budget -= 1 + len(contents) * (1 + len(prefix) // 256)
        if budget < 0:
            raise limits.past_limit("tensors", limits.TENSORS)
        submodules = []
        for name, value in contents:
            if not isinstance(name, str):
                continue
            if isinstance(value, SavedTensor) and not (isinstance(transient, set) and name in transient):
                state[prefix + name] = value
            elif is_module(value):
                submodules.append((f"{prefix}{name}.", value, (*parents, id(current))))
        pending += reversed(submodules)
    return state


def is_scheduler(mapping: dict[Any, Any]) -> bool:
    if "last_epoch" in mapping and any(key in mapping for key in ("base_lrs", "_last_lr", "patience", "_milestones")):
        return True
    return any(all(key in mapping for key in keys) for keys in _OTHER_SCHEDULERS)


def is_scaler(mapping: dict[Any, Any]) -> bool:
    return "scale" in mapping and "growth_factor" in mapping


def rng_kind(node: object) -> str | None:
    """Which generator a value could be the state of: python, numpy, torch or cuda."""
    if isinstance(node, SavedTensor):
        is_bytes = node.dtype == "uint8" and len(node.shape) == 1
        return _GENERATOR_BYTES.get(node.shape[0]) if is_bytes else None
    if isinstance(node, tuple | list) and node:
        if len(node) == 3 and node[0] == 3 and isinstance(node[1], tuple | list) and len(node[1]) == 625:
            return "python"
        if len(node) == 5 and node[0] == "MT19937":
            return "numpy"
        if len(node) <= 64 and all(isinstance(item, DenseTensor) and rng_kind(item) == "cuda" for item in node):
            return "cuda"
    if isinstance(node, dict) and node.get("bit_generator") == "MT19937" and "has_gauss" in node:
        return "numpy"
    return None
