"""What-ifs: the requests that a slightly different program would have made. Positions stay those of the trace."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ...base.errors import UsageError
from ...base.strategies import SAFE_RESUME, STRATEGIES
from .cache import pool_of
from .requests import EMPTY_CACHE, Request, Requests
from .settings import SMALL_REQUEST
from .trace import ALLOC, FREE, WAIT

_ENDINGS = ("kept", "del", "del-empty")
FORECAST_STRATEGIES = (
    *(f"{place}-{ending}" for place in ("saved", "cuda", "cpu", "weights") for ending in _ENDINGS),
    "mmap",
    SAFE_RESUME,
)


@dataclass(frozen=True)
class TrainingState:
    """What a checkpoint of a fresh run would hold. `Trace.allocations_at` turns addresses into allocations."""

    # The position where a resume would load: the model and optimizer are built, and training has not begun.
    load_at: int
    # The allocations of the model's state dict, in its order.
    weights: Sequence[int]
    # Those of the optimizer's state after its first step, in the order of its state dict.
    optimizer_state: Sequence[int]
    # The sizes of state tensors on the host, such as Adam's step counters. map_location="cuda" moves them.
    host_state_bytes: Sequence[int] = ()


def with_expandable_segments(requests: Requests) -> Requests:
    """The same program with `expandable_segments:True`."""
    if requests.settings.expandable:
        return requests
    blocks = [(*block, segment.pool) for segment in requests.inherited for block in segment.blocks]
    first = [(ALLOC, allocation, size, pool, allocation) for allocation, _, size, pool in blocks]
    edited = replace(requests, settings=replace(requests.settings, expandable=True), inherited=[])
    return edited.replaced(_merged(first, requests)) if first else edited


def without_allocations(requests: Requests, allocations: Collection[int]) -> Requests:
    """The program that never makes `allocations`, such as the tensors of a checkpoint that it keeps."""
    dropped = set(allocations)
    inherited = [
        segment._replace(blocks=[block for block in segment.blocks if block[0] not in dropped])
        for segment in requests.inherited
    ]
    kept = (request for request in requests if request[0] == EMPTY_CACHE or request[1] not in dropped)
    return replace(requests, inherited=inherited).replaced(kept)


def never_freed(requests: Requests, allocations: Collection[int]) -> dict[int, int]:
    """The size of each of `allocations` that is alive at the end, in the order in which they were made."""
    sizes = {}
    for kind, allocation, size, _, _ in requests:
        if kind == ALLOC and allocation in allocations:
            sizes[allocation] = size
        elif kind in (FREE, WAIT):
            sizes.pop(allocation, None)
    return sizes


def without_span(requests: Requests, start: int, end: int) -> Requests:
    """The program without the work between two positions, such as an evaluation. What that leaves behind stays."""
    made = {request[1] for request in requests if request[0] == ALLOC and start <= request[4] < end}
    dropped = {request[1] for request in requests if request[0] in (FREE, WAIT) and request[4] < end} & made

    def stays(request: Request) -> bool:
        kind, allocation, _, _, position = request
        return not start <= position < end if kind == EMPTY_CACHE else allocation not in dropped

    return requests.replaced(filter(stays, requests))


def made_later(requests: Requests, allocations: Sequence[int], position: int) -> Requests:
    """The program that makes `allocations`, in that order, only at `position`. They must all be live there."""
    wanted = set(allocations)
    made = {request[1]: request for request in requests if request[0] == ALLOC and request[1] in wanted}
    moved = [(*made[allocation][:4], position) for allocation in allocations if allocation in made]
    others = (request for request in requests if request[0] != ALLOC or request[1] not in made)
    return requests.replaced(_merged(moved, others))


def resumed(requests: Requests, strategy: str, state: TrainingState) -> Requests:
    """The requests of resuming, made from those of a fresh run that took at least two optimizer steps.

    Args:
        requests: The fresh run's, from `verify`.
        strategy: One of `FORECAST_STRATEGIES`.
        state: Where the load would be, and what it would load.
    """
    if strategy not in FORECAST_STRATEGIES:
        raise UsageError(f"There is no forecast for {strategy!r}. Choose from: {', '.join(FORECAST_STRATEGIES)}.")
    blocks = _blocks(requests, {*state.weights, *state.optimizer_state})
    if strategy == SAFE_RESUME:
        # It loads weights in place, and places optimizer state when a fresh optimizer would make it.
        return requests
    chosen = STRATEGIES[strategy]
    on_device = chosen.loads_to in ("saved", "cuda")
    optimizer_state = [] if chosen.file == "weights" else list(dict.fromkeys(state.optimizer_state))
    at = state.load_at
    # New allocations get negative names, which no event has.
    lowest_name = min([0, *requests.ranks, *(request[1] for request in requests)])
    load: list[Request] = []

    def allocate(size: int, small_pool: bool) -> int:
        # A load runs on the stream that built the model.
        stream = blocks[state.weights[0]][1] // 2 if state.weights else 0
        name = lowest_name - 1 - len(load)
        load.append((ALLOC, name, size, pool_of(stream, small_pool), at))
        return name

    def copy_of(allocation: int) -> int:
        size, pool = blocks[allocation]
        return allocate(size, bool(pool & 1))

    weight_copies = [copy_of(weight) for weight in dict.fromkeys(state.weights)] if on_device else []
    # An optimizer adopts loaded tensors that are already on the device, so its state exists once either way.
    loaded_as = {allocation: copy_of(allocation) for allocation in optimizer_state}
    if chosen.loads_to == "cuda":
        for size in map(requests.settings.block_bytes, state.host_state_bytes):
            allocate(size, size <= SMALL_REQUEST)
    # Some optimizers make their state in the constructor. The load replaces it.
    load += [(FREE, allocation, 0, 0, at) for allocation in optimizer_state if allocation < at]
    if not chosen.keeps_dict:
        load += [(FREE, name, 0, 0, at) for name in weight_copies]
    if strategy.endswith("-empty"):
        load.append((EMPTY_CACHE, 0, 0, 0, at))

    def training() -> Iterable[Request]:
        for request in requests:
            kind, allocation, size, pool, position = request
            if kind == EMPTY_CACHE or allocation not in loaded_as or position < at:
                yield request
            elif kind != ALLOC and not (on_device and chosen.keeps_dict):
                yield kind, loaded_as[allocation], size, pool, position

    return requests.replaced(_merged(load, training()))


def _blocks(requests: Requests, allocations: set[int]) -> dict[int, tuple[int, int]]:
    """Each allocation's size and pool."""
    blocks = {name: (size, segment.pool) for segment in requests.inherited for name, _, size in segment.blocks}
    blocks |= {name: (size, pool) for kind, name, size, pool, _ in requests if kind == ALLOC and name in allocations}
    if unknown := allocations - blocks.keys():
        raise UsageError(f"The trace has no allocation at position {min(unknown)}. Use Trace.allocations_at.")
    return blocks


def _merged(added: Iterable[Request], requests: Iterable[Request]) -> Iterable[Request]:
    """In order of position. An added request goes before the others of its position."""
    return heapq.merge(added, requests, key=lambda request: request[4])
