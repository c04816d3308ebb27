"""The threads of a save.

Unlike those of a resume, they may be needed while Python exits, when it can refuse new threads. And none may outlive
an interrupt, since it would go on writing to a descriptor that has been closed.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ...save_threads import THREAD_NAME

Task = TypeVar("Task")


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
