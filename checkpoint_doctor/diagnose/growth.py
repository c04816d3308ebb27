"""Telling apart the ways in which memory grows during training."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core.finding import Finding, finding
from ..core.recording import Event, Process
from ..core.results import Rank
from ..core.text import KIB, MIB, capitalised, format_size
from .ranks import is_on_gpu

# In fewer steps than this a buffer that is still filling cannot be told from a leak.
ENOUGH_STEPS = 20
# Slower growth is a list of scalars, kept for a log.
_LEAST_BYTES_A_STEP = KIB
# Growth is a warning when it would double the peak within this many steps.
_HORIZON_STEPS = 100_000
_LEAST_UNHELD_BYTES = 64 * MIB


@dataclass
class Series:
    """One holder at each census."""

    description: str
    steps: list[int]
    rows: list[Event]

    def values(self, *keys: str) -> list[int]:
        return [sum(row.get(key, 0) for key in keys) for row in self.rows]

    def detail(self, key: str) -> str | None:
        return next((row[key] for row in reversed(self.rows) if row.get(key)), None)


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
    a_step = (values[rises[-1] + 1] - values[rises[0]]) / (last_rise - steps[rises[0]])
    if min(changes) < 0:
        return Trend("bounded", a_step, max(values), last_rise)
    # Something that grows only now and then is flat in between, so the flat end must be longer than any such pause.
    pauses = [steps[later] - steps[earlier + 1] for earlier, later in itertools.pairwise(rises)]
    return Trend("bounded" if steps[-1] - last_rise > 2 * max(pauses) else "rising", a_step, max(values), last_rise)


def _series(process: Process) -> list[Series]:
    censuses = [census for census in process.all("census") if census["graphs_complete"]]
    names = dict.fromkeys(name for census in censuses for name in census["holders"])
    return [
        Series(name, [census["step"] for census in censuses], [census["holders"].get(name, {}) for census in censuses])
        for name in names
    ]


def _batch_elements(process: Process) -> list[int]:
    return [math.prod(step["batch_shape"]) for step in process.all("step") if step.get("batch_shape")]


def _follows_the_batch(series: Series, process: Process) -> bool:
    """The current step's own tensors and graph vary with its batch, and by chance can look like growth."""
    sizes = _batch_elements(process)
    if trend(series.steps, series.values("count")) or len(set(sizes)) <= 1:
        return False
    spread = (max(sizes) / max(1, min(sizes))) ** 2
    return all(
        max(values) <= spread * min(filter(None, values), default=1)
        for values in (series.values("bytes", "host_bytes"), series.values("graph_nodes"))
    )


def held_growth(process: Process, rank: Rank) -> Iterator[Finding]:
    for series in _series(process):
        size, graph = (
            trend(series.steps, series.values("bytes", "host_bytes")),
            trend(series.steps, series.values("graph_nodes")),
        )
        is_large = size is not None and size.a_step >= _LEAST_BYTES_A_STEP
        main = graph if graph and graph.shape == "rising" else size if is_large else None
        if main is None or _follows_the_batch(series, process):
            continue
        name = series.detail("name") or ""
        rank.growth[name] = list(zip(series.steps, series.values("bytes", "host_bytes"), strict=True))
        if main.shape == "bounded" or series.detail("capacity"):
            if size is not None and (
                trend(series.steps, series.values("count")) or series.values("bytes", "host_bytes")[-1] == size.most
            ):
                yield _bounded(series, size)
        elif main is graph:
            yield _graph_retained(series, main, size, process, rank)
        else:
            yield _piling_up(series, main, process, rank)


def _bounded(series: Series, size: Trend) -> Finding:
    if capacity := series.detail("capacity"):
        how = f"is a deque of at most {capacity:,} entries, so it stops growing"
    elif series.values("bytes", "host_bytes")[-1] < size.most or sorted(series.values("count")) != series.values(
        "count"
    ):
        how = "grows and is emptied again"
    else:
        how = f"grew until step {size.last_rise:,} at the latest, and then stopped"
    return finding(
        "bounded-growth",
        f"{capitalised(series.description)} {how}. It reached {format_size(size.most)}.",
        "This is no leak. Leave room for it, or make it smaller.",
        size.most,
        series.detail("made_at") or series.detail("stored_at"),
        series.detail("name"),
    )


def _steps_left(a_step: float, on_host: bool, process: Process, rank: Rank) -> str:
    facts = process.last("split")
    free = (
        facts.get("host_free_bytes")
        if on_host
        else (facts.get("capacity_bytes") or 0) - (rank.peak_reserved_bytes or 0)
    )
    if not free or free < 0 or a_step < _LEAST_BYTES_A_STEP:
        return ""
    return (
        f" Forecast: at this rate {'host' if on_host else 'GPU'} memory runs out in about "
        f"{float(f'{free / a_step:.2g}'):,.0f} more steps."
    )


def _is_on_host(series: Series, process: Process) -> bool:
    return not is_on_gpu(process) or series.rows[-1].get("host_bytes", 0) > series.rows[-1].get("bytes", 0)


def _lines(series: Series) -> str:
    places = [
        f"{verb} at {place}"
        for verb, key in (("made", "made_at"), ("stored", "stored_at"))
        if (place := series.detail(key))
    ]
    return f" The tensors are {' and '.join(places)}." if places else ""


