"""What the script's variables hold: the ways in which that can grow, and one variable that is most of the peak."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...base.findings import Finding, finding
from ...base.results import Rank
from ...base.text import MIB, capitalised, format_size
from ...recording.events import Census, Holding
from ...recording.reader import Process
from ..processes import Value, is_on_gpu, training_peak
from .trends import ENOUGH_STEPS, LEAST_BYTES_A_STEP, Trend, batch_elements, is_too_brief_or_slow, steps_left, trend

_RISES_IN_A_ROW = 5
_LEAST_BYTES = 16 * MIB
# Of the peak. A census seldom falls on the step at which a holder is fullest.
_COSTLY_SHARE = 1 / 3


class Series:
    """One holder at each census."""

    def __init__(self, description: str, censuses: list[Census]) -> None:
        self.description = description
        absent = Holding(name="")
        censuses = [census for census in censuses if _has_counted(census, description)]
        self.steps = [census.step for census in censuses]
        self.rows = [census.holders.get(description, absent) for census in censuses]
        self.sizes = [row.total_bytes for row in self.rows]
        self.counts = [row.count for row in self.rows]
        self.nodes = [row.graph_nodes for row in self.rows]
        self.name = _latest(row.name for row in self.rows) or ""
        self.subject = capitalised(description)
        rising = [after for before, after in itertools.pairwise(self.rows) if after.count > before.count]
        if rising and (part := rising[-1].grows_in):
            self.name, self.subject = part, f"The attribute `{part}`"
        self.capacity = _latest(row.capacity for row in self.rows)
        self.made_at = _latest(row.made_at for row in self.rows)
        self.stored_at = _latest(row.stored_at for row in self.rows)
        self.size = trend(self.steps, self.sizes)
        graph = trend(self.steps, self.nodes) if self._keeps_old_nodes() else None
        self.rising_graph = graph if graph and graph.shape == "rising" else None

    def _keeps_old_nodes(self) -> bool:
        """A graph that is made anew at each step can get larger too, as when layers are unfrozen or added."""
        oldest = [row.oldest_node for row in self.rows if row.graph_nodes]
        return any(before == after for before, after in itertools.pairwise(oldest))

    @property
    def grows(self) -> bool:
        return bool(self.rising_graph or (self.size and self.size.a_step >= LEAST_BYTES_A_STEP))


def _has_counted(census: Census, description: str) -> bool:
    """A search that was cut short says nothing of a holder that it did not reach, or reached in part."""
    row = census.holders.get(description)
    return census.search_complete if row is None else not row.is_partial


def _latest(values: Iterable[Value | None]) -> Value | None:
    return next(filter(None, reversed(list(values))), None)


def growing_holders(process: Process) -> list[Series]:
    censuses = [census for census in process.all(Census) if census.graphs_complete]
    descriptions = dict.fromkeys(description for census in censuses for description in census.holders)
    every = [Series(description, censuses) for description in descriptions]
    return [series for series in every if series.grows and not _follows_the_batch(series, process)]


def _follows_the_batch(series: Series, process: Process) -> bool:
    """The current step's own tensors and graph vary with its batch, and by chance can look like growth."""
    sizes = batch_elements(process)
    if trend(series.steps, series.counts) or len(set(sizes)) <= 1:
        return False
    spread = (max(sizes) / max(1, min(sizes))) ** 2
    return all(max(values) <= spread * min(filter(None, values), default=1) for values in (series.sizes, series.nodes))


def held_growth(process: Process, rank: Rank) -> Iterator[Finding]:
    largest = largest_holder(process, _COSTLY_SHARE)
    for series in growing_holders(process):
        size = series.size
        is_largest = largest is not None and largest.description == series.description
        if series.rising_graph and not series.capacity:
            yield _graph_retained(series, series.rising_graph, process, rank)
        elif size and size.shape == "rising" and not series.capacity:
            yield _piling_up(series, size, process, rank)
        elif size and largest and is_largest and _is_emptied(series, size) and _grows_with_the_steps(series):
            yield _fills_the_peak(series, size, largest.share)
        elif size and (is_largest or trend(series.steps, series.counts) or series.sizes[-1] == size.most):
            yield _bounded(series, size)


def _is_emptied(series: Series, size: Trend) -> bool:
    return not series.capacity and (series.sizes[-1] < size.most or sorted(series.counts) != series.counts)


def _grows_with_the_steps(series: Series) -> bool:
    """Unlike a buffer of rollouts, which is filled anew between steps, to a size that varies."""
    rises = [after > before for before, after in itertools.pairwise(series.sizes)]
    return any(all(rises[at : at + _RISES_IN_A_ROW]) for at in range(len(rises) - _RISES_IN_A_ROW + 1))


def _fills_the_peak(series: Series, size: Trend, share: float) -> Finding:
    changes = zip(itertools.pairwise(series.steps), itertools.pairwise(series.sizes), strict=True)
    rates = [(after - before) / (end - start) for (start, end), (before, after) in changes if after > before]
    return finding(
        "memory-growth",
        f"{series.subject} grows by {format_size(round(statistics.median(rates)))} a step until it "
        f"is emptied, and reaches at least {format_size(size.most)}, or {share:.0%} of the peak.{_lines(series)} "
        "This is no leak, but a longer epoch needs more memory.",
        "Store only the numbers that you need, such as value.item(), or update a running metric at each step.",
        size.most,
        series.stored_at or series.made_at,
        series.name,
    )


