"""The state that the hooks share, and their way of calling into the recorder."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ...base.collector import collector_paused
from ...recording.events import Fault
from ...recording.plan import ProbePlan
from .. import torch_internals as internals
from ..objects.search import PAUSE
from ..recorder.observer import Observer
from ..recorder.recorder import Recorder

Result = TypeVar("Result")
ObserverMaker = Callable[[Recorder], Observer]


class Probe:
    def __init__(self, plan: ProbePlan, observers: Sequence[ObserverMaker]) -> None:
        self.plan, self._observer_makers = plan, observers
        self.stats = internals.AllocatorStats() if torch.backends.cuda.is_built() else None
        self.compiling = False
        self.restart()

    def restart(self) -> None:
        """A forked process is a rank or a worker of its own."""
        self.recorder = Recorder(self.plan, self.stats)
        self.recorder.observers += [make(self.recorder) for make in self._observer_makers]
        self.broken = False
        # Inside a forward or a backward pass, on any thread: DataParallel and autograd have their own.
        self.busy = False
        self.stepping = False
        self.lock = threading.RLock()
        self.recorder.phases.meter.stop()
        self.call(self.recorder.phases.set_meter)

    def call(self, action: Callable[..., Result], *args: object, **options: object) -> Result | None:
        """Run a part of the probe. Its fault must never be the script's."""
        if self.broken or (torch.cuda.is_initialized() and self._is_capturing()):
            return None
        meter = self.recorder.phases.meter
        meter.in_probe += 1
        try:
            # The probe's own objects must not set off a collection, which walks the script's whole heap.
            with self.lock, internals.plain_tensor_calls(), collector_paused(), PAUSE:
                return action(*args, **options)
        except Exception as error:
            self.broken = True
            print(
                f"ckpt-doctor: the probe failed and has stopped recording. Training goes on. {error!r}", file=sys.stderr
            )
            with contextlib.suppress(Exception):
                meter.stop()
                self.recorder.write(Fault(message=repr(error)))
            return None
        finally:
            meter.in_probe -= 1

    def _is_capturing(self) -> bool:
        device = self.recorder.phases.device
        return device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
