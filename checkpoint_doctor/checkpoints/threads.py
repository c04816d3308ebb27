"""Running file work on several threads. Reads, checksums and device copies all release the GIL.

The caller's thread works too, since a save may be made while Python exits, when it can refuse new threads. No thread
outlives an interrupt, since it would go on writing to a descriptor that has been closed.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ..base.host import ranks_on_this_host
from ..base.memory import MAX_THREADS

Task = TypeVar("Task")
Result = TypeVar("Result")
THREAD_NAME = "checkpoint-doctor"


def thread_count(tasks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share_of_cores = max(2, cores // ranks_on_this_host())
    return max(1, min(MAX_THREADS, cores, share_of_cores, tasks))


def share(tasks: Sequence[Task], work: Callable[[Iterator[Task]], None], threads: int | None = None) -> None:
    """Call `work` on each thread, with an iterator that hands out each task once. An error stops them all.

    Without `threads`, their number goes by this rank's share of the cores.
    """
    crew, helpers = _Crew(tasks, work), []
    try:
        with suppress(RuntimeError):
            for _ in range(min(threads or thread_count(len(tasks)), len(tasks)) - 1):
                helper = threading.Thread(target=crew.help, name=THREAD_NAME)
                helper.start()
                helpers.append(helper)
        work(crew.take())
    finally:
        crew.dismiss()
    for helper in helpers:
        helper.join()
    if crew.errors:
        raise crew.errors[0]


def in_parallel(function: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    results: dict[int, Result] = {}

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            results[number] = function(tasks[number])

    share(range(len(tasks)), work, threads)
    return [results[number] for number in range(len(tasks))]


class _Crew(Generic[Task]):
    def __init__(self, tasks: Sequence[Task], work: Callable[[Iterator[Task]], None]) -> None:
        self.errors: list[BaseException] = []
        self._queue, self._work = deque(tasks), work
        self._changed = threading.Condition()
        self._helpers = 0

    def take(self) -> Iterator[Task]:
        while True:
            try:
                task = self._queue.popleft()
            except IndexError:
                return
            yield task

    def help(self) -> None:
        with self._changed:
            if not self._queue:
                return
            self._helpers += 1
        try:
            self._work(self.take())
        except BaseException as error:
            self.errors.append(error)
            self._queue.clear()
        finally:
            with self._changed:
                self._helpers -= 1
                self._changed.notify()

    def dismiss(self) -> None:
        """Wait until each helper has finished the task that it has. An interrupt is raised only after that."""
        self._queue.clear()
        with self._changed:
            try:
                self._changed.wait_for(lambda: not self._helpers)
            finally:
                self._changed.wait_for(lambda: not self._helpers)
