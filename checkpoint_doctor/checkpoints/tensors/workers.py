"""Running file work on several threads. Reads, checksums and device copies all release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ...base.memory import MAX_THREADS
from .host import ranks_on_this_host

Task = TypeVar("Task")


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
