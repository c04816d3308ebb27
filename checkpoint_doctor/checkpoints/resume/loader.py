"""Real values from the nodes of an index."""

from typing import Any

import torch

from ...base.errors import UnreadableError
from ..index import CompoundTensor, DenseTensor, Global, Placeholder, SavedTensor
from ..live.plain_values import TAG, is_encoded_class
from ..tensors.pieces import Copy, copies_into
from ..tensors.transfer import transfer
from ..tree import walk
from .values.receiver import Receiver
from .values.tensors import Allocate, Views
from .values.walk import Walk


class Loader:
    """Tensors are allocated as they are met, and filled together by `finish`, so that many share one transfer.

    With a `receiver` no placeholder comes out: each is rebuilt, or the load is refused.
    """

    def __init__(self, verify: bool, tagged: bool = False, receiver: Receiver | None = None) -> None:
        self.verify, self.tagged, self.receiver = verify, tagged, receiver
        self.views = Views()
        # What came back in place of encoded values that cannot be made here, and why.
        self.stand_ins: set[str] = set()
        # The names of the tensors to scan, and of those that were not finite, with whether they had NaN.
        self.scanned: set[str] = set()
        self.non_finite: dict[str, bool] = {}
        self._copies: list[Copy] = []

    def is_encoded(self, node: dict[object, object]) -> bool:
        """Whether this dict is how save_checkpoint wrote some other kind of value."""
        return self.tagged and TAG in node

    def fill(self, name: str, saved: SavedTensor, target: torch.Tensor) -> None:
        if not target.is_meta:
            self._copies += copies_into(name, saved, target)

    def finish(self) -> None:
        copies, self._copies = self._copies, []
        for copy in copies:
            copy.is_scanned = copy.name in self.scanned
        if copies:
            self.non_finite |= transfer(copies, self.verify)

    def begin(
        self,
        name: str,
        node: object,
        allocate: Allocate | None = None,
        own: object = None,
        made: dict[int, Any] | None = None,
    ) -> Any:
        """The node's value. Its tensors hold their data only after `finish`.

        `own` is what the receiver has in this value's place. Calls that share `made` give one object for one node.
        """
        try:
            return Walk(self, allocate, {} if made is None else made).value(name, node, own)
        except RecursionError:
            raise UnreadableError(f"{name} nests too deeply to be rebuilt.") from None

    def load(self, name: str, node: object, allocate: Allocate | None = None, own: object = None) -> Any:
        value = self.begin(name, node, allocate, own)
        self.finish()
        return value


def names_a_class(root: object) -> bool:
    """Whether loading this part of an index may need a class or a function."""
    return any(
        isinstance(node, Placeholder | Global)
        or (isinstance(node, CompoundTensor) and node.kind == "subclass")
        or (isinstance(node, DenseTensor) and node.subclass is not None)
        or is_encoded_class(node)
        for _, node in walk(root)
    )
