"""What the allocator's replay adds to a diagnosis."""

import dataclasses

import pytest
from allocator_samples import FOLDER, MIB, event, own_segment, runs, snapshot_of, trace, training_state
from recordings import a_load, a_process, a_recording, a_state_load, steps
from support import codes, doctor, finding

from checkpoint_doctor.analysis import allocator
from checkpoint_doctor.analysis.run.need import resume_will_not_fit
from checkpoint_doctor.analysis.run.summary import summarise
from checkpoint_doctor.analysis.run.verdict import diagnose_run
from checkpoint_doctor.base.results import Trial
from checkpoint_doctor.base.search import confirmed_limit
from checkpoint_doctor.commands.compare_resume.evidence import Evidence, Measured
from checkpoint_doctor.commands.compare_resume.report import comparison_document
from checkpoint_doctor.commands.compare_resume.verdict import judge
from checkpoint_doctor.commands.diff.recordings import diagnose_pair
from checkpoint_doctor.commands.watch.recordings import report
from checkpoint_doctor.commands.watch.report import run_document
from checkpoint_doctor.recording.events import Evaluation
from checkpoint_doctor.recording.memory_events import AllocatorTrace
from checkpoint_doctor.render.html import render_html

REAL = runs("transformer")


def fresh_transformer(*more, capacity_mib=80_000, optimizer="AdamW"):
    state = training_state("transformer")
    recorded = dataclasses.replace(trace("transformer", "fresh"), marks=(allocator.Mark("forward", state.load_at),))
    traced = AllocatorTrace(
        trace=allocator.encode(recorded),
        steps=3,
        capacity_bytes=capacity_mib * MIB,
        weights=state.weights,
        optimizer_state=state.optimizer_state,
        host_state_bytes=state.host_state_bytes,
    )
    process = a_process(traced, *(more or steps()), device="cuda:0", settings={"optimizer": optimizer})
    return process, summarise(process)


def forecasts(rank):
    return {item.strategy: item.needed_bytes / MIB for item in rank.resume_forecast}


def test_a_ranks_need_is_the_real_one():
    _, rank = fresh_transformer()
    assert rank.needed_bytes / MIB == pytest.approx(REAL["fresh"]["smallest_cap_mib"], rel=0.01)
    assert rank.replayed_reserved_bytes / MIB == REAL["fresh"]["peak_reserved_mib"]


@pytest.mark.parametrize("strategy", ["saved-kept", "cuda-del", "cpu-del"])
def test_a_fresh_run_forecasts_each_resume(strategy):
    assert forecasts(fresh_transformer()[1])[strategy] == pytest.approx(REAL[strategy]["smallest_cap_mib"], rel=0.01)


def test_safe_resume_is_forecast_as_a_plain_load_where_it_cannot_place_state_late():
    needs = forecasts(fresh_transformer(optimizer="Shampoo")[1])
    assert needs["safe-resume"] == needs["cpu-del"]


def test_a_resume_that_will_not_fit_names_one_that_will():
    (found,) = resume_will_not_fit(*fresh_transformer(capacity_mib=REAL["fresh"]["smallest_cap_mib"]))
    assert "saved-kept" in found.message
    assert found.fix.startswith("Resume by safe-resume")


def test_watch_reports_the_need_and_warns_of_the_resume():
    process, _ = fresh_transformer(capacity_mib=REAL["fresh"]["smallest_cap_mib"])
    result = diagnose_run(a_recording(process))
    assert codes(result, "warning") == {"resume-will-not-fit"}
    assert "This run needs" in render_html(run_document(result))


def test_an_evaluation_that_ends_the_run_and_sets_its_peak_gives_no_need():
    last = Evaluation(phases={}, splits={}, peak_allocated_bytes=900 * MIB, peak_reserved_bytes=900 * MIB)
    assert fresh_transformer(*steps(), last)[1].needed_bytes is None


def test_a_resume_that_will_fit_is_no_finding():
    assert list(resume_will_not_fit(*fresh_transformer())) == []


def test_a_resumed_run_gets_no_forecast():
    assert fresh_transformer(a_load(), a_state_load(entries=4), *steps())[1].resume_forecast == []


def test_a_peak_after_the_traced_steps_gives_no_need():
    _, rank = fresh_transformer(*steps(9, lambda step: {"peak": step * 100 * MIB}))
    assert rank.needed_bytes is None
    assert "peaked after step 3" in rank.not_replayed


@pytest.mark.parametrize("traced", [AllocatorTrace(trace="damaged"), AllocatorTrace(trace=None, problem="No history")])
def test_a_trace_that_cannot_be_replayed_gives_a_reason_and_no_need(traced):
    process = a_process(traced, *steps(), device="cuda:0")
    rank = summarise(process)
    assert rank.needed_bytes is None
    assert rank.not_replayed


