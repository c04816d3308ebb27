"""The conditions that the launcher asked for: a fix, a memory limit, the allocator's history."""

import os

import torch

from ..fixes.table import FIXES
from ..recording.plan import ProbePlan
from .allocations.history import History
from .allocations.tracer import Tracer
from .hooks.probe import ObserverMaker
from .meters import limit_memory
from .torch_internals import when_cuda_starts


def set_conditions(plan: ProbePlan) -> None:
    for fix in FIXES[plan.fix].parts if plan.fix else ():
        fix.install(plan)
    if plan.memory_limit:
        when_cuda_starts(lambda: limit_memory(_own_gpu(), plan.memory_limit))


def observers_for(plan: ProbePlan) -> list[ObserverMaker]:
    """The measurements that follow the session, beyond those that every run has."""
    observers: list[ObserverMaker] = []
    if plan.check_resume or plan.fingerprint:
        from .exactness.hooks import install as follow_state

        observers.append(follow_state(plan))
    if plan.check_resume:
        return observers
    if torch.backends.cuda.is_built():
        history = History(keep_for_viewer=plan.snapshot)
        history.yield_to_script()
        when_cuda_starts(history.start)
        observers.append(lambda session: Tracer(session, history))
    return observers


def _own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
