"""Every private part of torch that the probe leans on. tests/test_torch_internals.py fails when one changes."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Fills the list, on leaving, with the signed size of each tensor allocation and release on this thread."""
    changes: list[int] = []
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield changes
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes += [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
