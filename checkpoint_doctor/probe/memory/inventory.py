"""Gives each storage that a variable leads to one category and one holder."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...recording.memory_events import CHECKPOINT, GRADIENTS, OPTIMIZER_STATE, OTHER, PARAMETERS
from ..objects.checkpoints import LoadedFile
from ..objects.edges import is_tensor
from ..objects.graph import Graphs
from ..objects.search import Search, Slot, holder_of
from ..objects.training import Storages, Training, distinct_storages, parameters_of
from ..torch_internals import modules_in, parameters_and_buffers
from .training_config import has_gradient, state_storages

# A frozen child that is this share of its model, such as a teacher, is a holder of its own.
_LARGE_CHILD = 0.25


class Label(NamedTuple):
    category: str
    holder: str | None = None
    description: str | None = None
    load: int | None = None
    optimizer_states: int = 0


class Inventory:
    """A storage keeps the first label that it is given. This holds the storages, so it must not be kept."""

    def __init__(self, files: Iterable[LoadedFile] = ()) -> None:
        self.storages: Storages = {}
        self.labels: dict[int, Label] = {}
        self._load_of = {key: file.number for file in files for key in file.alive(set())}

    def unclaimed(self, storages: Storages) -> Storages:
        return {key: storage for key, storage in storages.items() if key not in self.labels}

    def claim(self, storages: Storages, label: Label) -> None:
        for key, storage in storages.items():
            if key not in self.labels:
                self.storages[key] = storage
                self.labels[key] = label._replace(load=self._load_of[key]) if key in self._load_of else label


@dataclass
class _Holding:
    slot: Slot
    tensors: list[torch.Tensor] = field(default_factory=list)
    # The ids of the optimizers' state dicts in it.
    optimizer_states: set[int] = field(default_factory=set)


class _Way(NamedTuple):
    """The containers from a variable down to a tensor."""

    slots: tuple[Slot, ...] = ()
    # The innermost that is no child of another.
    module: Slot | None = None
    optimizer_states: tuple[Slot, ...] = ()


class _Found:
    """What one search of the script's variables led to."""

    def __init__(self, files: list[LoadedFile], training: Training) -> None:
        # The outermost modules and the optimizers, by id.
        self.modules: dict[int, Slot] = {}
        self.optimizers: dict[int, Slot] = {}
        self._modules_with_holder: set[int] = set()
        self.holdings: dict[str, _Holding] = {}
        self._loaded = {key: file for file in files for key in file.alive(set())}
        # By each container's slot's id. Thousands of tensors share the way to theirs, and the script waits for this.
        self._ways: dict[int, _Way] = {}
        self._holding_of: dict[int, tuple[Slot, _Holding]] = {}
        for slot in Search(is_tensor, known=training.plain_states()):
            self._add(slot)

    def _add(self, slot: Slot) -> None:
        way = self._way_to(slot.parent)
        owner = way.module if slot.table in ("_parameters", "_buffers") else None
        holder = self._loaded_container(way, slot) or owner or holder_of(slot)
        if id(holder) not in self._holding_of:
            self._holding_of[id(holder)] = holder, self.holdings.setdefault(holder.description, _Holding(holder))
        _, holding = self._holding_of[id(holder)]
        holding.tensors.append(slot.value)
        if owner is not None and id(owner.value) not in self._modules_with_holder:
            # A search does not reach the bottom of a deep model.
            self._modules_with_holder.add(id(owner.value))
            holding.tensors += itertools.chain(*parameters_and_buffers([owner.value]))
        for state in way.optimizer_states:
            if state.depth >= holder.depth:
                holding.optimizer_states.add(id(state.value))

    def _way_to(self, slot: Slot | None) -> _Way:
        """Notes the modules and optimizers that it passes."""
        if slot is None:
            return _Way()
        if id(slot) not in self._ways:
            slots, module, states = self._way_to(slot.parent)
            # One that a module keeps in any other way than as its child, such as in a dict, is no part of it.
            if issubclass(type(slot.value), torch.nn.Module) and (module is None or slot.table != "_modules"):
                module = slot
                self.modules.setdefault(id(slot.value), slot)
            if issubclass(type(slot.value), torch.optim.Optimizer):
                self.optimizers.setdefault(id(slot.value), slot)
            if type(slot.value) is dict and "param_groups" in slot.value:
                states = (*states, slot)
            self._ways[id(slot)] = _Way((*slots, slot), module, states)
        return self._ways[id(slot)]

    def _loaded_container(self, way: _Way, slot: Slot) -> Slot | None:
        """The outermost object on the way that came from the same file as the tensor at its end."""
        if not self._loaded:
            return None
        files = [self._loaded[key] for key in distinct_storages([slot.value]) if key in self._loaded]
        return next((step for step in way.slots for file in files if file.gave(step.value)), None)


