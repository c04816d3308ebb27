"""Finding which of the script's variables lead to tensors.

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
from typing import Any, TypeGuard

import torch

from ...base.collector import collector_paused
from ...recording.places import frames, is_ours, is_users
from .references import INSIDE, MOST_ITEMS, SCALARS, is_skipped, items_of, length_of, references

# Of this thread's CPU time, with what the caller does with each slot.
_MOST_SECONDS, _MOST_SECONDS_EVERYWHERE = 0.25, 0.4
# Once the searches of one pause have run this long, each further one gets only the least.
_MOST_SECONDS_A_PAUSE, _LEAST_SECONDS = 0.5, 0.03
# A slot among more than this many waits for the second queue, and then for the third.
_CROWDS = (256, 4096)
# The rest of a later queue is taken for data after this many references in a row with no tensor.
_MOST_FRUITLESS, _MOST_COUNTED_CHILDREN = 50_000, 100
# A container this long is followed only if a few of its items, evenly spaced, lead to a tensor.
_LONG, _TRIED_ITEMS, _TRIED_OBJECTS = 1_000, 64, 2_000
_MAX_DEPTH = 12
# Iterators that can pile up what passes through them.
_HOARDERS = frozenset({itertools.cycle, type(itertools.tee(())[0]), types.GeneratorType})
# Listing this many takes up to 0.2 s, and cannot be cut short. Torch and a trainer's libraries have under 2 million.
_MOST_LISTED_BLOCKS = 3_000_000
_UNNAMED = "unnamed"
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
        self._ends_at = self._ends_at or now + _MOST_SECONDS_A_PAUSE
        return max(now + _LEAST_SECONDS, min(now + seconds, self._ends_at))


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
        is_attribute = self.kind == "attribute" or owner != self.parent.name
        return f"{owner}.{self.key}" if is_attribute else f"{owner}[{key}]"

    @property
    def is_buffer(self) -> bool:
        return self.parent is not None and _is_module_table(self.parent.key) and self.parent.key == "_buffers"

    @property
    def description(self) -> str:
        if self.key is INSIDE and self.parent is not None:
            return self.parent.description
        if self.is_buffer:
            return f"the buffer `{self.name}`"
        if self.parent is not None:
            return f"the {'attribute' if self.kind == 'attribute' else 'container slot'} `{self.name}`"
        if self.kind == _UNNAMED:
            return f"the iterator `{self.name}`"
        return f"the local `{self.name}` of {self.function}()" if self.function else f"the global `{self.name}`"


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    # Not isinstance, which asks a proxy for its __class__.
    return issubclass(type(value), torch.Tensor)


def is_bare_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Most of what a search meets is a tensor with no attributes."""
    return (type(value) is torch.Tensor or type(value) is torch.nn.Parameter) and not vars(value)


def _locals_of(frame: types.FrameType) -> dict[str, object]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps that snapshot, which would outlive the script's own `del`.
    # A fourth reference means that the script holds it too, from locals().
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables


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
                    yield Slot(value, prefix + key, "variable")
        for frame in functions:
            if is_users(frame.f_code.co_filename) == users:
                function = frame.f_code.co_name
                # A library's wrapper has these only to pass them on.
                passed = () if users else inspect.getargs(frame.f_code)[1:]
                for key, value in _locals_of(frame).items():
                    if key not in passed:
                        yield Slot(value, key, "variable", None, function)


def _iterators() -> Iterator[Slot]:
    """A `for` loop keeps its iterator in no variable, so only the collector's list has it."""
    if sys.getallocatedblocks() > _MOST_LISTED_BLOCKS:
        return
    for item in [item for item in gc.get_objects() if type(item) in _HOARDERS]:
        if type(item) is not types.GeneratorType:
            yield Slot(item, f"itertools.{type(item).__name__.lstrip('_')}", _UNNAMED)
        elif is_users(item.gi_code.co_filename):
            yield Slot(item, f"{item.__name__}()", _UNNAMED)


