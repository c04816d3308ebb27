"""The objects that a caller passes to save or restore, inside any framework's wrappers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...base.errors import UsageError
from ...base.text import counted
from ..formats.sections.roles import EMA_NAME
from ..index import Role
from ..keys import unwrapped
from .generators import Generator, StatefulGenerator
from .loaders.stateful import StatefulLoader
from .torch_internals import optimized_parameters

_INNER = {
    ("accelerate", "AcceleratedOptimizer"): "optimizer",
    ("lightning", "_FabricOptimizer"): "optimizer",
    ("lightning", "LightningOptimizer"): "optimizer",
    ("lightning", "_FabricModule"): "module",
}
# Their section in a checkpoint.
OUTSIDE_PARAMETERS_KEY = "checkpoint_doctor_parameters"


@dataclass
class Target:
    """An object to save or restore. `name` is its section's key in a file that save_checkpoint wrote."""

    name: str
    role: Role
    live: Any
    key: str | None = None
    # Its place in a list of optimizers or schedulers, and that list's length.
    position: tuple[int, int] | None = None
    from_others: bool = False


def targets_of(objects: dict[Role, Any], others: object, keys: dict[Role, Any] | None = None) -> list[Target]:
    targets = []
    for role, given in objects.items():
        key = (keys or {}).get(role)
        if isinstance(given, list | tuple):
            named = _one_key_each(role, key, len(given))
            for number, live in enumerate(given):
                name = f"{role}_{number}" if number else role
                targets.append(Target(name, role, unwrap(live), named[number], (number, len(given))))
        elif given is not None:
            if isinstance(key, list | tuple):
                (key,) = _one_key_each(role, key, 1)
            targets.append(Target(role, role, unwrap(given), key))
    if others is not None and not (isinstance(others, dict) and all(isinstance(name, str) for name in others)):
        raise UsageError('others must be a dict from names to objects, such as {"ema": ema}.')
    for name, live in (others or {}).items():
        if isinstance(live, Generator):
            targets.append(Target(name, "other", StatefulGenerator(name, live), from_others=True))
        elif isinstance(live, torch.utils.data.DataLoader) and not hasattr(live, "load_state_dict"):
            targets.append(Target(name, "other", StatefulLoader(name, live), from_others=True))
        elif live is not None:
            targets.append(Target(name, _role_of(name, unwrap(live)), unwrap(live), from_others=True))
    for target in targets:
        if not callable(getattr(target.live, "load_state_dict", None)):
            raise UsageError(
                f"{target.name} is a {type(target.live).__name__}, which has no load_state_dict. Pass an object that "
                "has one, and keep plain values in extras."
            )
        if target.role == "model" and not isinstance(target.live, torch.nn.Module):
            raise UsageError(f"model is a {type(target.live).__name__}, not a torch.nn.Module.")
    return targets


def _one_key_each(role: Role, key: str | Sequence[str] | None, count: int) -> Sequence[str | None]:
    """One key for a list of objects names a saved list."""
    if not key:
        return [None] * count
    if not isinstance(key, list | tuple):
        return [f"{key}.{number}" for number in range(count)]
    if len(key) != count:
        raise UsageError(f"{role}_key has {counted(len(key), 'key')} for {counted(count, 'object')}.")
    return key


def _role_of(name: str, live: object) -> Role:
    if isinstance(live, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(live, torch.optim.lr_scheduler.LRScheduler):
        return "scheduler"
    if isinstance(live, torch.amp.GradScaler):
        return "scaler"
    if EMA_NAME.search(name) or isinstance(live, torch.optim.swa_utils.AveragedModel):
        return "ema"
    return "model" if isinstance(live, torch.nn.Module) else "other"


def parameter_names(targets: list[Target]) -> dict[torch.Tensor, str]:
    models = [target.live for target in reversed(targets) if target.role == "model"]
    return {param: name for model in models for name, param in model.named_parameters()}


def buffer_names(targets: list[Target]) -> set[str]:
    """Without the parts that wrappers add."""
    return {unwrapped(name) for target in targets if target.role == "model" for name, _ in target.live.named_buffers()}


def parameters_of(target: Target) -> Iterator[torch.Tensor]:
    return target.live.parameters() if isinstance(target.live, nn.Module) else iter(optimized_parameters(target.live))


def cuda_device(targets: list[Target]) -> torch.device | None:
    """This process's own GPU, going by where its parameters are."""
    return next((param.device for target in targets for param in parameters_of(target) if param.is_cuda), None)


def unwrap(wrapped: Any) -> Any:
    for cls in type(wrapped).__mro__:
        package = "lightning" if "lightning" in cls.__module__ else cls.__module__.partition(".")[0]
        if attribute := _INNER.get((package, cls.__name__)):
            return unwrap(getattr(wrapped, attribute))
    return wrapped


def key_of(optimizer_key: str, position: int) -> str:
    """`position` counts through all of the optimizer's groups."""
    return f"{optimizer_key}[{position}]"


def outside_parameters(optimizer: Target, targets: list[Target]) -> dict[int, torch.Tensor]:
    """By position. A call with no module at all leaves the weights to another call on purpose."""
    modules = [target.live for target in targets if isinstance(target.live, nn.Module)]
    if not modules:
        return {}
    inside = {tensor for module in modules for tensor in itertools.chain(module.parameters(), module.buffers())}
    state = getattr(optimizer.live, "state", ())
    return {
        position: param
        for position, param in enumerate(parameters_of(optimizer))
        if param not in inside
        and (param.requires_grad or param in state)
        and not (nn.parameter.is_lazy(param) or param.is_meta)
    }


def holder_of(parameters: dict[str, torch.Tensor]) -> nn.Module:
    """A module with these as its state dict, so that they are saved and restored as any weights are."""
    holder = nn.Module()
    for key, param in parameters.items():
        holder.register_buffer(key, param)
    return holder
