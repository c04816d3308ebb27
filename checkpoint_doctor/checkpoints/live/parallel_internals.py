"""The private parts of DDP, FSDP1 and ZeroRedundancyOptimizer that saving and resuming lean on.

None of them is imported here: an object of such a class can exist only after the caller has imported it.
"""

import functools
import sys
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...base.errors import UsageError
from ..keys import unwrapped
from .torch_internals import has_extra_state, may_excuse_keys, may_read_values, optimized_parameters

_FSDP1 = "torch.distributed.fsdp"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def broadcast_buffers(model: nn.Module) -> set[int]:
    """The ids of the buffers that DDP overwrites with rank 0's before each forward pass."""
    found = set()
    for wrapper in model.modules():
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and wrapper.broadcast_buffers:
            for name, buffer in wrapper.module.named_buffers():
                if name not in wrapper.parameters_to_ignore:
                    found.add(id(buffer))
    return found


def fsdp1_units(model: object) -> list[Any]:
    """The FullyShardedDataParallel wrappers in a model that do shard their parameters."""
    fsdp = sys.modules.get(_FSDP1)
    if fsdp is None or not isinstance(model, nn.Module):
        return []
    units = fsdp.FullyShardedDataParallel.fsdp_modules(model)
    return [unit for unit in units if unit.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD]


def gives_whole_weights(model: object) -> bool:
    """False for an FSDP1 model that was set to give shards, or to give its weights to rank 0 alone."""
    return all(
        unit._state_dict_type.name == "FULL_STATE_DICT" and not unit._state_dict_config.rank0_only
        for unit in fsdp1_units(model)
    )


def whole_fsdp1_weights(model: nn.Module) -> dict[str, Any]:
    """An FSDP1 model's state dict on every rank. Each unit is gathered in turn, and leaves the GPU before the next."""
    fsdp = sys.modules[_FSDP1]
    on_gpu = any(unit.compute_device.type != "cpu" for unit in fsdp1_units(model))
    config = fsdp.FullStateDictConfig(offload_to_cpu=on_gpu, rank0_only=False)
    with warnings.catch_warnings():
        # They advise on the settings that are made here, which the caller cannot change.
        warnings.filterwarnings("ignore", ".*(state_dict_type|rank0_only)")
        with fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, config):
            return model.state_dict()


def is_zero(optimizer: object) -> bool:
    module = sys.modules.get(_ZERO)
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def zero_local_optimizer(zero: Any) -> torch.optim.Optimizer:
    """The optimizer that holds this rank's part of the state."""
    local = getattr(zero, "optim", None)
    if not isinstance(local, torch.optim.Optimizer):
        raise UsageError(
            "A ZeroRedundancyOptimizer with overlap_with_ddp=True has no state dict. Build it without that option."
        )
    return local


def zero_own_state(zero: Any) -> dict[str, Any]:
    """What a consolidated state dict would be, with only this rank's entries. It is never stale, as that one may be."""
    local = zero_local_optimizer(zero)
    numbers = {param: number for number, param in enumerate(optimized_parameters(zero))}
    renumbered = dict(enumerate(numbers[param] for param in optimized_parameters(local)))
    state = {renumbered.get(key, key): entry for key, entry in local.state_dict()["state"].items()}
    # A scheduler changes the outer groups, and the local ones follow only at the next step.
    groups = [{**group, "params": [numbers[param] for param in group["params"]]} for group in zero.param_groups]
    return {"state": state, "param_groups": groups}


def follow_local_loads(zero: Any) -> None:
    """Settings loaded into the local optimizer must reach the outer one, or the next step would overwrite them."""
    local = zero_local_optimizer(zero)
    # The next step would do this too. Until then the local groups may lack what the caller set on the outer ones.
    zero._sync_param_groups(zero.param_groups, local.param_groups)
    hooks = local._optimizer_load_state_dict_post_hooks.values()
    if not any(getattr(hook, "func", None) is _copy_settings for hook in hooks):
        local.register_load_state_dict_post_hook(functools.partial(_copy_settings, weakref.ref(zero)))


def _copy_settings(outer: "weakref.ref[Any]", local: torch.optim.Optimizer) -> None:
    if (zero := outer()) is not None:
        zero._sync_param_groups(local.param_groups, zero.param_groups)
        # ZeRO's own load_state_dict leaves a second copy of the state here, which no step uses.
        zero.state.clear()


@dataclass
class LocalPart:
    """What this rank holds of one entry of the model's state dict."""

    shape: tuple[int, ...]
    tensor: torch.Tensor
    # Where `tensor` starts in the flattened entry. None where it is the whole entry, in its own shape.
    start: int | None = None


def local_parts(model: nn.Module) -> dict[str, LocalPart] | None:
    """By the names in a whole state dict. None unless writing to these is all that load_state_dict would do."""
    units = {id(unit) for unit in fsdp1_units(model)}
    parts: list[tuple[str, LocalPart]] = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if id(module) not in units:
            if _has_load_code(module):
                return None
            parts += [(prefix + name, LocalPart(tuple(tensor.shape), tensor)) for name, tensor in _unsharded(module)]
        elif (handle := vars(module).get("_handle")) is not None:
            if not _is_plain_shard(handle.flat_param):
                return None
            parts += [(prefix + name, part) for name, part in _parts_of(handle.flat_param).items()]
    by_name = {unwrapped(name): part for name, part in parts}
    return by_name if len(by_name) == len(parts) else None


def _has_load_code(module: nn.Module) -> bool:
    has_own_load = type(module).load_state_dict is not nn.Module.load_state_dict
    return has_extra_state(module) or has_own_load or may_read_values(module) or may_excuse_keys(module)


def _unsharded(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A module's buffers, and the parameters that FSDP was told to ignore."""
    found: list[tuple[str, torch.Tensor]] = []
    for name, param in module._parameters.items():
        if param is not None and not hasattr(param, "_fsdp_flattened") and not hasattr(param, "_is_flat_param"):
            found.append((name, param.detach()))
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            found.append((name, buffer))
    return found


def _is_plain_shard(flat: Any) -> bool:
    # After a forward pass with no backward pass, FSDP may go on using the weights that it has already gathered.
    gathered = [getattr(flat, name, None) for name in ("_full_param_padded", "_full_prec_full_param_padded")]
    if flat.shape != flat._sharded_size or any(full is not None and full.untyped_storage().size() for full in gathered):
        return False
    return all(getattr(flat, "_contiguities", ())) and all(item is None for item in flat._param_extensions)


def _parts_of(flat: Any) -> dict[str, LocalPart]:
    shard, parts = flat.detach(), {}
    for name, shape, place in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
        if place.in_shard:
            own = shard.narrow(0, place.offset_in_shard, place.numel_in_shard)
            parts[name] = LocalPart(tuple(shape), own, place.intra_param_start_idx)
        else:
            parts[name] = LocalPart(tuple(shape), shard[:0], 0)
    for tied in flat._shared_param_infos:
        first = f"{tied.prim_module_name}.{tied.prim_param_name}".lstrip(".")
        parts[f"{tied.module_name}.{tied.param_name}".lstrip(".")] = parts[first]
    return parts