class Search:
    """Slots to iterate over. What few containers lead to comes first, so a large data set hides nothing beside it."""

    def __init__(
        self, wanted: Callable[[object], bool], everywhere: bool, in_loops: bool, known: Sequence[object]
    ) -> None:
        self._wanted, self._everywhere, self._in_loops, self._known = wanted, everywhere, in_loops, known
        # Known after the last slot. False if time ran out, or a long container was only sampled.
        self.is_complete = True
        self._out_of_time_in: int | None = None

    def __iter__(self) -> Iterator[Slot]:
        return self._run()

    def may_lack_others_like(self, slot: Slot) -> bool:
        """Whether time ran out before every item of the slot's container had been reached."""
        return self._out_of_time_in is not None and _queue_for(slot.crowd) >= max(1, self._out_of_time_in)

    def _run(self) -> Iterator[Slot]:
        deadline = PAUSE.deadline(_MOST_SECONDS_EVERYWHERE if self._everywhere else _MOST_SECONDS)
        # So many new slots would set off a collection, which walks the script's whole heap.
        with collector_paused():
            first = deque(slot for slot in roots(self._everywhere) if type(slot.value) not in SCALARS)
            queues = [first, *(deque[Slot]() for _ in _CROWDS)]
            # A launcher's frames hold the script's globals, which are roots already.
            seen: dict[int, object] = {id(table): table for _, table in _modules(users=True)}
            seen.update((id(container), container) for container in self._known)
            work = 0
            for number, queue in enumerate(queues):
                # They wait, so that one that a variable leads to goes by that name. Listing them is slow, too.
                if number == 1 and self._in_loops:
                    time_left = deadline - time.thread_time()
                    queue.extendleft(reversed(list(_iterators())))
                    deadline = PAUSE.deadline(time_left)
                fruitless = 0
                while queue and fruitless < _MOST_FRUITLESS:
                    slot = queue.popleft()
                    is_wanted = self._wanted(slot.value)
                    if is_wanted:
                        yield slot
                    fruitless = 0 if is_wanted or not number or is_tensor(slot.value) else fruitless + 1
                    is_leaf = is_bare_tensor(slot.value) or (is_wanted and not is_tensor(slot.value))
                    if not is_leaf and id(slot.value) not in seen:
                        seen[id(slot.value)] = slot.value
                        children = self._children(slot)
                        for child in children:
                            queues[max(number, _queue_for(child.crowd))].append(child)
                        if number and not any(is_tensor(child.value) for child in children):
                            fruitless += min(len(children), _MOST_COUNTED_CHILDREN)
                        work += length_of(slot.value)
                    work += 1
                    if work > 200:
                        work = 0
                        if time.thread_time() > deadline:
                            self.is_complete, self._out_of_time_in = False, number
                            return
                self.is_complete &= not queue

    def _children(self, slot: Slot) -> list[Slot]:
        if slot.depth >= _MAX_DEPTH:
            return []
        length, is_data = length_of(slot.value), False
        crowd, stands_for = slot.crowd * max(1, length), slot.stands_for
        if length >= _LONG:
            is_data = not self._leads_anywhere(slot.value)
            self.is_complete &= not is_data and length <= MOST_ITEMS
            crowd = slot.crowd * _LONG
            if length > MOST_ITEMS and not is_data:
                stands_for *= length / max(1, len(items_of(slot.value, MOST_ITEMS)))
        found = references(slot.value, 1 if is_data else MOST_ITEMS)
        return [
            Slot(value, key, kind, slot, "", slot.depth + 1, crowd, stands_for)
            if kind == "item"
            else Slot(value, key, kind, slot, "", slot.depth + 1, slot.crowd, slot.stands_for)
            for key, kind, value in found
        ]

    def _leads_anywhere(self, container: object) -> bool:
        values = [value for _, value in items_of(container, _TRIED_ITEMS)]
        seen = {id(container)}
        for value in values:
            if type(value) in SCALARS or id(value) in seen:
                continue
            if is_tensor(value) or self._wanted(value):
                return True
            seen.add(id(value))
            if len(values) < _TRIED_OBJECTS:
                values += [inner for _, _, inner in references(value, 16)]
        return False


def _queue_for(crowd: int) -> int:
    return (crowd > _CROWDS[0]) + (crowd > _CROWDS[1])


def search(
    wanted: Callable[[object], bool], everywhere: bool = False, in_loops: bool = False, known: Sequence[object] = ()
) -> Search:
    """Every slot whose value is wanted, short names first. Of those, the search goes inside only tensors.

    With `everywhere`, it starts from the libraries' globals too, and with `in_loops` from iterators that have no name.
    It does not go inside the containers in `known`. It is bounded in time: see `Search.is_complete`.
    """
    return Search(wanted, everywhere, in_loops, known)


def nearest_name(slot: Slot) -> Slot:
    """The innermost variable or attribute on the way to a slot."""
    while slot.kind == "item" and slot.parent is not None and not _is_module_table(slot.parent.key):
        slot = slot.parent
    return slot


def holder_of(slot: Slot) -> Slot:
    """The variable or attribute that a tensor's slot is in: `losses` for `losses[3]["value"]`."""
    slot = nearest_name(slot)
    # Records in a list, such as `history[3].output`, belong to the list.
    outer = slot
    while outer.parent is not None:
        if outer.kind == "item" and (type(outer.key) is int or outer.key is INSIDE) and _are_records(outer.parent):
            return holder_of(outer)
        outer = outer.parent
    return slot


def _is_module_table(key: object) -> bool:
    # Comparing any other key would run its __eq__.
    return type(key) is str and key in ("_buffers", "_modules")


def _are_records(container: Slot) -> bool:
    """Of one class throughout, unlike a trainer's list of callbacks. Each of a module's hooks has its own name."""
    if type(container.key) is str and container.key.endswith("hooks"):
        return False
    return len({type(item) for _, item in items_of(container.value, 8)}) <= 1
