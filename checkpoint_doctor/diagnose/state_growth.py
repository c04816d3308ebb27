"""Optimizer state that goes on growing after the first step."""

from collections.abc import Iterator

from ..core.finding import Finding, finding
from ..core.recording import Process
from ..core.results import Rank
from ..core.text import format_size
from .trends import ENOUGH_STEPS, LEAST_BYTES_A_STEP, Trend, steps_left, trend

_HOLDER = "optimizer.state"
# A parameter gets its state with its first gradient, which may come late. That stays under this many copies.
_MOST_COPIES_OF_THE_WEIGHTS = 4


def state_growth(process: Process, rank: Rank) -> Iterator[Finding]:
    splits = process.all("split")
    steps, states = [split["step"] for split in splits], [split["state_bytes"] for split in splits]
    sizes = [sum(state.values()) for state in states]
    size = trend(steps, sizes)
    if size is None or size.a_step < LEAST_BYTES_A_STEP:
        return
    rank.growth[_HOLDER] = list(zip(steps, sizes, strict=True))
    if "old_dirs" in states[-1]:
        yield _lbfgs_history(process, size)
    elif size.shape == "bounded":
        yield finding(
            "bounded-growth",
            f"The optimizer's state grew after the first step, to {format_size(size.most)}, and then stopped.",
            "This is no leak. Leave room for it.",
            size.most,
            holder=_HOLDER,
        )
    else:
        entry = max(states[-1], key=lambda key: states[-1][key] - states[0].get(key, 0))
        may_be_late_state = size.most <= _MOST_COPIES_OF_THE_WEIGHTS * (rank.categories.get("parameters") or 0)
        yield finding(
            "memory-growth",
            f"The optimizer's state grows by {format_size(round(size.a_step))} a step, to {format_size(size.most)} so "
            f"far, most of all in `{entry}`."
            + (
                " That is expected while more parameters get their first gradient, as when layers are unfrozen."
                if may_be_late_state
                else steps_left(size.a_step, rank.device == "cpu", process, rank)
            ),
            f"Leave room for the state of every parameter. If `{entry}` keeps past steps, give it a limit.",
            round(size.a_step),
            holder=_HOLDER,
            harmless=may_be_late_state or rank.steps < ENOUGH_STEPS,
        )


def _lbfgs_history(process: Process, size: Trend) -> Finding:
    setup = process.last("setup")
    history = setup["settings"].get("optimizer.history_size")
    # Two vectors for each remembered step, the search direction, and the last gradient.
    full = (2 * history + 2) * setup["trained_bytes"] if history else None
    return finding(
        "bounded-growth",
        f"LBFGS's state grows until its history is full. It reached {format_size(size.most)}."
        + (f" Forecast: {format_size(full)} when it holds all {history:,} steps." if full else ""),
        "This is no leak. Leave room for it, or lower history_size.",
        full or size.most,
        holder=_HOLDER,
    )
