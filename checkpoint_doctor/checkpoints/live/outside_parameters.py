"""Parameters that an optimizer trains and that are in none of the given modules, such as a temperature."""

import itertools

import torch
from torch import nn

from .targets import Target, parameters_of

# Their section in a checkpoint.
OUTSIDE_PARAMETERS_KEY = "checkpoint_doctor_parameters"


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
