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


def share(
    tasks: Sequence[Task], work: Callable[[Iterator[Task]], None], threads: int | None = None, in_runs: bool = False
) -> None:
    """Call `work` on each thread, with an iterator that hands out each task once. An error stops them all.

    Without `threads`, their number goes by this rank's share of the cores. With `in_runs` a thread takes many
    neighbouring tasks at a time, since the kernel reads ahead only for one that reads a file in order.
    """
    threads = min(threads or thread_count(len(tasks)), len(tasks))
    crew, helpers = _Crew(tasks, work, 2 * threads if in_runs else None), []
    try:
        with suppress(RuntimeError):
            for _ in range(threads - 1):
                helper = threading.Thread(target=crew.help, name=THREAD_NAME)
                helper.start()
                helpers.append(helper)
        work(crew.take())
        crew.dismiss()
        for helper in helpers:
            helper.join()
        if crew.errors:
            raise crew.errors[0]
    finally:
        crew.is_stopped = True
        crew.dismiss()
        # Their tracebacks lead back to the crew, and such a cycle would keep the callers' variables.
        crew.errors.clear()


def in_parallel(function: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    results: dict[int, Result] = {}

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            results[number] = function(tasks[number])

    share(range(len(tasks)), work, threads)
    return [results[number] for number in range(len(tasks))]


class _Crew(Generic[Task]):
    def __init__(self, tasks: Sequence[Task], work: Callable[[Iterator[Task]], None], runs: int | None) -> None:
        """A thread takes one of `runs` equal parts of what is left, so runs shorten and all threads end together."""
        self.errors: list[BaseException] = []
        self.is_stopped = False
        self._queue, self._work, self._runs = deque(tasks), work, runs
        self._changed = threading.Condition()
        self._helpers = 0

    def take(self) -> Iterator[Task]:
        while run := self._next_run():
            for task in run:
                if self.is_stopped:
                    return
                yield task

    def _next_run(self) -> list[Task]:
        with self._changed:
            count = -(-len(self._queue) // self._runs) if self._runs else min(1, len(self._queue))
            return [self._queue.popleft() for _ in range(count)]

    def help(self) -> None:
        with self._changed:
            if not self._queue:
                return
            self._helpers += 1
        try:
            self._work(self.take())
        except BaseException as error:
            self.errors.append(error)
            self.is_stopped = True
        finally:
            with self._changed:
                self._helpers -= 1
                self._changed.notify()

    def dismiss(self) -> None:
        """Wait until each helper has finished the tasks that it has. An interrupt is raised only after that."""
        with self._changed:
            self._queue.clear()
            try:
                self._changed.wait_for(lambda: not self._helpers)
            finally:
                self.is_stopped = True
                self._changed.wait_for(lambda: not self._helpers)
