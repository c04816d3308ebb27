"""Sets a trial against the fresh start."""

import dataclasses

from ...analysis.memory_diff.start_up import replaced_state, state_twice
from ...analysis.need.replayed import replayed, view_at_peak
from ...analysis.tolerance import cost, tolerance
from ...base.results import Cause, Trial
from .causes import allocated_causes, layout_parts
from .evidence import Measured

LAYOUT = "allocator-layout"
_BY_LOAD = "the load leaves the allocator's memory laid out differently"
_BY_EVALUATION = "the two runs do not evaluate at the same steps, and that changes the allocator's layout"
_UNMEASURED = "the allocator reserves this beyond what tensors take"
_OTHER = "the allocator's layout differs, and neither the load nor an evaluation is the reason"


def against_fresh(measured: Measured, fresh: Measured) -> Trial:
    """The row, with its need, its extra memory and the causes of that."""
    trial, base = dataclasses.replace(measured.trial), fresh.trial
    if trial.status != "ok":
        return trial
    run, fresh_run = replayed(measured.process), replayed(fresh.process)
    if run:
        trial.needed_bytes, trial.allocator = run.need.needed_bytes, view_at_peak(measured.process, run)
    if trial.peak_allocated_bytes is None or base.peak_allocated_bytes is None:
        return trial
    trial.extra_allocated_bytes = trial.peak_allocated_bytes - base.peak_allocated_bytes
    if trial.peak_reserved_bytes is not None and base.peak_reserved_bytes is not None:
        trial.extra_reserved_bytes = trial.peak_reserved_bytes - base.peak_reserved_bytes
    if run and fresh_run:
        trial.extra_needed_bytes = run.need.needed_bytes - fresh_run.need.needed_bytes
    trial.removes_extra = cost(trial) <= tolerance(base)
    if measured is not fresh:
        trial.causes = allocated_causes(measured, fresh)
        if trial.extra_reserved_bytes is not None:
            trial.causes = _with_layout(trial, measured, fresh)
    return trial


def _with_layout(trial: Trial, measured: Measured, fresh: Measured) -> list[Cause]:
    """The causes then add up to the extra need. Where there is no replay, they add up to the extra reserved memory."""
    least = tolerance(fresh.trial)
    # The CUDA allocator rounds requests up to whole blocks, so a small rest is layout too.
    causes = [cause for cause in trial.causes if cause.code != "unexplained" or abs(cause.bytes) > least]
    run, fresh_run = replayed(measured.process), replayed(fresh.process)
    extra = trial.extra_reserved_bytes if trial.extra_needed_bytes is None else trial.extra_needed_bytes
    rest = (extra or 0) - sum(cause.bytes for cause in causes)
    what = _UNMEASURED
    if run and fresh_run and abs(rest) > least:
        parts = layout_parts((measured.process, run), (fresh.process, fresh_run))
        causes.append(Cause(LAYOUT, parts.load_bytes, measured.load_location, description=_BY_LOAD))
        causes.append(Cause(LAYOUT, parts.evaluation_bytes, parts.evaluation_location, description=_BY_EVALUATION))
        rest, what = rest - parts.load_bytes - parts.evaluation_bytes, _OTHER
        if (replaced := replaced_state(measured.process)) and replaced.replaced_bytes > least:
            # The replay does not count state that was made before the load as the load's.
            what = f"the allocator's layout differs after {state_twice(measured.process, replaced)}"
    causes.append(Cause(LAYOUT, rest, description=what))
    return [cause for cause in causes if cause.bytes]


def layout_advice(cause: Cause) -> str:
    if cause.description == _BY_LOAD:
        return "Try ckpt-doctor run, or safe_resume(). Both allocate only where and when a fresh run does."
    return "No way of loading removes this part. Try expandable segments: ckpt-doctor run --expandable-segments."
