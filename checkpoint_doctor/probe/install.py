"""Puts the probe in place once the script has imported torch, under the conditions that the launcher asked for."""

import os

import torch

from ..fixes.table import FIXES
from ..recording.plan import ProbePlan
from .hooks import training_calls
from .hooks.probe import ObserverMaker
from .memory.allocator_history import History
from .memory.files_read import FilesReadObserver
from .memory.ledger_observer import LedgerObserver
from .memory.load_host import LoadHostObserver
from .memory.tracer import Tracer
from .memory.training_config import TrainingConfigObserver
from .memory.unused import UnusedGradientsObserver, UnusedStateObserver
from .meters import limit_memory
from .torch_internals import when_cuda_starts


def install(plan: ProbePlan) -> None:
    # First, so that a fix is inside the probe's wrappers, and they see the script's own calls.
    set_conditions(plan)
    # The ledger reads the allocator's history, so it comes before the observer that ends that history.
    of_memory: list[ObserverMaker] = []
    if not plan.check_resume:
        of_memory += [
            LoadHostObserver,
            TrainingConfigObserver,
            LedgerObserver,
            UnusedGradientsObserver,
            UnusedStateObserver,
        ]
    if plan.overlay and plan.steps and not plan.check_resume:
        of_memory.append(FilesReadObserver)
    training_calls.install(plan, [*of_memory, *observers_for(plan)])


def set_conditions(plan: ProbePlan) -> None:
    for fix in FIXES[plan.fix].parts if plan.fix else ():
        fix.install(plan)
    if plan.memory_limit:
        when_cuda_starts(lambda: limit_memory(_own_gpu(), plan.memory_limit))


def observers_for(plan: ProbePlan) -> list[ObserverMaker]:
    """The measurements that follow the recorder, beyond those that every run has."""
    observers: list[ObserverMaker] = []
    if plan.check_resume or plan.fingerprint:
        from .state.hooks import install as follow_state

        observers.append(follow_state(plan))
    if plan.check_resume:
        return observers
    if torch.backends.cuda.is_built():
        history = History(keep_for_viewer=plan.snapshot)
        history.yield_to_script()
        when_cuda_starts(history.start)
        observers.append(lambda recorder: Tracer(recorder, history))
    return observers


def _own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
