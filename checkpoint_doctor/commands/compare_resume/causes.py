"""How much more a resumed run allocates and needs than a fresh one, and why."""

import dataclasses
from collections.abc import Iterator

from ...analysis import allocator
from ...analysis.advice import COUNTERS_FIX
from ...analysis.config_diff import RunPair
from ...analysis.load_findings import let_go_of
from ...analysis.memory_diff.shares import Peaks, Share, shares_between, shares_until_failure
from ...analysis.memory_diff.start_up import replaced_state, state_twice
from ...analysis.memory_diff.subtraction import peaks_of
from ...analysis.need.crash import may_expand
from ...analysis.need.replayed import Replayed, load_spans, replayed, view_at_peak, without_loads
from ...analysis.tolerance import NOT_OF_RESUMING, cost, tolerance
from ...base.findings import Finding
from ...base.results import Trial
from ...base.strategies import AS_WRITTEN
from ...base.text import format_size, listing
from ...recording.memory_events import CHECKPOINT, FIRST_STEP, OPTIMIZER_STATE, STEPPED, TRAINING
from ...recording.reader import Process
from .evidence import Evidence, Measured

LAYOUT = "allocator-layout"
_BY_LOAD = "the load leaves the allocator's memory laid out differently"
_BY_EVALUATION = "the two runs do not evaluate at the same steps, and that changes the allocator's layout"
_LOAD_LATER = "Try ckpt-doctor run, or safe_resume(). Both allocate only where and when a fresh run does."
_NOT_BY_LOADING = "No way of loading removes this part."
_EXPAND_SEGMENTS = f"{_NOT_BY_LOADING} Try expandable segments: ckpt-doctor run --expandable-segments."
# Known causes that are only a part of a ledger's row: the words, the fix, and that row's category.
_HELD = {
    "optimizer-state-cast": (
        "optimizer state was cast while loading, and the dict still holds the other copy",
        "Release the dict after its last use, or use safe_resume(), which casts as it streams.",
        CHECKPOINT,
    ),
    "step-on-device": (
        "the optimizer's step counters were moved to the GPU, so each step waits for it to read them",
        COUNTERS_FIX,
        OPTIMIZER_STATE,
    ),
}


def against_fresh(measured: Measured, fresh: Measured) -> Trial:
    """The row, with its need and its extra memory."""
    trial, base = dataclasses.replace(measured.trial), fresh.trial
    if trial.status != "ok":
        return trial
    run, fresh_run = replayed(measured.process), replayed(fresh.process)
    if run:
        trial.needed_bytes = run.need.needed_bytes
        trial.allocator = None if trial.is_forecast else view_at_peak(measured.process, run)
    if trial.peak_allocated_bytes is None or base.peak_allocated_bytes is None:
        return trial
    trial.extra_allocated_bytes = trial.peak_allocated_bytes - base.peak_allocated_bytes
    if trial.peak_reserved_bytes is not None and base.peak_reserved_bytes is not None:
        trial.extra_reserved_bytes = trial.peak_reserved_bytes - base.peak_reserved_bytes
    if run and fresh_run:
        trial.extra_needed_bytes = run.need.needed_bytes - fresh_run.need.needed_bytes
    if measured is not fresh:
        trial.needed_later_bytes = fresh.needed_later_bytes or None
    trial.removes_extra = cost(trial) <= tolerance(base)
    return trial


def with_later_need(fresh: Measured, resumed: Measured) -> Measured:
    """The fresh run, with what the resumed one shows that it will need too."""
    # Asked first, since the layout's shares take replays.
    both_trained = resumed.trial.status == fresh.trial.status == "ok"
    if not both_trained or all(share.code not in NOT_OF_RESUMING for share in shares_against_fresh(resumed, fresh)):
        return fresh
    nbytes = sum(share.bytes for share in with_causes(resumed, fresh)[1] if share.code in NOT_OF_RESUMING)
    return dataclasses.replace(fresh, needed_later_bytes=nbytes if nbytes > tolerance(fresh.trial) else 0)


