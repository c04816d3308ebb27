"""The one walk over live objects, and the search that finds which of the script's variables lead to tensors.

The search goes forwards from the running frames and the user's modules: gc.get_referrers misses running frames.
"""

import gc
import inspect
import itertools
import os
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...base.collector import collector_paused
from ...base.frames import frames, variables_of
from ...recording.places import is_ours, is_users
from .. import budgets
from .edges import ATTRIBUTE, INSIDE, ITEM, SCALARS, edges, is_bare_tensor, is_skipped, is_tensor, items_of, length_of

# A slot among more than this many waits for the second queue, and then for the third.
_CROWDS = (256, 4096)
# Iterators that can pile up what passes through them.
_HOARDERS = frozenset({itertools.cycle, type(itertools.tee(())[0]), types.GeneratorType})
# The kinds of slot that a search starts from.
VARIABLE, _UNNAMED = "variable", "unnamed"
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_MAIN = ("__main__", "__mp_main__")
# There are thousands, and looking into each again would take as long as the rest of a search.
_library_names: set[str] = set()


class _Pause:
    """Entered while the probe holds the script up. The searches inside share their time."""

    def __init__(self) -> None:
        self._is_on = False
        self._ends_at: float | None = None

    def __enter__(self) -> None:
        self._is_on, self._ends_at = True, None

    def __exit__(self, *error: object) -> None:
        self._is_on = False

    def deadline(self, seconds: float) -> float:
        now = time.thread_time()
        if not self._is_on:
            return now + seconds
        self._ends_at = self._ends_at or now + budgets.PAUSE_SECONDS
        return max(now + budgets.LEAST_SEARCH_SECONDS, min(now + seconds, self._ends_at))


PAUSE = _Pause()


@dataclass(slots=True)
class Slot:
    """One reference: a variable, an attribute or an item."""

    value: Any
    key: object
    kind: str
    parent: "Slot | None" = None
    # Of a local variable.
    function: str = ""
    depth: int = 0
    # How many like it there are: the product of the lengths of the containers on the way here.
    crowd: int = 1
    # More than 1 inside a container so long that only some of its items were followed.
    stands_for: float = 1

    @property
    def name(self) -> str:
        if self.parent is None:
            return str(self.key)
        if self.key is INSIDE:
            return self.parent.name
        key = repr(self.key)[:60] if type(self.key) in SCALARS else "..."
        owner = self.parent.name.removesuffix("._modules").removesuffix("._buffers")
        is_attribute = self.kind == ATTRIBUTE or owner != self.parent.name
        return f"{owner}.{self.key}" if is_attribute else f"{owner}[{key}]"

    @property
    def is_buffer(self) -> bool:
        return self.table == "_buffers"

    @property
    def table(self) -> str | None:
        """The name of the container that it is in. Comparing any other key than a str would run its __eq__."""
        key = self.parent.key if self.parent else None
        return key if type(key) is str else None

    @property
    def description(self) -> str:
        if self.key is INSIDE and self.parent is not None:
            return self.parent.description
        if self.is_buffer:
            return f"the buffer `{self.name}`"
        if self.parent is not None:
            return f"the {'attribute' if self.kind == ATTRIBUTE else 'container slot'} `{self.name}`"
        if self.kind == _UNNAMED:
            return f"the iterator `{self.name}`"
        return f"the local `{self.name}` of {self.function}()" if self.function else f"the global `{self.name}`"


def walk(queue: deque[Slot], follow: Callable[[Slot], list[Slot]], seen: dict[int, object]) -> Iterator[Slot]:
    """Every slot, breadth first. `follow` gives the slots inside one, and is asked once for each object.

    `seen` holds the objects too, so that no other can take an id.
    """
    while queue:
        slot = queue.popleft()
        yield slot
        if id(slot.value) not in seen:
            seen[id(slot.value)] = slot.value
            queue += follow(slot)


def contents(value: object, most_slots: int, items_to_follow: Callable[[object], int]) -> Iterator[Slot]:
    """A value and what it leads to. The walk does not go inside an object of which it is to follow no items."""

    def follow(slot: Slot) -> list[Slot]:
        nonlocal most_slots
        most_items = items_to_follow(slot.value) if most_slots > 0 else 0
        if not most_items:
            return []
        found = edges(slot.value, most_items)
        most_slots -= len(found)
        return [Slot(item, key, kind, slot) for key, kind, item in found]

    return walk(deque([Slot(value, type(value).__name__, VARIABLE)]), follow, {})


