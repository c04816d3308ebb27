"""Running file work on several threads. Reads, checksums and device copies all release the GIL.

Unlike those of a resume, they may be needed while Python exits, when it can refuse new threads. And none may outlive
an interrupt, since it would go on writing to a descriptor that has been closed.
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
THREAD_NAME = "checkpoint-doctor"


def thread_count(tasks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share_of_cores = max(2, cores // ranks_on_this_host())
    return max(1, min(MAX_THREADS, cores, share_of_cores, tasks))


def share(tasks: Sequence[Task], work: Callable[[Iterator[Task]], None], most_threads: int | None = None) -> None:
    """Call `work` once a thread, with an iterator that hands out each task once. An error stops them all.

    `most_threads` is for work that waits on a network, and so does not depend on the number of cores.
    """
    queue = deque(tasks)
    errors: list[BaseException] = []

    def take() -> Iterator[Task]:
        while not errors:
            try:
                yield queue.popleft()
            except IndexError:
                return

    def run() -> None:
        try:
            work(take())
        except BaseException as error:
            errors.append(error)

    count = thread_count(len(tasks)) if most_threads is None else min(most_threads, len(tasks))
    threads = [threading.Thread(target=run, name="checkpoint-doctor") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    run()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def run_on_threads(tasks: Sequence[Task], work: Callable[[Iterator[Task]], None], count: int) -> None:
    """Call `work` on up to `count` threads, this one included. Each task is handed out once, and an error stops all."""
    crew = _Crew(tasks, work)
    try:
        with suppress(RuntimeError):
            for _ in range(min(count, len(tasks)) - 1):
                threading.Thread(target=crew.help, name=THREAD_NAME).start()
        work(crew.take())
    finally:
        crew.dismiss()
    if crew.errors:
        raise crew.errors[0]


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
