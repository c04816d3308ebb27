"""Wraps the calls that only the state's tracker needs to see: saves, loaders, a scaler's steps and file accesses."""

import functools
from typing import TYPE_CHECKING, Any

from ...base.patches import Function
from ...recording.state_events import WorkerDraws
from ..guard import accesses
from .probe import Probe

if TYPE_CHECKING:
    from ..state.tracker import StateTracker


def _awaiting_save(probe: Probe) -> "StateTracker | None":
    return probe.tracker if probe.tracker and probe.tracker.awaits_save else None


def writer(probe: Probe, original: Function, argument: str) -> Function:
    """For a function whose first argument has the tensors."""

    @functools.wraps(original)
    def write(*args: object, **options: object) -> object:
        tracker = _awaiting_save(probe)
        if tracker is None:
            return original(*args, **options)
        with tracker.pending_save.writing():
            probe.notify(tracker.saving, args[0] if args else options.get(argument))
            return original(*args, **options)

    return write


def collector(probe: Probe, original: Function) -> Function:
    """For a function that returns what is about to be written."""

    @functools.wraps(original)
    def collect(*args: object, **options: object) -> object:
        state = original(*args, **options)
        if tracker := _awaiting_save(probe):
            probe.notify(tracker.saving, state)
        return state

    return collect


def background_work(probe: Probe, original: Function) -> Function:
    """For Thread.start, and for Executor.submit, which gives a future."""

    @functools.wraps(original)
    def start(owner: Any, /, *args: object, **options: object) -> object:
        future = original(owner, *args, **options)
        # A pool's own threads never end, and a loader's feeders are daemons.
        is_task = future is not None or not (owner.daemon or "ThreadPoolExecutor" in owner.name)
        if is_task and (tracker := _awaiting_save(probe)):
            tracker.pending_save.background.append(future or owner)
        return future

    return start


def scaler_step(probe: Probe, original: Function) -> Function:
    """Where the gradients overflowed, a scaler does not call the optimizer at all."""

    @functools.wraps(original)
    def step(scaler: object, optimizer: object, *args: object, **options: object) -> object:
        clock = probe.recorder.clock
        updates = clock.updates
        result = original(scaler, optimizer, *args, **options)
        if clock.updates == updates and not probe.in_step and not probe.in_pass:
            probe.call(probe.recorder.step_skipped, optimizer)
        return result

    return step


def generator_setter(probe: Probe, original: Function) -> Function:
    """A library sets the state and draws from it again, all within one line of the user's."""

    @functools.wraps(original)
    def set_state(*args: object, **options: object) -> None:
        original(*args, **options)
        if probe.tracker:
            probe.notify(probe.tracker.generator_set)

    return set_state


def loader_made(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def init(loader: object, /, *args: object, **options: object) -> None:
        original(loader, *args, **options)
        if probe.tracker:
            probe.call(probe.tracker.loader_made, loader)

    return init


def next_indices(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def ask(iterator: object) -> object:
        indices = original(iterator)
        if probe.tracker:
            probe.notify(probe.tracker.batches.asked, iterator, indices)
        return indices

    return ask


def next_batch(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def hand_out(iterator: object) -> object:
        batch = original(iterator)
        if probe.tracker:
            probe.notify(probe.tracker.batches.handed_out, iterator)
        return batch

    return hand_out


def worker_fetch(probe: Probe, original: Function) -> Function:
    """Only the first batch of each worker is looked at."""
    import torch

    from ..state.batches import worker_generators

    has_looked = False

    @functools.wraps(original)
    def fetch(fetcher: Any, indices: object) -> object:
        nonlocal has_looked
        if has_looked or torch.utils.data.get_worker_info() is None:
            return original(fetcher, indices)
        has_looked = True
        before = probe.call(worker_generators, fetcher.dataset) or {}
        batch = original(fetcher, indices)
        after = probe.call(worker_generators, fetcher.dataset) or {}
        if drawn := [name for name, state in after.items() if before.get(name) != state]:
            probe.call(probe.recorder.write, WorkerDraws(generators=drawn))
        return batch

    return fetch


def follow_files(probe: Probe) -> None:
    def written(path: str) -> None:
        if tracker := _awaiting_save(probe):
            tracker.pending_save.files[path] = None

    def deleted(url: str) -> None:
        if probe.tracker:
            probe.tracker.pending_save.files.pop(url, None)

    def used(path: str, is_saved: bool) -> None:
        if probe.tracker:
            probe.notify(probe.tracker.file_used, path, is_saved)

    accesses.on_write.append(written)
    accesses.on_delete.append(deleted)
    accesses.on_read.append(functools.partial(used, is_saved=True))
    accesses.on_miss.append(functools.partial(used, is_saved=False))
