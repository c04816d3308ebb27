"""What each of the script's variables holds at the end of a step, and which lines put it there."""

import re
import sys
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base.text import MIB
from ...recording.events import Census, Holding
from ...recording.memory_events import Garbage
from .. import budgets
from ..objects.edges import is_tensor, length_of
from ..objects.graph import Graphs
from ..objects.search import Search, Slot, holder_of, nearest_name
from ..objects.storages import Held, StorageTable
from ..objects.training import Training
from ..tensors import Storages, distinct_storages, storages_of
from ..torch_internals import oldest_node
from .allocation_sites import AllocationSites, Kind, allocated_at, promotions, start_tracing, stored_at
from .cpu_meter import StorageCounter
from .garbage import find_garbage
from .repeats import repeated_share

# Apart, so that a model's many buffers do not crowd out the variables.
_SHOWN_VARIABLES, _SHOWN_BUFFERS = 24, 8
_COMPARED_HOLDERS, _LEAST_COMPARED_BYTES = 3, 16 * MIB
# Stands for unreachable objects among the holders that have grown.
_GARBAGE = "garbage"


@dataclass
class Counted(Held):
    """With what a census needs to tell growth."""

    array_bytes: int = 0
    # How many values there are, counting those of a long container that were not followed.
    count: float = 0
    is_partial: bool = False
    # For a list of records: how many values are in each container that is an attribute of them, and one of those.
    inner_counts: Counter[object] = field(default_factory=Counter)
    inner_slots: dict[object, Slot] = field(default_factory=dict)

    def add(self, slot: Slot) -> None:
        self.values.append(slot.value)
        self.count += slot.stands_for
        inner = nearest_name(slot)
        if inner is not slot and inner.depth > self.slot.depth:
            self.inner_counts[inner.key] += 1
            self.inner_slots.setdefault(inner.key, inner)

    def row(self, device: torch.device | None) -> Holding:
        sizes: Counter[bool] = Counter()
        for storage in self.storages.values():
            sizes[device is not None and storage.device.type == device.type] += storage.nbytes()
        # Views of a few storages are not more for being many.
        is_many = 2 * len(self.storages) >= len(self.values) or self.array_bytes
        scale = self.count / len(self.values) if is_many else 1
        container = self.slot.value
        return Holding(
            name=self.slot.name,
            bytes=round(scale * sizes[True]),
            host_bytes=round(scale * (sizes[False] + self.array_bytes)),
            count=round(self.count),
            graph_nodes=len(self.nodes),
            oldest_node=oldest_node(self.nodes),
            capacity=container.maxlen if type(container) is deque else None,
            is_partial=self.is_partial or None,
            viewed_bytes=self._viewed_bytes(sizes.total(), scale),
        )

    def _viewed_bytes(self, kept_bytes: int, scale: float) -> int | None:
        if self.nodes or not all(
            type(value) is torch.Tensor and value.layout == torch.strided for value in self.values
        ):
            return None
        viewed = sum(value.nbytes for value in self.values)
        return round(scale * viewed) if 2 * viewed < kept_bytes else None


@dataclass
class Holdings:
    # By each holder's description.
    held: dict[str, Counted]
    graphs_complete: bool
    search_complete: bool


