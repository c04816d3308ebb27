"""Finding the edge between what fits and what does not, in few tries."""

from collections.abc import Callable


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
