"""Records the host memory that each load takes."""

from ...recording.memory_events import LoadHost
from ..meters import host_memory
from ..recorder.observer import Observer
from ..recorder.recorder import Recorder


class LoadHostObserver(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._before: int | None = None

    def load_began(self) -> None:
        memory = host_memory()
        self._before = memory.anonymous if memory else None

    def load_ended(self, number: int) -> None:
        if self._before is not None and (memory := host_memory()):
            self._recorder.write(LoadHost(load=number, anonymous_bytes=memory.anonymous - self._before))
        self._before = None
