"""Tells which samples a loader has handed out, and whether its workers draw random numbers to make them."""

import collections
import weakref
from typing import Any

from ...checkpoints.tensors.digests import combined
from ...recording.state_events import GENERATOR, Batch
from .. import budgets
from ..objects.edges import length_of
from ..objects.search import contents
from ..torch_internals import batches_of_workers
from .roles import generator_state, global_generators, role_of
from .values import Describer, is_numpy, is_plain, is_tensor


class Batches:
    """Workers read ahead, so a batch's indices were asked for some time before it is handed out."""

    def __init__(self) -> None:
        self._asked: weakref.WeakKeyDictionary[object, collections.deque[str | None]] = weakref.WeakKeyDictionary()
        self._handed_out: collections.deque[Batch] = collections.deque(maxlen=budgets.NOTED_BATCHES)

    def asked(self, iterator: object, indices: object) -> None:
        asked = self._asked.setdefault(iterator, collections.deque(maxlen=budgets.BATCHES_AHEAD))
        numbers = _plain(indices)
        # A data set that is only iterated over has no indices.
        has_none = numbers is None or (isinstance(numbers, list) and None in numbers)
        asked.append(None if has_none else f"{combined(numbers):x}")

    def handed_out(self, iterator: object) -> None:
        asked = self._asked.get(iterator, collections.deque())
        done, ahead = batches_of_workers(iterator) or (None, 0)
        self._handed_out.append(Batch(indices=asked[-ahead - 1] if ahead < len(asked) else None, of_workers=done))

    def take(self) -> list[Batch]:
        """Those since it was last asked."""
        taken = list(self._handed_out)
        self._handed_out.clear()
        return taken


def _plain(indices: Any) -> object:
    if type(indices) is list:
        return [_plain(item) for item in indices]
    if is_tensor(indices) or is_numpy(indices):
        return indices.tolist()
    return indices if is_plain(indices) else None


def worker_generators(dataset: object) -> dict[str, str]:
    """A digest of each generator that a worker may draw from: the global ones, and those of its data set."""
    slots = contents(dataset, budgets.TRIED_OBJECTS, lambda value: 1 if length_of(value) > 16 else 16)
    own = [(slot.name, slot.value) for slot in slots if role_of(slot.value) == GENERATOR]
    describer = Describer(for_watch=False)
    states = {name: describer.describe(generator_state(item), "rng") for name, item in [*global_generators(), *own]}
    return {name: state.digest for name, state in states.items() if state}
