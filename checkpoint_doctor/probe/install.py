"""Chooses what is measured in a run. It is imported once the script has imported torch."""

from collections.abc import Callable

import torch

from ..fixes.unchanged import Unchanged
from ..recording.plan import ProbePlan
from .memory.allocator_history import History
from .memory.files_read import FilesReadObserver
from .memory.ledger_observer import LedgerObserver
from .memory.tracer import Tracer
from .memory.training_config import TrainingConfigObserver
from .memory.unused import UnusedGradientsObserver, UnusedStateObserver
from .memory_limit import MemoryLimit
from .recorder.call_stacks import CallStacks
from .recorder.observer import Observer
from .recorder.recorder import Recorder
from .state.fresh import FreshTracker, LateSaveTracker
from .state.load_check import LoadCheck, ResumeAlone
from .state.resumed import ResumedTracker
from .state.shared_folder import SharedFolder
from .state.tracker import StateTracker
from .state.watched import WatchedTracker
from .torch_internals import allocator_stats, when_cuda_starts

ObserverMaker = Callable[[Recorder], Observer]


class RecorderMaker:
    """It sets CUDA up once. Each forked process then gets a recorder of its own."""

    def __init__(self, plan: ProbePlan) -> None:
        self._plan = plan
        self._limits = [MemoryLimit(plan.memory_limit)] if plan.memory_limit else []
        self._stats = allocator_stats() if torch.backends.cuda.is_built() else None
        self._observers = [] if plan.check_resume or plan.steps_after_load else _memory_observers(plan)

    def make(self, notify: Callable[..., None]) -> tuple[Recorder, StateTracker | None]:
        recorder = Recorder(self._plan, self._stats)
        recorder.observers += [*self._limits, *(make(recorder) for make in self._observers)]
        if steps := self._plan.steps_after_load:
            recorder.observers += [FilesReadObserver(recorder), ResumeAlone(recorder, steps, notify)]
        tracker = _tracker(recorder, notify) if self._plan.follows_state else None
        if tracker:
            recorder.observers.append(tracker)
        return recorder, tracker


def _memory_observers(plan: ProbePlan) -> list[ObserverMaker]:
    observers: list[ObserverMaker] = [
        TrainingConfigObserver,
        LedgerObserver,
        UnusedGradientsObserver,
        UnusedStateObserver,
    ]
    if plan.overlay and plan.steps:
        observers.append(FilesReadObserver)
    if plan.fix in (None, Unchanged.name):
        observers.append(LoadCheck)
    if plan.fix == Unchanged.name:
        observers.append(CallStacks)
    if torch.backends.cuda.is_built():
        history = History(keep_for_viewer=plan.snapshot)
        history.yield_to_script()
        when_cuda_starts(history.start)
        # After the ledger, which reads the history that the tracer ends.
        observers.append(lambda recorder: Tracer(recorder, history))
    return observers


def _tracker(recorder: Recorder, notify: Callable[..., None]) -> StateTracker:
    check, overlay = recorder.plan.check_resume, recorder.plan.overlay
    if check is None:
        return WatchedTracker(recorder)
    assert overlay is not None, "each run of check-resume is a trial"
    shared = SharedFolder(check.folder, overlay)
    if not check.is_fresh:
        return ResumedTracker(recorder, check, shared, notify)
    return (LateSaveTracker if check.copied_after else FreshTracker)(recorder, check, shared)
