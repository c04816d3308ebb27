"""Replays requests under a memory limit, and finds the limit that they need."""

from dataclasses import dataclass, replace

from .cache import Cache
from .requests import Requests
from .settings import MAX_BYTES, SEGMENT_UNIT, round_up
from .trace import ALLOC, FREE, WAIT, ReplayError

# How many requests a search may replay before it starts to skip limits. It is about a second's work.
SEARCH_EFFORT = 1_000_000
_FEWEST_REPLAYS = 12
_STAGES = 32


@dataclass(frozen=True)
class Replay:
    fits: bool
    # Up to the request that failed, if one did.
    peak_reserved_bytes: int


@dataclass(frozen=True)
class Need:
    # The smallest limit from which every larger one fits too.
    needed_bytes: int
    # The peak with no limit, which is what nvidia-smi follows.
    reserved_bytes: int
    # The widest range of limits above the need that was not replayed. 0 if every limit was covered.
    skipped_bytes: int


def replay(requests: Requests, limit_bytes: int | None = None) -> Replay:
    """Runs `requests` through the model, with the allocator held to `limit_bytes`, or with no limit."""
    replayer = _Replayer(requests, stages=1)
    fits = replayer.fits(MAX_BYTES if limit_bytes is None else limit_bytes)
    return Replay(fits, replayer.cache.peak_reserved)


def find_need(requests: Requests, effort: int = SEARCH_EFFORT) -> Need:
    """The memory that `requests` need.

    A run can fit under one limit and fail under a higher one, so bisection gives wrong answers. This walks down from
    the top. Each replay shows how far the limit could drop with no effect, and the next one starts just below that.

    Args:
        requests: From `verify`, or from an edit.
        effort: About how many requests to replay in all. Where every limit would take more, they are sampled evenly.
    """
    floor = peak_live_bytes(requests)
    need = _search(requests, floor, effort)
    inherited_ranks = {name: rank for name, rank in requests.ranks.items() if name < 0}
    if len(inherited_ranks) == len(requests.ranks):
        return need
    # Ties go by address, and the driver gives other addresses in another run. Usually each segment lies below the
    # last, so that order must fit as well as the recorded one.
    usual = _search(replace(requests, ranks=inherited_ranks), floor, effort)
    skipped = max(need.skipped_bytes, usual.skipped_bytes)
    return Need(max(need.needed_bytes, usual.needed_bytes), need.reserved_bytes, skipped)


def _search(requests: Requests, floor: int, effort: int) -> Need:
    replayer = _Replayer(requests, _STAGES)
    if not replayer.fits(MAX_BYTES):
        raise ReplayError("Nothing is forecast for this run, because it asks for more memory than any card has.")
    reserved = replayer.cache.peak_reserved
    fitting = replayer.lowest_same_limit()
    effort = max(effort, _FEWEST_REPLAYS * len(requests))
    skipped = 0
    while fitting > 0:
        replays_left = max((effort - replayer.work) // replayer.usual_work(), 4)
        step = max((fitting - floor) // replays_left // SEGMENT_UNIT * SEGMENT_UNIT, 1)
        if not replayer.fits(fitting - step):
            fitting, gap = _edge(replayer, fitting - step, fitting)
            return Need(fitting, reserved, max(skipped, gap))
        skipped = max(skipped, _limits_between(fitting - step, fitting))
        fitting = replayer.lowest_same_limit()
    return Need(0, reserved, skipped)


def _limits_between(low: int, high: int) -> int:
    return max(high - low - SEGMENT_UNIT, 0)


def _edge(replayer: "_Replayer", failing: int, fitting: int) -> tuple[int, int]:
    """Narrows the last step of a search that skipped limits. Gives the need, and the widest range skipped here."""
    skipped = 0
    while fitting - failing > 1:
        middle = min(round_up((failing + fitting) // 2, SEGMENT_UNIT), fitting - 1)
        if replayer.fits(middle):
            skipped = max(skipped, _limits_between(middle, fitting))
            fitting = replayer.lowest_same_limit()
            if fitting <= failing:
                return failing + 1, skipped
        else:
            failing = middle
    return fitting, skipped


def peak_live_bytes(requests: Requests) -> int:
    """The most that the tensors alone take."""
    sizes = {allocation: size for segment in requests.inherited for allocation, _, size in segment.blocks}
    live = peak = sum(sizes.values())
    for kind, allocation, size, _, _ in requests:
        if kind == ALLOC:
            sizes[allocation] = size
            live += size
            peak = max(peak, live)
        elif kind in (FREE, WAIT):
            live -= sizes.pop(allocation, 0)
    return peak


class _Replayer:
    """Replays under one limit after another, starting each time from the last stage that the new limit leaves alone."""

    def __init__(self, requests: Requests, stages: int) -> None:
        self._requests = requests
        self._stage_length = max(-(-len(requests) // stages), 256)
        self.cache = requests.new_cache()
        # Inherited segments that are in use cannot be given back, whatever the limit.
        self._pinned = sum(segment.nbytes for segment in requests.inherited if segment.blocks)
        # The allocator at the start of each stage, and the limit that it got there under.
        self._saved: list[tuple[Cache, int]] = [(self.cache, MAX_BYTES)]
        self.work = 0
        self._replays = 0

    def usual_work(self) -> int:
        return max(self.work // self._replays, 1)

    def lowest_same_limit(self) -> int:
        return max(self.cache.highest_passed, self._pinned)

    def fits(self, limit: int) -> bool:
        if limit < self._pinned:
            return False
        self._replays += 1
        saved, length = self._saved, self._stage_length
        while len(saved) > 1 and not saved[-1][0].highest_passed <= limit <= saved[-1][1]:
            saved.pop()
        cache = self.cache = saved[-1][0].copy()
        allocate, free = cache.allocate, cache.free
        for start in range((len(saved) - 1) * length, len(self._requests), length):
            if start == len(saved) * length:
                saved.append((cache.copy(), limit))
            self.work += length
            for kind, allocation, size, pool, _ in self._requests.part(start, start + length):
                if kind == ALLOC:
                    if allocate(allocation, size, pool, limit) is None:
                        return False
                elif kind == FREE:
                    free(allocation)
                elif kind != WAIT:
                    cache.empty()
                elif allocation in cache.live:
                    cache.waiting.add(allocation)
        return True
