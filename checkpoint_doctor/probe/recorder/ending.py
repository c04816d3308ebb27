"""How a run ends: stopped from inside or by an error, and with the allocator's snapshot."""

import contextlib
import gc
import io
import os
import sys
import time
from typing import NoReturn

from ...base.text import clip
from ...recording.places import here
from ...recording.plan import SNAPSHOT, STOPPED, ProbePlan
from ...recording.snapshots import write_snapshot
from ...recording.state_events import Raised
from ..torch_internals import allocation_snapshot

_WAIT_FOR_LAUNCHER_SECONDS = 60


def stop(plan: ProbePlan) -> NoReturn:
    """No exception is raised: a script could catch it, or save a checkpoint on its way out.

    The launcher ends all ranks together, so that none sees another go in the middle of a collective.
    """
    logs = [item for item in gc.get_objects() if type(item) is io.TextIOWrapper]
    for stream in [sys.stdout, sys.stderr, *logs]:
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(BaseException):
        plan.signal(STOPPED)
        time.sleep(_WAIT_FOR_LAUNCHER_SECONDS)
        # A real run's save on another thread may take longer than that. The launcher's folder goes when it does.
        while plan.has_time_limit and os.path.exists(plan.signals):
            time.sleep(1)
    os._exit(0)


def raised(error: BaseException) -> Raised:
    message = " ".join(f"{type(error).__name__}: {error}".split())
    return Raised(message=clip(message, 600), **vars(here(error)))


def save_snapshot(plan: ProbePlan, rank: int) -> None:
    """Into the launcher's folder, from where it is moved to the place that the user named."""
    if not plan.snapshot:
        return
    try:
        snapshot = allocation_snapshot()
    except RuntimeError:
        # cudaMallocAsync and pluggable allocators have none to give. The report says so.
        return
    write_snapshot(os.path.join(plan.signals, f"{SNAPSHOT}-{rank}"), snapshot)