def find_holdings(
    graphs: Graphs,
    table: StorageTable,
    everywhere: bool = False,
    in_loops: bool = True,
    first: Collection[str] = (),
    known: Sequence[object] = (),
) -> Holdings:
    """Claims in the table what it lacks. What several hold goes to a holder in `first`, or else the longest."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    holdings: dict[str, Counted] = {}
    last_slots: dict[str, Slot] = {}
    last_holder, name = None, ""
    slots = Search(lambda value: is_tensor(value) or type(value) is array, everywhere, in_loops, known)
    for slot in slots:
        if not (is_tensor(slot.value) and _is_known(slot.value, table)):
            holder = holder_of(slot)
            # The items of a list come one after another.
            if holder is not last_holder:
                last_holder, name = holder, holder.description
            holding = holdings.get(name) or holdings.setdefault(name, Counted(holder))
            holding.add(slot)
            last_slots[name] = slot
    ranked = [holdings[name] for name in sorted(holdings, key=lambda name: (name not in first, -holdings[name].count))]
    nodes = table.claim_held(ranked, graphs)
    counted: set[int] = set()
    for holding in ranked:
        wholes = [_whole_array(value) for value in holding.values if type(value) is array]
        arrays = {id(whole): whole for whole in wholes if whole is not None and id(whole) not in counted}
        holding.array_bytes = sum(whole.nbytes for whole in arrays.values())
        counted.update(arrays)
    for name, slot in last_slots.items():
        holdings[name].is_partial = slots.may_lack_others_like(slot)
    kept = {name: item for name, item in holdings.items() if item.storages or item.array_bytes or item.nodes}
    return Holdings(kept, nodes < budgets.GRAPH_NODES, slots.is_complete)


def _whole_array(array: Any) -> Any:
    """The array that has the memory. None for a view of a part, or of a mapped file."""
    base = array.base
    if not isinstance(base, type(array)):
        return array
    return base if type(base) is type(array) and base.nbytes == array.nbytes else None


class CensusTaker:
    def __init__(self, graphs: Graphs, counter: StorageCounter, training: Training) -> None:
        self.graphs, self.counter, self.training = graphs, counter, training
        self._sizes: dict[str, tuple[int, int]] = {}
        # Each holder's own length, and its `inner_counts`.
        self._shapes: dict[str, tuple[int, Counter[object]]] = {}
        self._growing: set[str] = set()
        self._grew: set[str] = set()
        self._traced: set[str] = set()
        self._traced_steps = self._promotions = 0
        # While true, Python records where objects are made, and the next step must be counted.
        self.tracing = False
        self._wants_tracing = False
        # During the census of a traced step.
        self._sites: AllocationSites | None = None
        self._garbage_kind: Kind | None = None

    @property
    def saw_growth(self) -> bool:
        return bool(self._grew)

    @property
    def traces_garbage(self) -> bool:
        return self.tracing and _GARBAGE in self._grew - self._traced

    def take(
        self,
        step: int,
        known: StorageTable,
        device: torch.device | None,
        everywhere: bool,
        in_loops: bool,
        is_last: bool = False,
    ) -> tuple[Census, Storages]:
        """The event, and every storage found. Call `end` afterwards."""
        sites = self._sites = AllocationSites(self._garbage_kind, self._promotions) if self.tracing else None
        # A buffer can grow as any attribute can.
        table = known.without(distinct_storages(self.training.tensors()[1]))
        # What several hold goes to the one that has been growing, and not to the variable of the current step.
        # How many batches wait in a loader is chance.
        skipped = [*self.training.plain_states(), *self.training.loaders.values()]
        found = find_holdings(self.graphs, table, everywhere, in_loops, first=self._grew, known=skipped)
        holdings = found.held
        rows = {name: holding.row(device) for name, holding in holdings.items()}
        sizes = {name: (row.total_bytes, row.graph_nodes) for name, row in rows.items()}
        self._growing = {
            name
            for name, size in sizes.items()
            if name in self._sizes and any(map(int.__gt__, size, self._sizes[name])) and not rows[name].is_partial
        }
        inner = {name: slot for name in self._growing if (slot := self._growing_part(name, holdings[name]))}
        for name, slot in inner.items():
            outer = holdings[name].slot.name
            rows[name].grows_in = outer + re.sub(r"^\[.*?\]", "[*]", slot.name.removeprefix(outer))
        self._shapes = {name: (length_of(held.slot.value), held.inner_counts) for name, held in holdings.items()}
        if sites:
            for name in sorted(self._growing, key=sizes.__getitem__)[-_SHOWN_VARIABLES:]:
                rows[name].made_at = sites.line_of(holdings[name].values)
                rows[name].stored_at = stored_at(inner.get(name) or holdings[name].slot)
        if is_last:
            for name in sorted(rows, key=lambda name: -rows[name].host_bytes)[:_COMPARED_HOLDERS]:
                if rows[name].host_bytes >= _LEAST_COMPARED_BYTES:
                    rows[name].repeated_bytes = round(repeated_share(holdings[name].values) * rows[name].host_bytes)
        largest = max(rows, key=lambda name: rows[name].bytes, default=None)
        if largest is not None and largest not in self._grew | self._growing:
            rows[largest].made_at = allocated_at(self.counter.allocations_of(holdings[largest].storages.values()))
        self._sizes = {name: size for name, size in sizes.items() if not rows[name].is_partial}
        grew = self._grew | self._growing
        ranked = sorted(rows, key=lambda name: (name not in grew, -sizes[name][0] - 500 * sizes[name][1]))
        shown = [name for name in ranked if not holdings[name].slot.is_buffer][:_SHOWN_VARIABLES]
        shown += [name for name in ranked if holdings[name].slot.is_buffer][:_SHOWN_BUFFERS]
        census = Census(
            step=step,
            holders={name: rows[name] for name in shown},
            graphs_complete=found.graphs_complete,
            search_complete=found.search_complete,
        )
        return census, {key: storage for holding in holdings.values() for key, storage in holding.storages.items()}

    def _growing_part(self, name: str, holding: Counted) -> Slot | None:
        """The container that grows in each record, where the list of them does not."""
        length, counts = self._shapes[name]
        grown = (holding.inner_counts - counts).most_common(1)
        return holding.inner_slots[grown[0][0]] if grown and 0 < length == length_of(holding.slot.value) else None

    def garbage(self, step: int, reachable: set[int], device: torch.device | None) -> Garbage | None:
        found = find_garbage(step, self.graphs, reachable, device)
        if found is None:
            return None
        garbage, kind = found
        if self._sites and kind is self._garbage_kind and (line := self._sites.line_of_kind()):
            garbage.location, garbage.is_made_there = line, True
        if garbage.is_made_there or not self.tracing:
            self._growing.add(_GARBAGE)
        self._garbage_kind = kind
        return garbage

    def end(self) -> None:
        """tracemalloc slows Python down, so it runs only until each growing holder has been seen to grow."""
        self._grew |= self._growing
        if self.tracing:
            self._traced |= self._growing
            self._traced_steps += 1
            if self._traced_steps % budgets.TRACED_STEPS_IN_A_ROW == 0:
                self._traced |= self._grew
        self.tracing, self._sites = False, None
        self._wants_tracing = bool(self._grew - self._traced) and self._traced_steps < budgets.TRACED_STEPS

    def trace_next_step(self) -> None:
        """Call it last of all at the end of a step, so that the probe's own work is not traced."""
        if self._wants_tracing:
            self._promotions = promotions()
            self.tracing, self._wants_tracing = start_tracing(), False


def _is_known(tensor: torch.Tensor, table: StorageTable) -> bool:
    """Most tensors are, and naming their holders would be most of the work."""
    return isinstance(tensor, torch.nn.Parameter) or (
        tensor.grad_fn is None and all(map(table.storages.__contains__, map(id, storages_of(tensor))))
    )
