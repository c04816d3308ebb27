"""Fills a table of storages for a ledger, with a search that finds each one's holder."""

import itertools
from typing import NamedTuple

import torch

from ...recording.memory_events import CHECKPOINT, OTHER
from ..objects.checkpoints import LoadedFile
from ..objects.edges import is_tensor
from ..objects.graph import Graphs
from ..objects.models import any_trains, parameters_in, stepped_by, wholes_of
from ..objects.search import Search, Slot, holder_of
from ..objects.storages import Held, Label, StorageTable
from ..objects.training import Training
from ..tensors import distinct_storages, size_of
from ..torch_internals import parameters_and_buffers


def ledger_table(training: Training, files: list[LoadedFile], graphs: Graphs) -> StorageTable:
    """What training needs is claimed first, then what variables hold, then what is left of loads."""
    table = StorageTable(files)
    found = _Found(table.file_of, training)
    # One that came from a file and was never used is part of that checkpoint.
    optimizers = {
        key: slot.value for key, slot in found.optimizers.items() if not any(file.gave(slot.value) for file in files)
    }
    optimizers |= dict(training.optimizers)
    stepped = stepped_by(optimizers.values())
    modules = {
        key: slot.value
        for key, slot in found.modules.items()
        if key in training.modules or any_trains(parameters_in([slot.value]).values(), stepped)
    }
    modules |= dict(training.modules)
    # A script may call a model's layers one by one. They still go by the model's name.
    wholes = wholes_of(slot.value for slot in found.modules.values())
    slots = {key: found.modules[id(wholes[key])] for key in modules if key in wholes}
    table.claim_training(modules.values(), optimizers.values(), slots | found.modules | found.optimizers)

    def rank(held: Held) -> tuple[int, bool]:
        """What several hold goes to the one that holds most, and not to a loop's last variable."""
        return -size_of(table.unclaimed(held.reached)), id(held.slot.value) not in found.modules

    table.claim_held(sorted(found.holders.values(), key=rank), graphs)
    for file in files:
        table.claim(file.alive(), Label(CHECKPOINT if file.is_checkpoint else OTHER))
    return table


class _Way(NamedTuple):
    """The containers from a variable down to a tensor."""

    slots: tuple[Slot, ...] = ()
    # The innermost that is no child of another.
    module: Slot | None = None
    optimizer_states: tuple[Slot, ...] = ()


class _Found:
    """What one search of the script's variables led to."""

    def __init__(self, file_of: dict[int, LoadedFile], training: Training) -> None:
        # The outermost modules and the optimizers, by id.
        self.modules: dict[int, Slot] = {}
        self.optimizers: dict[int, Slot] = {}
        self._modules_with_holder: set[int] = set()
        self.holders: dict[str, Held] = {}
        self._file_of = file_of
        # By each container's slot's id. Thousands of tensors share the way to theirs, and the script waits for this.
        self._ways: dict[int, _Way] = {}
        self._held_by: dict[int, tuple[Slot, Held]] = {}
        for slot in Search(is_tensor, known=training.plain_states()):
            self._add(slot)

    def _add(self, slot: Slot) -> None:
        way = self._way_to(slot.parent)
        owner = way.module if slot.table in ("_parameters", "_buffers") else None
        holder = self._loaded_container(way, slot) or owner or holder_of(slot)
        if id(holder) not in self._held_by:
            self._held_by[id(holder)] = holder, self.holders.setdefault(holder.description, Held(holder))
        _, held = self._held_by[id(holder)]
        held.values.append(slot.value)
        if owner is not None and id(owner.value) not in self._modules_with_holder:
            # A search does not reach the bottom of a deep model.
            self._modules_with_holder.add(id(owner.value))
            held.values += itertools.chain(*parameters_and_buffers([owner.value]))
        for state in way.optimizer_states:
            if state.depth >= holder.depth:
                held.optimizer_states.add(id(state.value))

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
        if not self._file_of:
            return None
        files = [self._file_of[key] for key in distinct_storages([slot.value]) if key in self._file_of]
        return next((step for step in way.slots for file in files if file.gave(step.value)), None)
