"""What-ifs, against real runs of the program that each one describes."""

import pytest
from allocator_samples import MIB, event, need_mib, own_segment, requests, runs, snapshot_of, trace, training_state

from checkpoint_doctor.analysis.allocator import (
    FORECAST_STRATEGIES,
    TrainingState,
    from_snapshot,
    made_later,
    never_freed,
    replay,
    resumed,
    verify,
    with_expandable_segments,
    without_allocations,
    without_span,
)
from checkpoint_doctor.base.errors import UsageError

RESUMES = ["cpu-del", "cuda-del", "saved-kept"]


def forecast(file, strategy):
    return resumed(requests(file, "fresh"), strategy, training_state(file))


@pytest.mark.parametrize("strategy", RESUMES)
@pytest.mark.parametrize("file", ["transformer", "transformer-expandable"])
def test_a_fresh_run_forecasts_the_real_resumes_need(file, strategy):
    assert need_mib(forecast(file, strategy)) == pytest.approx(runs(file)[strategy]["smallest_cap_mib"], rel=0.01)


@pytest.mark.parametrize("strategy", RESUMES)
@pytest.mark.parametrize("file", ["transformer", "convolutions"])
def test_a_fresh_run_forecasts_what_the_resume_reserves(file, strategy):
    assert replay(forecast(file, strategy)).peak_reserved_bytes == runs(file)[strategy]["peak_reserved_mib"] * MIB


def test_safe_resume_needs_what_a_fresh_run_needs():
    assert need_mib(forecast("transformer", "safe-resume")) == need_mib(requests("transformer", "fresh"))


@pytest.mark.parametrize("strategy", FORECAST_STRATEGIES)
def test_every_strategy_needs_at_least_the_tensors_of_a_fresh_run(strategy):
    assert need_mib(forecast("convolutions", strategy)) >= runs("convolutions")["fresh"]["peak_allocated_mib"]


def test_state_that_the_constructor_made_is_replaced_by_the_load():
    fresh = verify(from_snapshot(snapshot_of([*own_segment(100, 40), *own_segment(200, 40), *own_segment(300, 20)])))
    loaded = resumed(fresh, "cpu-del", TrainingState(load_at=4, weights=[1], optimizer_state=[3]))
    assert need_mib(loaded) == 120


def test_a_strategy_without_a_forecast_is_refused():
    with pytest.raises(UsageError, match="no forecast for 'state-downcast'"):
        forecast("transformer", "state-downcast")


def test_an_allocation_that_the_trace_lacks_is_refused():
    with pytest.raises(UsageError, match="no allocation at position 0"):
        resumed(requests("transformer", "fresh"), "cpu-del", TrainingState(10, [0], []))


@pytest.mark.parametrize("name", ["one-stream", "another-seed", "streams", "empty-cache"])
def test_as_if_expandable_gives_the_real_outcomes(name):
    as_if = with_expandable_segments(requests("patterns", name))
    real = {limit: fitted for limit, fitted, _ in runs("patterns-expandable")[name]["outcomes"]}
    assert {limit: replay(as_if, limit * MIB).fits for limit in real} == real


@pytest.mark.parametrize("strategy", ["cpu-del", "cuda-del"])
def test_a_resume_without_its_load_needs_what_the_fresh_run_needs(strategy):
    marks, recorded = dict(trace("transformer", strategy).marks), requests("transformer", strategy)
    load, update = range(marks["built"], marks["loaded"]), marks["backward 0"]
    state = list(never_freed(recorded.replaced(request for request in recorded if request[4] < update), load))
    edited = made_later(without_allocations(recorded, set(load) - set(state)), state, update)
    assert need_mib(edited) == runs("transformer")["fresh"]["smallest_cap_mib"]


@pytest.fixture
def span_with_a_survivor():
    events = [*own_segment(100, 100), *own_segment(300, 30), event("free_completed", 100, 100)]
    return verify(from_snapshot(snapshot_of(events)))


def test_what_outlives_a_span_stays(span_with_a_survivor):
    assert need_mib(without_span(span_with_a_survivor, 0, 5)) == 30


def test_an_allocation_can_be_left_out(span_with_a_survivor):
    assert need_mib(without_allocations(span_with_a_survivor, [3])) == 100


def test_a_run_with_no_requests_needs_nothing(span_with_a_survivor):
    assert need_mib(span_with_a_survivor.replaced([])) == 0
