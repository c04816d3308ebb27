"""The modules and optimizers that the script has shown us, held weakly."""

import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from ..tensors import storages_of, tensors_in
from ..torch_internals import parameters_and_buffers
from .edges import SCALARS, is_bare_tensor

Storages = dict[int, torch.UntypedStorage]
# What a trainer calls a second model that it keeps as a child. Any other frozen child is part of the model.
_SECOND_MODEL = re.compile(r"(^|_)(ema|swa|teacher|momentum|target|ref|reference)(_|$)", re.IGNORECASE)


def distinct_storages(tensors: Iterable[torch.Tensor | None]) -> Storages:
    return {id(storage): storage for tensor in tensors if tensor is not None for storage in storages_of(tensor)}


def bytes_on(storages: Iterable[torch.UntypedStorage], device: torch.device | None) -> int:
    return sum(storage.nbytes() for storage in storages if storage.device == device)


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def state_entries(optimizer: torch.optim.Optimizer) -> list[dict[object, object]]:
    """By the base class's view, which does not place pending state."""
    state = optimizer.state
    return [entry for entry in (dict.values(state) if isinstance(state, dict) else ()) if isinstance(entry, dict)]


def _is_plain_entry(entry: object) -> bool:
    """It leads to no object, no gradient and no autograd graph."""
    return type(entry) is dict and all(
        not value.requires_grad if is_bare_tensor(value) else type(value) in SCALARS for value in entry.values()
    )


def _weights_of(modules: list[torch.nn.Module]) -> Storages:
    return distinct_storages(itertools.chain(*parameters_and_buffers(modules)))


class Training:
    def __init__(self) -> None:
        # By id: a module may define its own equality.
        self.modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        # Those that had no state when first seen, and have not been loaded since.
        self.began_empty: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        # Those whose step has been called, also from inside another's, since this was last cleared.
        self.stepping: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()

    def add_stepping(self, optimizer: torch.optim.Optimizer) -> None:
        self.add(optimizer)
        self.stepping[id(optimizer)] = optimizer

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
        found = itertools.chain(parameters, *map(parameters_of, self.optimizers.values()))
        return list({id(param): param for param in found}.values()), buffers

    def categories(self) -> dict[str, Storages]:
        """Each storage is in the first category that has it."""
        parameters, buffers = self.tensors()
        weights = distinct_storages(itertools.chain(parameters, buffers))
        untrained = self._other_models()
        found = {
            "parameters": {key: storage for key, storage in weights.items() if key not in untrained},
            "other_models": untrained,
            "gradients": distinct_storages(param.grad for param in parameters if param.is_leaf),
            "optimizer_state": distinct_storages(tensor for _, tensor in self.state_tensors()),
        }
        claimed: set[int] = set()
        for name, storages in found.items():
            found[name] = {key: storage for key, storage in storages.items() if key not in claimed}
            claimed.update(storages)
        return found

    def _other_models(self) -> Storages:
        """The weights of an EMA, a teacher or another model of which nothing trains."""
        stepped = {id(param) for optimizer in self.optimizers.values() for param in parameters_of(optimizer)}

        def trains(module: torch.nn.Module) -> bool:
            # A gradient also counts, since an optimizer may step copies, or may not have been seen yet.
            parameters = parameters_and_buffers([module])[0]
            if not stepped:
                return any(param.requires_grad for param in parameters)
            return any(id(param) in stepped or (param.is_leaf and param.grad is not None) for param in parameters)

        modules = list(self.modules.values())
        trained = [module for module in modules if trains(module)]
        if not trained:
            return {}
        # Two levels, since the outermost may be a wrapper such as DDP.
        children = [pair for module in trained for pair in module.named_children()]
        children += [pair for _, child in children for pair in child.named_children()]
        inner = [child for name, child in children if _SECOND_MODEL.search(name) and not trains(child)]
        outer = [module for module in modules if all(module is not other for other in trained)]
        if not inner and not outer:
            return {}
        parts = _weights_of(trained).keys() - _weights_of(inner).keys()
        parts.update(distinct_storages(itertools.chain(*map(parameters_of, self.optimizers.values()))))
        return {key: storage for key, storage in _weights_of(inner + outer).items() if key not in parts}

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

    def buffer_storages(self) -> set[int]:
        return set(distinct_storages(self.tensors()[1]))

    def all_storages(self) -> Storages:
        """Those of every category."""
        parameters, buffers = self.tensors()
        gradients = [param.grad for param in parameters if param.is_leaf]
        return distinct_storages([*parameters, *buffers, *gradients, *(tensor for _, tensor in self.state_tensors())])

    def own_storages(self) -> set[int]:
        return set(self.all_storages())
