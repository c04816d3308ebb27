"""Everything that grows, each reported by the most specific cause that accounts for it."""

import itertools
import math
from collections.abc import Callable, Iterator

from ...base.findings import Finding, finding
from ...base.results import Rank
from ...base.text import MIB, counted, format_size
from ...fixes.expandable_segments import ExpandableSegments
from ...recording.events import Split, Step
from ...recording.memory_events import Garbage, Workers
from ...recording.reader import Process
from ..advice import TRY_IT
from ..need.crash import may_expand
from ..processes import batch_shapes, is_on_gpu, noticeable_bytes, training_peak
from .held import growing_holders, held_growth, most_of_the_peak
from .trends import LEAST_BYTES_A_STEP, Trend, batch_elements, is_too_brief_or_slow, steady_rise, steps_left, trend

_LEAST_UNHELD_BYTES = 64 * MIB
_LEAST_RISE = 32 * MIB
_LEAST_RISES = 4
# Each worker's buffers and malloc's arenas fill during its first few batches.
_WARM_UP_BATCHES = 4
# Small tensors that stay can pin several times their size in an allocator.
_FRAGMENTATION = 4
# Less than this share of the peak is shown, and is no warning.
_COSTLY_SHARE = 0.1
STATE_HOLDER = "optimizer.state"


