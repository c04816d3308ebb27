"""The modules and optimizers that the script has shown us, held weakly."""

import weakref
from collections import defaultdict

import torch

from ..tensors import tensors_in
from ..torch_internals import parameters_and_buffers
from .edges import SCALARS, is_bare_tensor
from .models import state_entries, stepped_by


def _is_plain_entry(entry: object) -> bool:
    """It leads to no object, no gradient and no autograd graph."""
    return type(entry) is dict and all(
        not value.requires_grad if is_bare_tensor(value) else type(value) in SCALARS for value in entry.values()
    )


class Training:
    def __init__(self) -> None:
        # By id: a module may define its own equality.
        self.modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        # Those that had no state when first seen, and have not been loaded since.
        self.began_empty: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        # Those whose step has been called, also from inside another's, since this was last cleared.
        self.stepping: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        # The iterators of loaders that have workers.
        self.loaders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def add_stepping(self, optimizer: torch.optim.Optimizer) -> None:
        self.add(optimizer)
        self.stepping[id(optimizer)] = optimizer

    def stepping_groups(self) -> set[int]:
        """By id."""
        return {id(group) for optimizer in self.stepping.values() for group in optimizer.param_groups}

    def add(self, seen: torch.nn.Module | torch.optim.Optimizer) -> None:
        if isinstance(seen, torch.nn.Module):
            self.modules[id(seen)] = seen
        elif id(seen) not in self.optimizers:
            self.optimizers[id(seen)] = seen
            if isinstance(getattr(seen, "state", None), dict) and not any(map(dict.__len__, state_entries(seen))):
                self.began_empty[id(seen)] = seen

    def tensors(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The parameters and the buffers."""
        parameters, buffers = parameters_and_buffers(self.modules.values())
        found = {id(param): param for param in parameters} | stepped_by(self.optimizers.values())
        return list(found.values()), buffers

    def state_tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (str(key), tensor)
            for optimizer in self.optimizers.values()
            for entry in state_entries(optimizer)
            for key, value in entry.items()
            for tensor in tensors_in(value)
        ]

    def plain_states(self) -> list[object]:
        """Those that hold nothing but `state_tensors`. Going through them would be half of a search."""
        states = [optimizer.state for optimizer in self.optimizers.values()]
        return [state for state in states if type(state) is defaultdict and all(map(_is_plain_entry, state.values()))]

    def parameters_with_state(self) -> int:
        return sum(bool(entry) for optimizer in self.optimizers.values() for entry in state_entries(optimizer))