def _bounded(series: Series, size: Trend) -> Finding:
    if capacity := series.capacity:
        how = f"is a deque of at most {capacity:,} entries, so it stops growing"
    elif _is_emptied(series, size):
        how = "grows and is emptied again"
    else:
        how = f"grew until step {size.last_rise:,} at the latest, and then stopped"
    return finding(
        "bounded-growth",
        f"{series.subject} {how}. It reached {format_size(size.most)}.",
        "This is no leak. Leave room for it, or make it smaller.",
        size.most,
        series.made_at or series.stored_at,
        series.name,
    )


def _is_on_host(series: Series, process: Process) -> bool:
    return not is_on_gpu(process) or series.rows[-1].host_bytes > series.rows[-1].bytes


def _lines(series: Series) -> str:
    if series.made_at and series.made_at == series.stored_at:
        return f" The tensors are made and stored at {series.made_at}."
    known = {"made": series.made_at, "stored": series.stored_at}
    places = [f"{verb} at {place}" for verb, place in known.items() if place]
    return f" The tensors are {' and '.join(places)}." if places else ""


def _views(series: Series) -> str:
    viewed = series.rows[-1].viewed_bytes
    return f" They are views of only {format_size(viewed)}, but each keeps its whole base alive." if viewed else ""


def _how_to_limit(series: Series) -> str:
    if series.rows[-1].viewed_bytes:
        return "Store value.clone(), which copies only the part that the view shows."
    if series.name.startswith("itertools.cycle"):
        return "cycle() keeps every item of its first pass. Loop over the loader again when it ends."
    return "Give it a limit, such as deque(maxlen=N), empty it now and then, or store only the numbers that you need."


def _graph_retained(series: Series, graph: Trend, process: Process, rank: Rank) -> Finding:
    a_step = series.size.a_step if series.size else 0
    tensors = f", and {format_size(round(a_step))} of tensors" if a_step >= 1 else ""
    return finding(
        "graph-retained",
        f"{series.subject} keeps every step's autograd graph: {graph.a_step:,.0f} more nodes a "
        f"step{tensors}.{_lines(series)}{steps_left(a_step, _is_on_host(series, process), process, rank)}",
        "Store value.detach(), or value.item() for a number. del and empty_cache() cannot free what it holds.",
        round(a_step),
        series.stored_at or series.made_at,
        series.name,
    )


def _piling_up(series: Series, size: Trend, process: Process, rank: Rank) -> Finding:
    on_host = _is_on_host(series, process)
    doubt = (
        f" {rank.steps} steps are too few to tell a buffer that is filling from a leak: watch at least {ENOUGH_STEPS}."
        if rank.steps < ENOUGH_STEPS
        else f" It had not stopped by step {series.steps[-1]:,}; a buffer that fills more slowly looks the same."
    )
    peak = rank.host_peak_bytes if on_host and is_on_gpu(process) else rank.peak_allocated_bytes
    return finding(
        "memory-growth",
        f"{series.subject} grows by {format_size(round(size.a_step))} a "
        f"step{' on the host' if on_host and is_on_gpu(process) else ''}, to {format_size(size.most)} so "
        f"far.{_lines(series)}{_views(series)}{doubt}{steps_left(size.a_step, on_host, process, rank)}",
        _how_to_limit(series),
        round(size.a_step),
        series.made_at or series.stored_at,
        series.name,
        harmless=is_too_brief_or_slow(size, rank, peak),
    )


class Largest(NamedTuple):
    description: str
    holding: Holding
    share: float


def largest_holder(process: Process, least_share: float = 1 / 2) -> Largest | None:
    """The variable that held the most at any census, if that is this share of the training peak."""
    rows = [row for census in process.all(Census) for row in census.holders.items()]
    if not rows or not (peak := training_peak(process)):
        return None
    description, holding = max(rows, key=lambda row: row[1].bytes)
    if holding.bytes < max(_LEAST_BYTES, least_share * peak):
        return None
    return Largest(description, holding, min(1, holding.bytes / peak))


def most_of_the_peak(process: Process, rank: Rank) -> Iterator[Finding]:
    """One that grew has a finding already."""
    largest = largest_holder(process)
    if largest is None or rank.growth.keys() & {largest.holding.name, largest.holding.grows_in}:
        return
    move = "keep it on the host and move a batch at a time" if is_on_gpu(process) else "map it from a file"
    yield finding(
        "bounded-growth",
        f"{capitalised(largest.description)} holds {format_size(largest.holding.bytes)}, which is "
        f"{largest.share:.0%} of the peak. It does not grow.",
        f"This is no leak. If memory is short, make it smaller, or {move}.",
        largest.holding.bytes,
        largest.holding.made_at,
        largest.holding.name,
    )