def made_up(name, events, marks, reserved_mib, *recorded, **fields):
    """A run whose tensors peak at 140 MiB."""
    built = allocator.from_snapshot(snapshot_of(events), marks=marks)
    process = a_process(
        AllocatorTrace(trace=allocator.encode(built), steps=3, **fields), *recorded, *steps(), device="cuda:0"
    )
    peaks = {"peak_allocated_bytes": 140 * MIB, "training_peak_bytes": 140 * MIB}
    return Measured(
        Trial(name, "ok", peak_reserved_bytes=reserved_mib * MIB, **peaks), load_location="train.py:5", process=process
    )


# 20 MiB that stay, and then 120 that do not.
TRAINING = [*own_segment(1000, 20), *own_segment(2000, 120)]
# The same after 100 MiB came and went. What stays now keeps that segment, which is too small for the 120.
AFTER_OTHER_WORK = [
    *own_segment(500, 100),
    event("free_completed", 500, 100),
    event("alloc", 500, 20),
    *own_segment(2000, 120),
]


def compared(resumed):
    fresh = made_up("fresh", TRAINING, [("forward", 0), ("optimizer", 4)], 140)
    setup = {"device": "cuda", "workload": "", "memory_limit_bytes": None, "environment": {}}
    return judge(Evidence(fresh=fresh, resumes=[resumed], **setup))


def test_layout_that_the_load_causes_is_charged_to_the_load():
    marks = [("load", 0), ("load ended 1", 2), ("forward", 3), ("optimizer", 6)]
    result = compared(made_up("as-written", AFTER_OTHER_WORK, marks, 220, a_load()))
    found = finding(result, "allocator-layout")
    assert result.verdict.startswith("Resuming needs 80.0 MiB (+57%) more")
    assert found["bytes"] == 80 * MIB
    assert found["location"] == "train.py:5"


def test_layout_that_an_evaluation_causes_is_not_charged_to_the_load():
    marks = [("load", 0), ("load ended 1", 0), ("evaluation", 0), ("forward", 3), ("optimizer", 6)]
    resumed = made_up("as-written", AFTER_OTHER_WORK, marks, 220, a_load(), evaluation_location="train.py:9")
    found = finding(compared(resumed), "allocator-layout")
    assert found["bytes"] == 80 * MIB
    assert found["location"] == "train.py:9"
    assert found["fix"].startswith("No way of loading removes")


def test_memory_that_is_reserved_but_not_needed_is_no_problem():
    events = [*own_segment(500, 10 + 4), event("free_completed", 500, 14), *TRAINING]
    result = compared(made_up("as-written", events, [("forward", 3), ("optimizer", 7)], 154))
    assert result.trials[1].extra_reserved_bytes == 14 * MIB
    assert result.trials[1].extra_needed_bytes == 0
    assert result.verdict.startswith("No problem found")


def test_the_page_draws_both_runs_segments():
    marks = [("load", 0), ("load ended 1", 2), ("forward", 3), ("optimizer", 6)]
    page = render_html(comparison_document(compared(made_up("as-written", AFTER_OTHER_WORK, marks, 220, a_load()))))
    assert "Segments at the peak" in page
    assert "Every allocation of as-written" in page


@pytest.mark.parametrize(
    ("name", "expected"), [("fragmented", {"out-of-memory", "fragmentation"}), ("filled", {"out-of-memory"})]
)
def test_a_snapshot_tells_fragmentation_from_tensors(name, expected):
    assert codes(report(FOLDER / f"{name}.pickle")) == expected


def test_a_snapshots_limit_makes_the_shortfall_exact():
    assert "110.0 MiB more would have let" in report(FOLDER / "fragmented.pickle", "440MiB").verdict


def test_a_damaged_snapshot_gets_one_line(path):
    path.write_bytes((FOLDER / "fragmented.pickle").read_bytes()[:900])
    done = doctor("report", path)
    assert done.returncode == 2
    assert done.stderr.startswith("error: Cannot read the memory snapshot")


@pytest.mark.parametrize(("real_mib", "runs_taken"), [(1000, 2), (1050, 3), (950, 3)])
def test_a_need_is_confirmed_from_both_sides(real_mib, runs_taken):
    tried = []
    limit = confirmed_limit(
        lambda limit: tried.append(limit) or limit >= real_mib * MIB or limit < 900 * MIB, 1000 * MIB
    )
    assert 0 <= limit / MIB - real_mib < 32
    assert len(tried) == runs_taken


@pytest.mark.parametrize("real_mib", [40, 300, 1900])
def test_a_limit_far_from_the_need_is_still_found(real_mib):
    assert 0 <= confirmed_limit(lambda limit: limit >= real_mib * MIB, 1000 * MIB) / MIB - real_mib < 32


def test_a_run_that_never_trains_has_no_limit():
    assert confirmed_limit(lambda limit: False, 1000 * MIB) is None


def test_diff_leads_with_the_need():
    fresh = made_up("fresh", TRAINING, [("forward", 0), ("optimizer", 4)], 140)
    other = made_up("other", AFTER_OTHER_WORK, [("forward", 3), ("optimizer", 6)], 220)
    result = diagnose_pair(a_recording(fresh.process), a_recording(other.process))
    assert result.verdict.startswith("B needs 80.0 MiB more than A, which needs 140.0 MiB.")