def leads_to(container: object, wanted: Callable[[object], bool]) -> bool:
    """Judges a long container by a few of its items. One that leads to nothing is data."""
    sample = [item for _, item in items_of(container, budgets.TRIED_ITEMS)]

    def items_to_follow(value: object) -> int:
        return budgets.TRIED_ITEMS if value is sample else 0 if value is container else 16

    return any(wanted(slot.value) for slot in contents(sample, budgets.TRIED_OBJECTS, items_to_follow) if slot.parent)


def _modules(users: bool) -> Iterator[tuple[str, dict[str, object]]]:
    """The names and globals of the user's own modules, or else of the libraries."""
    for name in [name for name in list(sys.modules) if not users or name not in _library_names]:
        module = sys.modules.get(name)
        if type(module) is types.ModuleType and type(file := vars(module).get("__file__", "")) is str:
            is_own = name in _MAIN or (bool(file) and is_users(file))
            if file and not is_own:
                _library_names.add(name)
            if is_own == users and not is_skipped(name):
                yield name, vars(module)


def _only_passes_on(filename: str) -> bool:
    """Our frames and torch's have only what the script handed them a moment ago."""
    return is_ours(filename) or filename.startswith(_TORCH)


def roots(everywhere: bool) -> Iterator[Slot]:
    """The user's variables first, so that what both reach goes by the user's name for it."""
    running = [
        frame for top in [sys._getframe(), *sys._current_frames().values()] for frame in reversed(list(frames(top)))
    ]
    functions = [
        frame
        for frame in dict.fromkeys(running)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not _only_passes_on(frame.f_code.co_filename)
    ]
    del running
    for users in (True, False):
        for name, table in _modules(users) if users or everywhere else ():
            prefix = "" if name in _MAIN else f"{name}."
            for key, value in list(table.items()):
                # Libraries have a hundred thousand functions and classes.
                is_code = type(value) is types.FunctionType or issubclass(type(value), type)
                if (users or not (is_code or type(value) in SCALARS)) and not key.startswith("__"):
                    yield Slot(value, prefix + key, VARIABLE)
        for frame in functions:
            if is_users(frame.f_code.co_filename) == users:
                function = frame.f_code.co_name
                # A library's wrapper has these only to pass them on.
                passed = () if users else inspect.getargs(frame.f_code)[1:]
                for key, value in variables_of(frame).items():
                    if key not in passed:
                        yield Slot(value, key, VARIABLE, None, function)


def _iterators() -> Iterator[Slot]:
    """A `for` loop keeps its iterator in no variable, so only the collector's list has it."""
    if sys.getallocatedblocks() > budgets.LISTED_BLOCKS:
        return
    for item in [item for item in gc.get_objects() if type(item) in _HOARDERS]:
        if type(item) is not types.GeneratorType:
            yield Slot(item, f"itertools.{type(item).__name__.lstrip('_')}", _UNNAMED)
        elif is_users(item.gi_code.co_filename):
            yield Slot(item, f"{item.__name__}()", _UNNAMED)


