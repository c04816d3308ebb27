"""Finding the edge between what fits and what does not, in few tries."""

from collections.abc import Callable

from .memory import rounded_up
from .text import MIB

_LEAST_STEP_BYTES = 32 * MIB


def largest_that_holds(holds: Callable[[int], bool], start: int, most: int, stride: int = 1) -> int:
    """The largest n in 1..most for which `holds`, or 0. Gallops away from `start`, then bisects."""
    low, high, guess = 0, most + 1, min(max(start, 1), most)
    while high - low > 1:
        if holds(guess):
            low = guess
        else:
            high = guess
        if high > most:
            guess = min(low + stride, most)
        elif low == 0:
            guess = max(high - stride, 1)
        else:
            guess = (low + high) // 2
        stride *= 2
    return low


def confirmed_limit(trains: Callable[[int], bool], need_bytes: int) -> int | None:
    """A limit that trains, one step above one that does not. None if not even twice the need trains.

    Where the replayed need is right, that takes two runs. A search from further away could land on a lucky limit far
    below the need, since fitting is not monotonic.
    """
    # The limit is set as a fraction of the card, which can round it down.
    limit = need_bytes + MIB
    step = max(_LEAST_STEP_BYTES, rounded_up(need_bytes // 200, MIB))
    most = (limit - 1) // step
    if trains(limit):
        return limit - step * largest_that_holds(lambda count: trains(limit - step * count), 1, most)
    short = largest_that_holds(lambda count: not trains(limit + step * count), 1, most + 1)
    return None if short > most else limit + step * (short + 1)