def unheld_growth(process: Process, rank: Rank, explained_bytes: int) -> Iterator[Finding]:
    """Rises of more than `explained_bytes` over the whole run."""
    steps = process.all(Step)

    def rise(figure: Callable[[Step], int | None], summary: Callable[[list[int]], int] = min) -> float:
        a_step = steady_rise(steps, figure, summary)
        return a_step if a_step * rank.steps > explained_bytes else 0

    tensors = rise(lambda step: step.allocated_bytes) if is_on_gpu(process) else 0
    cache = rise(lambda step: step.peak_reserved_bytes, max)
    cache_matters = cache * rank.steps >= max(_LEAST_UNHELD_BYTES, (rank.peak_reserved_bytes or 0) // 10)
    host = rise(lambda step: step.host_bytes)
    sizes = batch_elements(process)
    batches_grow = len(set(sizes)) > 1 and sizes == sorted(sizes)
    if tensors >= LEAST_BYTES_A_STEP * 4 and not batches_grow:
        yield finding(
            "memory-growth",
            f"GPU tensors grow by {format_size(round(tensors))} a step, and no Python variable that we can reach "
            f"holds them.{steps_left(tensors, False, process, rank)}",
            "Run again with --snapshot FILE, and open that in PyTorch's memory viewer to see where they are allocated.",
            round(tensors),
        )
    elif cache_matters and cache > 4 * steady_rise(steps, lambda step: step.peak_allocated_bytes, max):
        expanding = f" Forecast: {ExpandableSegments.advice} stops it too.{TRY_IT}"
        yield finding(
            "cache-growth",
            f"Reserved memory grows by {format_size(round(cache))} a step, far faster than tensors do: the "
            "allocator's cache is fragmenting.",
            "Pad batches to a few sizes." + (expanding if may_expand(process) else ""),
            round(cache),
        )
    if host * rank.steps >= max(_LEAST_UNHELD_BYTES, (rank.host_peak_bytes or 0) // 4) and not batches_grow:
        yield finding(
            "memory-growth",
            f"Host memory grows by {format_size(round(host))} a step, and not in tensors or arrays that a "
            f"variable holds.{steps_left(host, True, process, rank)}",
            "Look for lists of Python objects, or caches keyed by shape. A host memory profiler such as memray "
            "finds the line.",
            round(host),
        )


def varying_shapes(process: Process, rank: Rank) -> Iterator[Finding]:
    shapes = set(batch_shapes(process.all(Step)))
    peaks = [step.peak_allocated_bytes for step in process.all(Step)[1:] if step.peak_allocated_bytes]
    if len(shapes) > 2 and peaks and max(peaks) > 1.05 * min(peaks):
        smallest, largest = ("x".join(map(str, pick(shapes, key=math.prod))) for pick in (min, max))
        yield finding(
            "varying-shapes",
            f"Batches vary from {smallest} to {largest}, and steps peak between {format_size(min(peaks))} and "
            f"{format_size(max(peaks))}.",
            "This is no leak. Leave room for the largest batch.",
            max(peaks) - min(peaks),
        )


def _steady_rise(sizes: list[int]) -> int:
    """Without its largest jump, which may be one garbage collection touching every object of the interpreter."""
    changes = sorted(after - before for before, after in itertools.pairwise(sizes))
    rise = sum(changes[:-1])
    rises = sum(change > rise / 50 for change in changes[:-1])
    falls = -sum(change for change in changes if change < 0)
    # Batches that are being made come and go, and one that is large at the last reading is no growth.
    return rise if rise >= _LEAST_RISE and rises >= _LEAST_RISES and 4 * falls < rise else 0


def _has_grown(readings: list[Workers]) -> bool:
    """For one set of workers, from their start to their end."""
    pids = readings[0].private_bytes
    warm = [reading for reading in readings if reading.step - readings[0].step >= _WARM_UP_BATCHES * len(pids)]
    growing = [pid for pid in pids if _steady_rise([reading.private_bytes[pid] for reading in warm])]
    return bool(growing) and 2 * len(growing) >= len(pids)


def _total(reading: Workers) -> int:
    return sum(reading.private_bytes.values())


def worker_growth(process: Process, rank: Rank) -> Iterator[Finding]:
    by_workers = itertools.groupby(process.all(Workers), key=lambda reading: sorted(reading.private_bytes))
    lives = [list(readings) for _, readings in by_workers]
    readings = max(filter(_has_grown, lives), key=lambda life: _total(life[-1]) - _total(life[0]), default=None)
    if readings is None:
        return
    first, last = readings[0], readings[-1]
    named = next((reading for reading in process.all(Workers) if reading.container), None)
    if named:
        cause = (
            f"The likely cause is `{named.container}`, which holds {named.container_length:,} Python objects: a forked "
            "worker gets a copy of its own of each page that it reads, because reading changes reference counts."
        )
        fix = f"Keep `{named.container}` in one NumPy array or tensor, or in a mapped file, not in Python objects."
    else:
        cause = "Either the data set keeps what it loads, or forked workers copy the Python objects that they read."
        fix = "Look for a cache in the data set. Keep long lists of records in one NumPy array or tensor."
    yield finding(
        "worker-growth",
        f"Host memory grows in the data loader's {counted(len(last.private_bytes), 'worker')}, from "
        f"{format_size(_total(first))} at step {first.step:,} to {format_size(_total(last))} at step {last.step:,}. "
        f"{cause}",
        fix,
        _total(last) - _total(first),
        last.location,
        named.container if named else None,
    )


def growth_series(process: Process) -> dict[str, list[tuple[int, int]]]:
    """For each holder that grew: (step, bytes)."""
    series = {holder.name: list(zip(holder.steps, holder.sizes, strict=True)) for holder in growing_holders(process)}
    if state := state_series(process):
        series[STATE_HOLDER] = state
    return series


def growth(process: Process, rank: Rank) -> Iterator[Finding]:
    named = [*held_growth(process, rank), *state_growth(process, rank), *cyclic_garbage(process, rank)]
    yield from named
    # A leak with a holder could be behind any rise. A bounded buffer accounts only for its own size.
    if all(item.code in ("bounded-growth", "cyclic-garbage") and item.severity == "info" for item in named):
        seen = sum(max(nbytes for _, nbytes in points) for points in rank.growth.values())
        yield from unheld_growth(process, rank, _FRAGMENTATION * max(seen, sum(item.bytes or 0 for item in named)))


CHECKS = [growth, most_of_the_peak, worker_growth, varying_shapes]


def _at_fullest(process: Process, garbage: Garbage) -> int:
    """Garbage is counted at a few steps. With nothing else changing, what stays after any other step shows the rest."""
    steps = process.all(Step)
    between = {step.step: step.allocated_bytes for step in steps if step.allocated_bytes}
    is_piling_up = len({found.bytes for found in process.all(Garbage)}) > 2
    if garbage.step not in between or not is_piling_up or len(set(batch_shapes(steps))) > 1:
        return 0
    return garbage.bytes + max(between.values()) - between[garbage.step]


def cyclic_garbage(process: Process, rank: Rank) -> Iterator[Finding]:
    most = max(process.all(Garbage), key=lambda garbage: garbage.bytes, default=None)
    if most is None or most.bytes < noticeable_bytes(process):
        return
    alike = [garbage for garbage in process.all(Garbage) if garbage.name == most.name]
    located = next((garbage for garbage in alike if garbage.is_made_there), most)
    nbytes = max(most.bytes, 0 if rank.growth else _at_fullest(process, most))
    where = ""
    if located.location:
        where = f" {'They are made' if located.is_made_there else 'Their code is'} at {located.location}."
    yield finding(
        "cyclic-garbage",
        f"Reference cycles keep up to {format_size(nbytes)} of tensors alive that nothing uses any more: the cycles "
        f"run through {most.description}.{where} At step {most.step:,} "
        f"they held {counted(most.tensors, 'tensor')}, of {format_size(most.bytes)}. "
        "Only Python's collector frees them, and it counts objects, not bytes.",
        "Break the cycle, for instance with weakref or by clearing the attribute when you are done. "
        "Until then, call gc.collect() every few steps.",
        nbytes,
        located.location,
        most.name,
        harmless=nbytes < max(MIB, _COSTLY_SHARE * training_peak(process)),
    )


def _state_trend(splits: list[Split]) -> Trend | None:
    size = trend([split.step for split in splits], [sum(split.state_bytes.values()) for split in splits])
    return size if size and size.a_step >= LEAST_BYTES_A_STEP else None


def state_series(process: Process) -> list[tuple[int, int]]:
    """(step, bytes), if the state grew."""
    splits = process.all(Split)
    return [(split.step, sum(split.state_bytes.values())) for split in splits] if _state_trend(splits) else []


def state_growth(process: Process, rank: Rank) -> Iterator[Finding]:
    splits = process.all(Split)
    size = _state_trend(splits)
    if size is None:
        return
    first, last = splits[0].state_bytes, splits[-1].state_bytes
    before_last_rise = [split for split in splits if split.step < size.last_rise][-1]
    # A parameter gets its state with its first gradient, which comes late for an unfrozen layer or a rare expert.
    gained_parameters = before_last_rise.parameters_with_state != splits[-1].parameters_with_state
    if "old_dirs" in last:
        yield _lbfgs_history(process, size)
    elif gained_parameters or size.shape == "bounded":
        how = "as more parameters get their first gradient" if gained_parameters else "for a while, and then stops"
        yield finding(
            "bounded-growth",
            f"The optimizer's state grows {how}. It reached {format_size(size.most)}.",
            "This is no leak. Leave room for the state of every parameter that will be trained.",
            size.most,
            holder=STATE_HOLDER,
        )
    else:
        entry = max(last, key=lambda key: last[key] - first.get(key, 0))
        yield finding(
            "memory-growth",
            f"The optimizer's state grows by {format_size(round(size.a_step))} a step, to {format_size(size.most)} so "
            f"far, most of all in `{entry}`.{steps_left(size.a_step, not is_on_gpu(process), process, rank)}",
            f"Limit what the optimizer keeps in `{entry}`. If it is a sparse tensor, coalesce it now and then.",
            round(size.a_step),
            holder=STATE_HOLDER,
            harmless=is_too_brief_or_slow(size, rank, rank.peak_allocated_bytes),
        )


def _lbfgs_history(process: Process, size: Trend) -> Finding:
    history = process.setup.settings.get("optimizer.history_size")
    # Two vectors for each remembered step, the search direction, and the last gradient.
    full = (2 * history + 2) * process.setup.trained_bytes if isinstance(history, int) else None
    return finding(
        "bounded-growth",
        f"LBFGS's state grows until its history is full. It reached {format_size(size.most)}."
        + (f" Forecast: {format_size(full)} when it holds all {history:,} steps." if full else ""),
        "This is no leak. Leave room for it, or lower history_size.",
        full or size.most,
        holder=STATE_HOLDER,
    )
