"""Walking autograd graphs. saved_tensors_hooks would be simpler, but it turns off autograd's in-place check."""

from collections.abc import Iterable, Iterator

import torch
from torch.autograd.graph import Node

from .. import budgets
from ..tensors import Storages, storages_of
from ..torch_internals import saved_tensors


class Graphs:
    def __init__(self) -> None:
        # Whether the script packs saved tensors itself, for versions of torch that cannot say so for each.
        self.hooks_in_use = False

    def nodes(self, tensors: Iterable[object], seen: set[Node]) -> Iterator[Node]:
        """Those not in `seen`, which they are added to, until that has budgets.GRAPH_NODES."""
        pending = [tensor.grad_fn for tensor in tensors if isinstance(tensor, torch.Tensor)]
        while pending and len(seen) < budgets.GRAPH_NODES:
            node = pending.pop()
            # A parameter's accumulator is shared by every step's graph.
            if node is not None and node not in seen and type(node).__name__ != "AccumulateGrad":
                seen.add(node)
                yield node
                pending += [following for following, _ in node.next_functions]

    def saved(self, node: Node) -> Iterator[torch.UntypedStorage]:
        for tensor in saved_tensors(node, self.hooks_in_use):
            if tensor is not None:
                yield from storages_of(tensor)

    def storages(self, nodes: Iterable[Node]) -> Storages:
        return {id(storage): storage for node in nodes for storage in self.saved(node)}
