"""Follows host memory where a step's own reading misses it: during loads, and in the loader's workers."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from ...base.text import MIB
from ...recording.events import Event
from ...recording.memory_events import HostPeak, LoadHost, Loading, Workers
from ...recording.places import here
from .. import budgets
from ..meters import host_memory, private_bytes
from ..objects.edges import length_of
from ..objects.search import contents, nearest_name
from ..objects.training import Training
from ..recorder.observer import Observer, Target
from ..torch_internals import dataset_of, worker_pids

# Workers that have grown this much each are worth a search for the data set.
_NOTABLE_RISE = 24 * MIB
_LONG, _MOST_OBJECTS = 1_000, 500
_SAMPLE_SECONDS, _RISE_IN_A_LOAD = 0.004, 32 * MIB


class HostWatch(Observer):
    def __init__(self, write: Callable[[Event], None], training: Training) -> None:
        self.write = write
        self._peak = self._written = 0
        self._path: str | None = None
        self._sampler: threading.Thread | None = None
        self._load_is_over = threading.Event()
        # Anonymous memory as the present load began.
        self._before_load: int | None = None
        self._has_begun = False
        # False while the process may be one that leaves no events, such as a launcher.
        self._is_recorded = False
        self._pids: list[int] = []
        self._workers_since = self._next_reading = 0
        self._least_private: int | None = None
        self._has_searched = False
        self._location: str | None = None
        self._loaders = training.loaders
        self._spent, self._began = 0.0, time.perf_counter()

    def workers_started(self, iterator: object) -> None:
        """`for batch in DataLoader(...)` keeps its iterator in no variable, so a search would not find it."""
        self._loaders[id(iterator)] = iterator
        self._location = here().location

    def loading(self, kind: str, path: str | None) -> None:
        self._path = path

    def load_began(self) -> None:
        self._end_load()
        if (path := self._path) and (os.path.isdir(path) or (os.path.isfile(path) and os.path.getsize(path) >= MIB)):
            file_bytes = os.path.getsize(path) if os.path.isfile(path) else None
            self.write(Loading(location=here().location, path=path, file_bytes=file_bytes))
            self._is_recorded = True
        self._before_load = self._note_present(_RISE_IN_A_LOAD)
        self._load_is_over.clear()
        self._sampler = threading.Thread(target=self._follow_load, daemon=True)
        self._sampler.start()

    def _follow_load(self) -> None:
        """Each rise is written at once, since the kernel may kill the process for it."""
        with contextlib.suppress(OSError):
            while not self._load_is_over.wait(_SAMPLE_SECONDS):
                self._note_present(_RISE_IN_A_LOAD)

    def load_ended(self, number: int) -> None:
        self._end_load()
        self._is_recorded = True
        now = self._note_present(MIB)
        if self._before_load is not None and now is not None:
            self.write(LoadHost(load=number, anonymous_bytes=now - self._before_load))
        self._before_load = None

    def state_loaded(self, target: Target, state: object) -> None:
        self._end_load()
        self._note_present(MIB)

    def entered(self, phase: str) -> None:
        # A load that raised never ends.
        self._end_load()
        if not self._has_begun:
            self._has_begun = self._is_recorded = True
            self._note_present(0)

    def finish(self) -> None:
        self._end_load()

    def _end_load(self) -> None:
        if self._sampler:
            self._load_is_over.set()
            self._sampler.join()
            self._sampler = None

    def _note_present(self, least_rise: int) -> int | None:
        """Gives the anonymous memory. The peak is written if it is this far above the one that was last."""
        now = host_memory()
        self._peak = max(self._peak, now.anonymous if now else 0)
        if self._is_recorded and self._peak > self._written + least_rise:
            self._written = self._peak
            self.write(HostPeak(bytes=self._peak))
        return now.anonymous if now else None

    def stepped(self, steps: int) -> None:
        if steps >= self._next_reading:
            self._read_workers(steps)

    def _read_workers(self, step: int) -> None:
        started = time.thread_time()
        pids = sorted(pid for loader in list(self._loaders.values()) for pid in worker_pids(loader))
        if pids != self._pids:
            self._pids, self._workers_since = pids, step
        # Workers that start anew at each epoch must not bring ever more readings.
        gap = max((step - self._workers_since) * (budgets.WORKER_SPACING - 1), step / 50, len(pids))
        if self._spent > budgets.WORKER_ALLOWANCE_SECONDS + budgets.WORKER_TIME_SHARE * (
            time.perf_counter() - self._began
        ):
            gap = max(gap, step / 2)
        self._next_reading = step + 1 + int(gap)
        if not pids:
            return
        sizes = {str(pid): nbytes for pid in pids if (nbytes := private_bytes(pid))}
        self._spent += time.thread_time() - started
        event = Workers(step=step, private_bytes=sizes, location=self._location)
        largest = max(sizes.values(), default=0)
        self._least_private = min(largest, self._least_private or largest)
        if not self._has_searched and largest - self._least_private > _NOTABLE_RISE:
            self._has_searched = True
            found = [pair for loader in list(self._loaders.values()) for pair in _containers_in(dataset_of(loader))]
            event.container_length, event.container = max(found, default=(None, None))
        self.write(event)


def _containers_in(dataset: object) -> list[tuple[int, str]]:
    """The length and name of each long list or dict."""
    found = []
    # One data set often wraps others, as a Subset does.
    for slot in contents(dataset, _MOST_OBJECTS, lambda value: 0 if length_of(value) >= _LONG else 16):
        if length_of(slot.value) >= _LONG:
            named = nearest_name(slot)
            name = f"{type(named.parent.value).__name__}.{named.key}" if named.parent else named.name
            found.append((length_of(slot.value), name))
    return found