class Search:
    """Iterates over every slot whose value is wanted. Of those, it goes inside only tensors.

    Short names come first, and so does what few containers lead to: a large data set hides nothing beside it.
    With `everywhere` it starts from the libraries' globals too, and with `in_loops` from iterators that have no name.
    It does not go inside the containers in `known`.
    """

    def __init__(
        self,
        wanted: Callable[[object], bool],
        everywhere: bool = False,
        in_loops: bool = False,
        known: Sequence[object] = (),
    ) -> None:
        self._wanted, self._everywhere, self._in_loops, self._known = wanted, everywhere, in_loops, known
        # Known after the last slot. False if time ran out, or a long container was only sampled.
        self.is_complete = True
        self._ran_out_of_time = False
        self._queues = [deque[Slot]() for _ in range(len(_CROWDS) + 1)]
        # The queue that is being walked, and the references in a row of it that led to no tensor.
        self._queue = self._fruitless = 0
        # Since the clock was last read.
        self._work = 0

    def may_lack_others_like(self, slot: Slot) -> bool:
        """Whether time ran out before every item of the slot's container had been reached."""
        return self._ran_out_of_time and _queue_for(slot.crowd) >= max(1, self._queue)

    def __iter__(self) -> Iterator[Slot]:
        deadline = PAUSE.deadline(budgets.WIDE_SEARCH_SECONDS if self._everywhere else budgets.SEARCH_SECONDS)
        # So many new slots would set off a collection, which walks the script's whole heap.
        with collector_paused():
            self._queues[0] += (slot for slot in roots(self._everywhere) if type(slot.value) not in SCALARS)
            # A launcher's frames hold the script's globals, which are roots already.
            seen = {id(known): known for known in [*(table for _, table in _modules(users=True)), *self._known]}
            for number, queue in enumerate(self._queues):
                self._queue, self._fruitless = number, 0
                # They wait, so that one that a variable leads to goes by that name. Listing them is slow, too.
                if number == 1 and self._in_loops:
                    time_left = deadline - time.thread_time()
                    queue.extendleft(reversed(list(_iterators())))
                    deadline = PAUSE.deadline(time_left)
                yield from self._walk(queue, seen, deadline)
                if self._ran_out_of_time:
                    break
            for queue in self._queues:
                queue.clear()

    def _walk(self, queue: deque[Slot], seen: dict[int, object], deadline: float) -> Iterator[Slot]:
        wanted, is_leaf = self._wanted, False

        def follow(slot: Slot) -> list[Slot]:
            return [] if is_leaf else self._follow(slot)

        for slot in walk(queue, follow, seen):
            if wanted(slot.value):
                yield slot
                self._fruitless, is_leaf = 0, is_bare_tensor(slot.value) or not is_tensor(slot.value)
            elif is_tensor(slot.value):
                self._fruitless, is_leaf = 0, is_bare_tensor(slot.value)
            else:
                self._fruitless, is_leaf = self._fruitless + bool(self._queue), False
            self._work += 1
            if self._work > 200:
                self._work, self._ran_out_of_time = 0, time.thread_time() > deadline
            if self._ran_out_of_time or self._fruitless >= budgets.FRUITLESS_REFERENCES:
                self.is_complete = False
                return

    def _follow(self, slot: Slot) -> list[Slot]:
        """Slots in a crowd are put off to a later queue."""
        value, depth = slot.value, slot.depth + 1
        if depth > budgets.SEARCH_DEPTH:
            return []
        length, most_items = length_of(value), budgets.FOLLOWED_ITEMS
        crowd, stands_for = slot.crowd * min(max(1, length), budgets.SAMPLED_LENGTH), slot.stands_for
        self._work += length
        if length >= budgets.SAMPLED_LENGTH and not leads_to(value, lambda item: is_tensor(item) or self._wanted(item)):
            self.is_complete, most_items = False, 1
        elif length > budgets.FOLLOWED_ITEMS:
            self.is_complete = False
            stands_for *= length / max(1, len(items_of(value, budgets.FOLLOWED_ITEMS)))
        found = edges(value, most_items)
        if not found:
            return []
        if self._queue and not any(is_tensor(item) for _, _, item in found):
            self._fruitless += min(len(found), budgets.COUNTED_CHILDREN)
        inside: list[Slot] = []
        for_items = self._queues[later] if (later := _queue_for(crowd)) > self._queue else inside
        for key, kind, item in found:
            if kind == ITEM:
                for_items.append(Slot(item, key, kind, slot, "", depth, crowd, stands_for))
            else:
                inside.append(Slot(item, key, kind, slot, "", depth, slot.crowd, slot.stands_for))
        return inside


def _queue_for(crowd: int) -> int:
    return (crowd > _CROWDS[0]) + (crowd > _CROWDS[1])


def nearest_name(slot: Slot) -> Slot:
    """The innermost variable or attribute on the way to a slot."""
    while slot.kind == ITEM and slot.parent is not None and slot.table not in ("_buffers", "_modules"):
        slot = slot.parent
    return slot


def holder_of(slot: Slot) -> Slot:
    """The variable or attribute that a tensor's slot is in: `losses` for `losses[3]["value"]`."""
    slot = nearest_name(slot)
    # Records in a list, such as `history[3].output`, belong to the list.
    outer = slot
    while outer.parent is not None:
        if outer.kind == ITEM and (type(outer.key) is int or outer.key is INSIDE) and _are_records(outer.parent):
            return holder_of(outer)
        outer = outer.parent
    return slot


def _are_records(container: Slot) -> bool:
    """Of one class throughout, unlike a trainer's list of callbacks. Each of a module's hooks has its own name."""
    if type(container.key) is str and container.key.endswith("hooks"):
        return False
    return len({type(item) for _, item in items_of(container.value, 8)}) <= 1
