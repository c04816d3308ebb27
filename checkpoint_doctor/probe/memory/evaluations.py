"""Finds what piles up from batch to batch of an evaluation."""

from collections.abc import Callable

from ...base.text import MIB
from ...recording.events import Event
from ...recording.memory_events import EvaluationBatches
from ...recording.places import here
from .. import budgets
from ..objects.graph import Graphs
from ..objects.storages import known_storages
from ..recorder.phases import EVALUATION, Phases
from ..recorder.settings import first_shape
from .allocation_sites import allocated_at, stored_at
from .census import find_holdings


class Evaluations:
    def __init__(self, write: Callable[[Event], None], phases: Phases, graphs: Graphs) -> None:
        self.write, self.phases, self.graphs = write, phases, graphs
        self._count = self._step = self._batches = self._searches = 0
        self._is_followed = False
        self._at_first_batch = self._largest_rise = 0
        # At this evaluation's last search: its batch, and each holder's bytes.
        self._searched_at = 0
        self._sizes: dict[str, int] = {}

    def begin(self, step: int) -> bool:
        """True for those that are followed: the first few, and then ever fewer. Some runs have one at each step."""
        self._count += 1
        self._step, self._batches, self._searched_at = step, 0, 0
        self._is_followed = self._count <= 3 or self._count.bit_count() == 1
        return self._is_followed

    def batch(self, inputs: object) -> None:
        """The model is about to run. Memory is read before batches 1, 2, 3, 5, 9, 17 and so on."""
        done, self._batches = self._batches, self._batches + 1
        if not self._is_followed or done.bit_count() > 1:
            return
        event = EvaluationBatches(
            step=self._step, batches=done, batch_shape=first_shape(inputs), location=here().location
        )
        if not done:
            self.write(event)
            return
        self.phases.switch(EVALUATION)
        allocated = self.phases.last.allocated or 0
        if done == 1:
            self._at_first_batch = allocated
        rise = allocated - self._at_first_batch
        # A later evaluation is searched only once it has outgrown the earlier ones.
        if rise > max(MIB, self._largest_rise // 2) and self._searches < budgets.EVALUATION_SEARCHES:
            self._largest_rise = max(rise, self._largest_rise)
            self._search(event)

    def _search(self, event: EvaluationBatches) -> None:
        self._searches += 1
        held = find_holdings(self.graphs, known_storages(self.phases.training)).held
        sizes = {name: item.row(self.phases.device).bytes for name, item in held.items() if not item.is_partial}
        rises = {name: nbytes - self._sizes.get(name, 0) for name, nbytes in sizes.items()}
        name = max(rises, key=rises.__getitem__, default=None)
        if self._searched_at and name is not None and rises[name] > 0:
            event.holder, event.description, event.bytes = held[name].slot.name, name, sizes[name]
            event.bytes_a_batch = rises[name] // (event.batches - self._searched_at)
            allocations = self.phases.counter.allocations_of(held[name].storages.values())
            event.stored_at = stored_at(held[name].slot) or allocated_at(allocations)
            self.write(event)
        self._searched_at, self._sizes = event.batches, sizes