def with_causes(measured: Measured, fresh: Measured) -> tuple[Trial, list[Share]]:
    """The row, and its causes as shares. A run that did not finish has shares too, but lists no causes."""
    trial = against_fresh(measured, fresh)
    if fresh.trial.status != "ok":
        return trial, []
    # The rounding of CUDA's blocks is counted with the rest of the layout, below.
    shares = [share for share in shares_against_fresh(measured, fresh) if share.code != LAYOUT]
    if trial.extra_reserved_bytes is not None:
        shares = _with_layout(shares, trial, measured, fresh)
    if trial.extra_allocated_bytes is not None:
        trial.causes = [share.as_cause() for share in shares]
    return trial, shares


def shares_against_fresh(measured: Measured, fresh: Measured) -> list[Share]:
    """For a run that did not finish, they are only what it held when it stopped."""
    pair = RunPair(measured.process, fresh.process)
    if measured.trial.status != "ok":
        return shares_until_failure(pair, _peaks(measured), _peaks(fresh))
    shares = shares_between(pair, _peaks(measured), _peaks(fresh))
    for code, nbytes in measured.held.items():
        shares = _set_apart(shares, code, nbytes - fresh.held.get(code, 0), measured.load_location)
    return [share for share in shares if share.bytes]


def _peaks(measured: Measured) -> Peaks:
    trial, peaks = measured.trial, peaks_of(measured.process)
    if trial.training_peak_bytes is not None and FIRST_STEP not in peaks:
        peaks[TRAINING] = trial.training_peak_bytes
    return peaks


def _set_apart(shares: list[Share], code: str, nbytes: int, location: str | None) -> list[Share]:
    """Gives some bytes their own code, and takes them from the share that had them."""
    what, fix, category = _HELD[code]
    sources = [share for share in shares if share.category == category]
    sources += [share for share in shares if share.code == "unexplained"]
    if not nbytes or not sources:
        return shares
    source = sources[0]
    rest = [dataclasses.replace(item, bytes=item.bytes - nbytes) if item is source else item for item in shares]
    return [*rest, Share(code, nbytes, what, fix, location, source.holder)]


def cause_findings(evidence: Evidence, fresh: Trial, resumes: list[tuple[Trial, list[Share]]]) -> Iterator[Finding]:
    """One finding for each cause that has none yet, at its size in the first trial that shows it.

    Between runs that did different work, only a variable that one has and the other lacks is a cause.
    """
    by_cause: dict[tuple[object, ...], dict[str, Share]] = {}
    for trial, shares in resumes:
        for share in shares:
            is_cause = _is_worth_saying(share, trial, fresh)
            if evidence.not_comparable:
                is_cause = share.is_one_sided and share.bytes > tolerance(fresh)
            if is_cause and not _is_known(share, evidence.findings):
                # Strategies differ only in how they load, so each kind of cause is said once for them all.
                is_apart = trial.strategy == AS_WRITTEN or share.code == LAYOUT
                by_cause.setdefault((share.code, is_apart and share.what), {}).setdefault(trial.strategy, share)
    for by_trial in by_cause.values():
        first = next(iter(by_trial.values()))
        if AS_WRITTEN not in by_trial:
            yield first.as_finding(listing((f"{name} ({format_size(one.bytes)})" for name, one in by_trial.items()), 8))
        elif first.code == "checkpoint-retained":
            yield dataclasses.replace(first, fix=let_go_of(first.holder)).as_finding()
        else:
            yield first.as_finding()


def _is_known(share: Share, findings: list[Finding]) -> bool:
    alike = [item for item in findings if item.code == share.code]
    # A run has at most one of each of these.
    if share.code in ("load-peak", "step-on-device") or (share.code in NOT_OF_RESUMING and share.change):
        return bool(alike)
    return any(item.location == share.location and item.severity != "info" for item in alike)


def _is_worth_saying(share: Share, trial: Trial, fresh: Trial) -> bool:
    if share.code == "step-on-device":
        # It costs time, however small it is.
        return share.bytes > 0
    least = tolerance(fresh)
    if share.code in NOT_OF_RESUMING:
        return share.bytes > least
    # A higher peak elsewhere in the fresh run, such as an evaluation of its own, can hide a gap in training.
    trains_higher = (trial.training_peak_bytes or 0) - (fresh.training_peak_bytes or 0) > least
    return share.bytes > least and (not trial.removes_extra or (trains_higher and share.code != LAYOUT))


