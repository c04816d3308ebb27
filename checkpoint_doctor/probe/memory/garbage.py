"""Finds tensors that only a reference cycle keeps alive.

It reckons as Python's collector does, but frees nothing: running the collector would change the memory that is being
measured, and would walk the whole heap. An object is reachable if it has more references than the objects that are
looked at account for, or if a reachable one refers to it.
"""

import gc
import sys
import types
from collections import Counter

import torch

from ...base.collector import collector_paused
from ...recording.memory_events import Garbage
from ...recording.places import is_users, label
from .. import budgets
from ..objects.edges import attributes_of, is_tensor, length_of
from ..objects.graph import Graphs
from ..tensors import bytes_on, distinct_storages
from .allocation_sites import Kind, kind_of, newest_objects

# For each object's id, the ids of those that it refers to.
Edges = dict[int, list[int]]


def find_garbage(
    step: int, graphs: Graphs, reachable: set[int], device: torch.device | None
) -> tuple[Garbage, Kind] | None:
    """Also gives the kind of object that the cycles run through.

    Storages in `reachable` are left out, since collecting the garbage would not free them.
    """
    with collector_paused():
        objects, edges = _unreachable()
    tensors = [item for item in objects.values() if is_tensor(item)]
    found = distinct_storages(tensors) | graphs.storages(graphs.nodes(tensors, set()))
    storages = {key: storage for key, storage in found.items() if key not in reachable}
    nbytes = bytes_on(storages.values(), device)
    if not nbytes:
        return None
    in_cycles = _cycles_above({id(tensor) for tensor in tensors}, edges)
    member = _most_telling([objects[key] for key in in_cycles])
    name, description = _describe(member, in_cycles)
    garbage = Garbage(
        step=step,
        bytes=nbytes,
        tensors=len(storages),
        description=description,
        name=name,
        location=_defined_at(member),
        is_made_there=False,
    )
    return garbage, kind_of(member)


def _unreachable() -> tuple[dict[int, object], Edges]:
    objects = {id(item): item for item in newest_objects()}
    # A new object that only the table refers to shows how many references the counting itself adds.
    objects[0] = []
    outside = {key: sys.getrefcount(objects[key]) for key in objects}
    ours = outside[0]
    edges: Edges = {}
    for key, item in objects.items():
        referents = gc.get_referents(item) if length_of(item) < budgets.GARBAGE_CONTAINER_LENGTH else []
        edges[key] = [target for target in map(id, referents) if target in objects]
        for target in edges[key]:
            outside[target] -= 1
    alive = {0} | {key for key, count in outside.items() if count > ours}
    dead = objects.keys() - _reached_from(alive, edges)
    found = {key: objects[key] for key in dead}
    # The table lists the cell of its own variable, so it would be a cycle that keeps the script's newest tensors.
    objects.clear()
    return found, {key: [to for to in edges[key] if to in dead] for key in dead}


def _reached_from(starts: set[int], edges: Edges) -> set[int]:
    reached, pending = set(starts), list(starts)
    while pending:
        new = set(edges.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached


def _cycles_above(tensors: set[int], edges: Edges) -> set[int]:
    """The objects that lead to these tensors, without those that only hang from a cycle."""
    referrers: Edges = {}
    for key, targets in edges.items():
        for target in targets:
            referrers.setdefault(target, []).append(key)
    above = _reached_from(tensors, referrers)
    ways_on = {key: sum(target in above for target in edges[key]) for key in above}
    ends = [key for key, count in ways_on.items() if not count]
    for end in ends:
        for key in referrers.get(end, ()):
            ways_on[key] -= 1
            if not ways_on[key]:
                ends.append(key)
    return above.difference(ends) or above


def _autograd_function(item: object) -> type[torch.autograd.Function] | None:
    """The custom function whose `ctx` this is."""
    return vars(type(item)).get("_forward_cls")


def _code_of(item: object) -> types.CodeType | None:
    if type(item) is types.FrameType:
        return item.f_code
    if type(item) is types.FunctionType:
        return item.__code__
    if function := _autograd_function(item):
        return _code_of(function.forward)
    methods = (value for value in vars(type(item)).values() if type(value) is types.FunctionType)
    return next((method.__code__ for method in methods), None)


def _most_telling(members: list[object]) -> object:
    """One of the commonest kind: of the user's own if there are any, or else of a library's."""

    def kind(item: object) -> tuple[bool, bool, type, types.CodeType | None]:
        code = _code_of(item)
        is_own = is_users(code.co_filename) if code else type(item).__module__ == "__main__"
        return is_own, code is not None, type(item), code

    kinds = [kind(item) for item in members]
    counts = Counter(kinds)
    best = max(counts, key=lambda kind: (kind[:2], counts[kind]))
    return members[kinds.index(best)]


def _describe(item: object, in_cycles: set[int]) -> tuple[str, str]:
    """A name, and a description."""
    if type(item) is types.FrameType:
        name = item.f_code.co_name
        return name, f"finished calls of {name}(), which an exception or a frame in one of their variables refers to"
    if type(item) is types.FunctionType:
        return item.__name__, f"the inner function {item.__name__}(), whose closure refers back to it"
    name = type(item).__name__
    links = [key for key, value in attributes_of(item).items() if id(value) in in_cycles]
    if function := _autograd_function(item):
        kept = f"`ctx.{links[0]}`" if links else "`ctx`"
        return function.__name__, f"{kept} of `{function.__name__}`, which should use ctx.save_for_backward()"
    return name, f"`{name}` objects" + (f", through their attribute `{links[0]}`" if links else "")


def _defined_at(item: object) -> str | None:
    code = _code_of(item)
    return label(code.co_filename, code.co_firstlineno) if code else None