def _graph_retained(series: Series, graph: Trend, size: Trend | None, process: Process, rank: Rank) -> Finding:
    a_step = size.a_step if size else 0
    tensors = f", and {format_size(round(a_step))} of tensors" if a_step >= 1 else ""
    return finding(
        "graph-retained",
        f"{capitalised(series.description)} keeps every step's autograd graph: {graph.a_step:,.0f} more nodes a "
        f"step{tensors}.{_lines(series)}{_steps_left(a_step, _is_on_host(series, process), process, rank)}",
        "Store value.detach(), or value.item() for a number. del and empty_cache() cannot free what it holds.",
        round(a_step),
        series.detail("stored_at") or series.detail("made_at"),
        series.detail("name"),
    )


def _piling_up(series: Series, size: Trend, process: Process, rank: Rank) -> Finding:
    on_host = _is_on_host(series, process)
    too_short = rank.steps < ENOUGH_STEPS
    doubt = (
        f" {rank.steps} steps are too few to tell a buffer that is filling from a leak: watch at least {ENOUGH_STEPS}."
        if too_short
        else f" It had not stopped by step {series.steps[-1]:,}; a buffer that fills more slowly looks the same."
    )
    scale = (rank.host_peak_bytes if on_host and is_on_gpu(process) else rank.peak_allocated_bytes) or 0
    return finding(
        "memory-growth",
        f"{capitalised(series.description)} grows by {format_size(round(size.a_step))} a "
        f"step{' on the host' if on_host and is_on_gpu(process) else ''}, to {format_size(size.most)} so "
        f"far.{_lines(series)}{doubt}{_steps_left(size.a_step, on_host, process, rank)}",
        "Give it a limit, such as deque(maxlen=N), empty it now and then, or store only the numbers that you need.",
        round(size.a_step),
        series.detail("made_at") or series.detail("stored_at"),
        series.detail("name"),
        harmless=too_short or size.a_step * _HORIZON_STEPS < scale,
    )


def _steady_rise(steps: list[Event], key: str, summary: Callable[..., int] = min) -> float:
    """Bytes a step, where each fifth of the run after the first is above the one before. Otherwise zero."""
    points = [step for step in steps if step.get(key) is not None]
    if len(points) < ENOUGH_STEPS:
        return 0
    fifths = [points[len(points) * part // 5 : len(points) * (part + 1) // 5] for part in range(1, 5)]
    levels = [summary(step[key] for step in fifth) for fifth in fifths]
    rises = [after - before for before, after in itertools.pairwise(levels)]
    return (
        float((levels[-1] - levels[0]) / (fifths[-1][0]["step"] - fifths[0][0]["step"]))
        if 10 * min(rises) > max(rises) > 0
        else 0
    )


def unheld_growth(process: Process, rank: Rank) -> Iterator[Finding]:
    """Runs after held_growth, and reports only what no holder explains."""
    steps = process.all("step")
    if rank.growth or not steps:
        return
    tensors = _steady_rise(steps, "allocated_bytes") if is_on_gpu(process) else 0
    cache = _steady_rise(steps, "peak_reserved_bytes", max)
    host = _steady_rise(steps, "host_bytes")
    sizes = _batch_elements(process)
    batches_grow = len(set(sizes)) > 1 and sizes == sorted(sizes)
    if tensors >= _LEAST_BYTES_A_STEP * 4 and not batches_grow:
        yield finding(
            "memory-growth",
            f"GPU tensors grow by {format_size(round(tensors))} a step, and no Python variable that we can reach "
            f"holds them.{_steps_left(tensors, False, process, rank)}",
            "Run again with --snapshot FILE, and open that in PyTorch's memory viewer to see where they are allocated.",
            round(tensors),
        )
    elif cache * rank.steps >= max(
        _LEAST_UNHELD_BYTES, (rank.peak_reserved_bytes or 0) // 10
    ) and cache > 4 * _steady_rise(steps, "peak_allocated_bytes", max):
        yield finding(
            "cache-growth",
            f"Reserved memory grows by {format_size(round(cache))} a step while tensors do not: the allocator's "
            "cache is fragmenting.",
            "Forecast: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or padding batches to a few sizes, "
            "stops it. --try-fixes measures the first.",
            round(cache),
        )
    if host * rank.steps >= max(_LEAST_UNHELD_BYTES, (rank.host_peak_bytes or 0) // 4) and not batches_grow:
        yield finding(
            "memory-growth",
            f"Host memory grows by {format_size(round(host))} a step, and not in tensors or arrays that a "
            f"variable holds.{_steps_left(host, True, process, rank)}",
            "Look for lists of Python objects, or caches keyed by shape. A host memory profiler such as memray "
            "finds the line.",
            round(host),
        )


def varying_shapes(process: Process, rank: Rank) -> Iterator[Finding]:
    shapes = {tuple(step["batch_shape"]) for step in process.all("step") if step.get("batch_shape")}
    peaks = [step["peak_allocated_bytes"] for step in process.all("step")[1:] if step["peak_allocated_bytes"]]
    if len(shapes) > 2 and peaks and max(peaks) > 1.05 * min(peaks):
        smallest, largest = ("x".join(map(str, pick(shapes, key=math.prod))) for pick in (min, max))
        yield finding(
            "varying-shapes",
            f"Batches vary from {smallest} to {largest}, and steps peak between {format_size(min(peaks))} and "
            f"{format_size(max(peaks))}.",
            "This is no leak. Leave room for the largest batch.",
            max(peaks) - min(peaks),
        )