def _with_layout(shares: list[Share], trial: Trial, measured: Measured, fresh: Measured) -> list[Share]:
    """The shares then add up to the extra need. Where there is no replay, they add up to the extra reserved memory."""
    least = tolerance(fresh.trial)
    # The CUDA allocator rounds requests up to whole blocks, so a small rest is layout too.
    shares = [share for share in shares if share.code != "unexplained" or abs(share.bytes) > least]
    run, fresh_run = replayed(measured.process), replayed(fresh.process)
    extra = trial.extra_reserved_bytes if trial.extra_needed_bytes is None else trial.extra_needed_bytes
    rest = (extra or 0) - sum(share.bytes for share in shares)
    what = "the allocator reserves this beyond what tensors take"
    fix = _EXPAND_SEGMENTS if may_expand(measured.process) else _NOT_BY_LOADING
    if fresh.trial.is_forecast and run and fresh_run and run.event is fresh_run.event:
        # The two differ in nothing but the load.
        return [
            share
            for share in [
                *shares,
                Share(LAYOUT, rest, f"by a forecast, {_BY_LOAD}", _LOAD_LATER, measured.load_location),
            ]
            if share.bytes
        ]
    if run and fresh_run and abs(rest) > least and not fresh.trial.is_forecast:
        by_load, by_evaluation = _unusable_bytes((measured.process, run), (fresh.process, fresh_run))
        evaluated_at = run.event.evaluation_location or fresh_run.event.evaluation_location
        shares.append(Share(LAYOUT, by_load, _BY_LOAD, _LOAD_LATER, measured.load_location))
        shares.append(Share(LAYOUT, by_evaluation, _BY_EVALUATION, fix, evaluated_at))
        rest -= by_load + by_evaluation
        what = "the allocator's layout differs, and neither the load nor an evaluation is the reason"
        if (replaced := replaced_state(measured.process)) and replaced.replaced_bytes > least:
            # The replay does not count state that was made before the load as the load's.
            what = f"the allocator's layout differs after {state_twice(measured.process, replaced)}"
    later = max(
        (share for share in shares if share.code in NOT_OF_RESUMING), key=lambda share: share.bytes, default=None
    )
    if later and later.bytes > least:
        # That work has a layout of its own.
        shares = [dataclasses.replace(share, bytes=share.bytes + rest) if share is later else share for share in shares]
        rest = 0
    return [share for share in [*shares, Share(LAYOUT, rest, what, fix)] if share.bytes]


def _unusable_bytes(resumed: tuple[Process, Replayed], fresh: tuple[Process, Replayed]) -> tuple[int, int]:
    """How much more of the resumed run's need is stranded free memory: by the load, and by unshared evaluations."""
    evaluate_alike = _evaluations(resumed[1].trace).keys() == _evaluations(fresh[1].trace).keys()
    by_evaluation, by_load = [], []
    for process, run in (resumed, fresh):
        slack = _slack(run.requests, run.need)
        requests = run.requests
        if not evaluate_alike:
            for spans in _evaluations(run.trace).values():
                for start, end in spans:
                    requests = allocator.without_span(requests, start, end)
        without_evaluation = slack if requests is run.requests else _slack(requests)
        unloaded = without_loads(run, requests, load_spans(process, run.trace))
        by_evaluation.append(slack - without_evaluation)
        by_load.append(0 if unloaded is requests else without_evaluation - _slack(unloaded))
    return by_load[0] - by_load[1], by_evaluation[0] - by_evaluation[1]


def _slack(requests: allocator.Requests, need: allocator.Need | None = None) -> int:
    """What a program needs beyond its tensors."""
    return (need or allocator.find_need(requests)).needed_bytes - allocator.peak_live_bytes(requests)


def _evaluations(trace: allocator.Trace) -> dict[int, list[tuple[int, int]]]:
    """Where each evaluation begins and ends, by the number of steps before it."""
    spans: dict[int, list[tuple[int, int]]] = {}
    steps, began = 0, None
    for name, position in trace.marks:
        steps += name == STEPPED
        if name == "evaluation":
            began = position
        elif began is not None and name in ("forward", "backward", "optimizer"):
            spans.setdefault(steps, []).append((began, position))
            began = None
    return spans
