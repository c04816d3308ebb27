"""Finds forward passes that build autograd graphs for nothing, as an evaluation without no_grad does.

Eval mode alone proves nothing: people train in it, and attacks and saliency maps need gradients. So a pass that is
out of the ordinary gets a hook on each node of its graph, and is reported only if no backward pass ever calls one.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...recording.events import Event
from ...recording.memory_events import UnusedGraphs
from ...recording.places import here
from .. import budgets
from ..objects.graph import Graphs
from ..objects.storages import known_storages
from ..objects.training import Training
from ..tensors import size_of, tensors_in
from ..torch_internals import oldest_node
from .census import find_holdings


@dataclass
class _Pass:
    module: "weakref.ref[torch.nn.Module]"
    step: int
    location: str | None
    in_eval_mode: bool
    graph_bytes: int = 0
    oldest_node: int | None = None
    holder: str | None = None
    description: str | None = None
    is_used: bool = False

    def note_use(self, gradients: object) -> None:
        self.is_used = True


class GraphWatch:
    def __init__(self, write: Callable[[Event], None], training: Training, graphs: Graphs) -> None:
        self.write, self.training, self.graphs = write, training, graphs
        self._step = self._watched = 0
        # Forward passes since the last backward pass, and the most that an ordinary step has had.
        self._in_a_row = self._longest_row = self._usual_row = 0
        self._seen_training: set[int] = set()
        # Modules whose passes in eval mode have turned out to be used, or to build no graph.
        self._trusted: set[int] = set()
        # This step's passes, and the last step's: a GAN's generator is used after its critic has stepped.
        self._passes: list[_Pass] = []
        self._earlier: list[_Pass] = []

    def looks_like_evaluation(self, module: torch.nn.Module) -> bool:
        if module.training or id(module) in self._trusted:
            return False
        # Once no more passes are watched, a mistake would never be put right.
        return id(module) in self._seen_training and (bool(self._passes) or self._watched < budgets.WATCHED_PASSES)

    def forward(self, module: torch.nn.Module) -> bool:
        """A module is about to run with gradients on. True if `forward_ended` should be given its result."""
        self._in_a_row += 1
        if module.training:
            self._seen_training.add(id(module))
            is_unusual = self._step > 0 and self._in_a_row > self._usual_row
        else:
            is_unusual = id(module) not in self._trusted
        if (
            not is_unusual
            or len(self._passes) >= budgets.WATCHED_PASSES_A_STEP
            or self._watched >= budgets.WATCHED_PASSES
        ):
            return False
        self._watched += 1
        current = _Pass(weakref.ref(module), self._step, here().location, not module.training)
        if self._passes and self._passes[-1].location == current.location and not self._passes[-1].is_used:
            self._find_holder(self._passes[-1])
        self._passes.append(current)
        return True

    def forward_ended(self, result: object) -> None:
        current = self._passes[-1]
        nodes = list(self.graphs.nodes(tensors_in(result), set()))
        current.graph_bytes = size_of(known_storages(self.training).unclaimed(self.graphs.storages(nodes)))
        current.oldest_node = oldest_node(nodes)
        for node in nodes:
            node.register_prehook(current.note_use)

    def _find_holder(self, earlier: _Pass) -> None:
        """The variable that still leads to that pass's graph. One search a step is enough."""
        if earlier.oldest_node is None or earlier is not self._passes[0]:
            return
        held = find_holdings(self.graphs, known_storages(self.training)).held
        keepers = {name: item for name, item in held.items() if oldest_node(item.nodes) == earlier.oldest_node}
        if keepers:
            earlier.description = max(keepers, key=lambda name: len(keepers[name].nodes))
            earlier.holder = keepers[earlier.description].slot.name

    def backward(self) -> None:
        self._longest_row, self._in_a_row = max(self._longest_row, self._in_a_row), 0

    def stepped(self, steps: int) -> bool:
        """True if a pass that looked like evaluation was part of this step."""
        self._step, longest, self._longest_row = steps, self._longest_row, 0
        if steps == 1:
            self._usual_row = longest
        if not self._passes and not self._earlier:
            return False
        was_mistaken = False
        for item in self._passes:
            module = item.module()
            if item.in_eval_mode and module is not None and (item.is_used or not item.graph_bytes):
                was_mistaken |= item.is_used and self.looks_like_evaluation(module)
                self._trusted.add(id(module))
        if self._passes and all(item.is_used for item in self._passes):
            self._usual_row = max(self._usual_row, longest)
        self._report(self._earlier)
        self._earlier, self._passes = self._passes, []
        return was_mistaken

    def finish(self) -> None:
        self._report(self._earlier)
        self._report(self._passes)
        self._earlier, self._passes = [], []

    def _report(self, passes: list[_Pass]) -> None:
        """A lone pass is left out, unless its model was switched from training to eval mode for it."""
        unused = [item for item in passes if item.graph_bytes and not item.is_used]
        if not unused:
            return
        first, module = unused[0], unused[0].module()
        is_repeated = sum(item.location == first.location for item in unused) > 1
        if is_repeated or (first.in_eval_mode and id(module) in self._seen_training):
            self.write(
                UnusedGraphs(
                    step=first.step,
                    location=first.location,
                    in_eval_mode=first.in_eval_mode,
                    graph_bytes=first.graph_bytes,
                    holder=first.holder,
                    description=first.description,
                )
            )
