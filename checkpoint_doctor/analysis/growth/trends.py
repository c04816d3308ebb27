"""What the shape of a series says, and how long memory lasts at its rate."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ...base.results import Rank
from ...base.text import KIB
from ...recording.events import Split, Step
from ...recording.reader import Process
from ..processes import batch_shapes

# In fewer steps than this a buffer that is still filling cannot be told from a leak.
ENOUGH_STEPS = 20
# Slower growth is a list of scalars, kept for a log.
LEAST_BYTES_A_STEP = KIB
# Growth is a warning when it would double the peak within this many steps.
_HORIZON_STEPS = 100_000


@dataclass
class Trend:
    # "rising", or "bounded" for one that stopped or is emptied now and then.
    shape: str
    a_step: float
    most: int
    last_rise: int


def trend(steps: list[int], values: list[int]) -> Trend | None:
    changes = [after - before for before, after in itertools.pairwise(values)]
    rises = [at for at, change in enumerate(changes) if change > 0]
    if len(rises) < 2:
        return None
    last_rise = steps[rises[-1] + 1]
    # After a level stretch, growth began somewhere within the first rise, so the rate comes from the later ones.
    start = rises[0] + 1 if rises[0] and len(rises) > 2 else rises[0]
    a_step = (values[rises[-1] + 1] - values[start]) / (last_rise - steps[start])
    if min(changes) < 0:
        a_step = max(a_step, (max(values) - values[rises[0]]) / (steps[-1] - steps[rises[0]]))
        return Trend("bounded", a_step, max(values), last_rise)
    # Something that grows only now and then is flat in between, so the flat end must be longer than any such pause.
    pauses = [steps[later] - steps[earlier + 1] for earlier, later in itertools.pairwise(rises)]
    return Trend("bounded" if steps[-1] - last_rise > 2 * max(pauses) else "rising", a_step, max(values), last_rise)


def is_too_brief_or_slow(size: Trend, rank: Rank, peak_bytes: int | None) -> bool:
    """Such growth is shown, and not called a leak."""
    return rank.steps < ENOUGH_STEPS or size.a_step * _HORIZON_STEPS < (peak_bytes or 0)


def batch_elements(process: Process) -> list[int]:
    return [math.prod(shape) for shape in batch_shapes(process.all(Step))]


def steps_left(a_step: float, on_host: bool, process: Process, rank: Rank) -> str:
    split = process.last(Split)
    if split is None:
        return ""
    free = split.host_free_bytes if on_host else (split.capacity_bytes or 0) - (rank.peak_reserved_bytes or 0)
    if not free or free < 0 or a_step < LEAST_BYTES_A_STEP:
        return ""
    return (
        f" Forecast: at this rate {'host' if on_host else 'GPU'} memory runs out in about "
        f"{float(f'{free / a_step:.2g}'):,.0f} more steps."
    )


def steady_rise(
    steps: list[Step], figure: Callable[[Step], int | None], summary: Callable[[list[int]], int] = min
) -> float:
    """Bytes a step, where each fifth of the run after the first is above the one before. Otherwise zero."""
    points = [(step.step, value) for step in steps if (value := figure(step)) is not None]
    if len(points) < ENOUGH_STEPS:
        return 0
    fifths = [points[len(points) * part // 5 : len(points) * (part + 1) // 5] for part in range(1, 5)]
    levels = [summary([value for _, value in fifth]) for fifth in fifths]
    rises = [after - before for before, after in itertools.pairwise(levels)]
    if not 10 * min(rises) > max(rises) > 0:
        return 0
    return (levels[-1] - levels[0]) / (fifths[-1][0][0] - fifths[0][0][0])