def _label(category: str, slot: Slot | None) -> Label:
    return Label(category, slot.name, slot.description) if slot else Label(category)


def _weights(module: torch.nn.Module) -> Storages:
    parameters, buffers = parameters_and_buffers([module])
    return distinct_storages([*parameters, *buffers])


def _size(storages: Storages) -> int:
    return sum(storage.nbytes() for storage in storages.values())


def gradients_of(tensors: Iterable[torch.Tensor]) -> Storages:
    return distinct_storages(tensor.grad for tensor in tensors if has_gradient(tensor))


def take_inventory(training: Training, files: list[LoadedFile], graphs: Graphs) -> Inventory:
    """What training needs is claimed first, then what is left of checkpoints, then everything else."""
    found, inventory = _Found(files, training), Inventory(files)
    optimizers = {key: slot.value for key, slot in found.optimizers.items()}
    # One that came from a file and was never used is part of that checkpoint.
    optimizers = {key: item for key, item in optimizers.items() if not any(file.gave(item) for file in files)}
    optimizers |= dict(training.optimizers)
    stepped = {id(param) for optimizer in optimizers.values() for param in parameters_of(optimizer)}
    _claim_modules(inventory, found, training, stepped)
    for key, optimizer in optimizers.items():
        slot = found.optimizers.get(key)
        inventory.claim(distinct_storages(parameters_of(optimizer)), _label(PARAMETERS, slot))
        inventory.claim(gradients_of(parameters_of(optimizer)), Label(GRADIENTS))
        inventory.claim(state_storages(optimizer), _label(OPTIMIZER_STATE, slot))
    _claim_holdings(inventory, found, [file for file in files if file.is_checkpoint], graphs)
    for file in files:
        inventory.claim(file.alive(set()), Label(CHECKPOINT if file.is_checkpoint else OTHER))
    return inventory


def _claim_modules(inventory: Inventory, found: _Found, training: Training, stepped: set[int]) -> None:
    """Those that train are the parameters. Any other that is in use, such as an EMA or a teacher, is its own row."""
    modules = {key: slot.value for key, slot in found.modules.items()} | dict(training.modules)
    weights = {key: _weights(module) for key, module in modules.items()}
    training_ones = {key for key, module in modules.items() if _trains(module, stepped)}
    # A script may call a model's layers one by one. They still go by the model's name.
    outermost = {id(part): slot for slot in found.modules.values() for part in modules_in([slot.value])}
    in_use = [key for key in modules if key in training_ones or key in training.modules]
    for key in sorted(in_use, key=lambda key: (key not in training_ones, -_size(weights[key]))):
        slot = found.modules.get(key) or outermost.get(key)
        if key in training_ones and slot is not None:
            for name, child in modules[key].named_children():
                if not _trains(child, stepped) and _size(own := _weights(child)) > _LARGE_CHILD * _size(weights[key]):
                    inventory.claim(own, _label(PARAMETERS, Slot(child, name, "attribute", slot)))
        inventory.claim(weights[key], _label(PARAMETERS if key in training_ones else OTHER, slot))
        inventory.claim(gradients_of(parameters_and_buffers([modules[key]])[0]), Label(GRADIENTS))


def _trains(module: torch.nn.Module, stepped: set[int]) -> bool:
    return any(id(param) in stepped or has_gradient(param) for param in parameters_and_buffers([module])[0])


def _claim_holdings(inventory: Inventory, found: _Found, checkpoints: list[LoadedFile], graphs: Graphs) -> None:
    """What several hold goes to the one that holds most, and not to a loop's last variable."""
    held = {name: inventory.unclaimed(distinct_storages(holding.tensors)) for name, holding in found.holdings.items()}
    loaded = {key for file in checkpoints for key in file.alive(set())}
    nodes: set[torch.autograd.graph.Node] = set()
    modules = {slot.description for slot in found.modules.values()}
    for name in sorted(held, key=lambda name: (-_size(held[name]), name not in modules)):
        holding = found.holdings[name]
        label = _label(OTHER, holding.slot)._replace(optimizer_states=len(holding.optimizer_states))
        if left_over := {key: held[name][key] for key in (held[name].keys() & loaded) - inventory.labels.keys()}:
            updated = [tensor for tensor in holding.tensors if any(file.is_updated(tensor) for file in checkpoints)]
            inventory.claim(distinct_storages(updated), label)
            inventory.claim(left_over, label._replace(category=CHECKPOINT))
        inventory.claim(held[name], label)
        inventory.claim(gradients_of(holding.tensors), label)
    # Last, because a graph also saves the tensors that other variables hold.
    for holding in found.holdings.values():
        saved = [storage for node in graphs.nodes(holding.tensors, nodes) for storage in graphs.saved(node)]
        if saved:
            label = Label(OTHER, holding.slot.name, f"the autograd graph of {holding.slot.description}")
            inventory.claim({id(storage): storage for storage in saved}, label)
