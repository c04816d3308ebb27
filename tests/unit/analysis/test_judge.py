"""One judge, for strategies and for a user's commands."""

import pytest
from recordings import MIB, PEAK, a_load, a_process, a_recording, a_startup, out_of_memory, steps
from support import codes, finding

from checkpoint_doctor.analysis.comparability import outcome, why_not_comparable
from checkpoint_doctor.base.findings import Finding
from checkpoint_doctor.base.results import Trial
from checkpoint_doctor.commands.compare_resume.evidence import Evidence, Measured, measure_command
from checkpoint_doctor.commands.compare_resume.verdict import judge


def row(name, extra=0, status="ok", held=None, **fields):
    peaks = {"peak_allocated_bytes": PEAK + extra, "training_peak_bytes": PEAK + extra} if status == "ok" else {}
    return Measured(Trial(name, status, code=f"# {name}", **peaks, **fields), held or {})


def judged(*resumes, fresh=None, **fields):
    setup = {"device": "cpu", "workload": "", "memory_limit_bytes": None, "environment": {}}
    return judge(Evidence(fresh=fresh or row("fresh"), resumes=list(resumes), **setup, **fields))


def test_of_strategies_that_tie_the_one_with_the_least_host_memory_is_recommended():
    result = judged(row("kept", 9 * MIB), row("del", host_peak_bytes=9), row("safe", host_peak_bytes=1))
    assert result.subject == "kept"
    assert result.recommended == "safe"
    assert result.tied == ["del"]


@pytest.mark.parametrize("fault", [{"caveat": "loses state"}, {"state_matches": False}])
def test_a_strategy_that_loses_state_is_never_recommended(fault):
    assert judged(row("kept", 9 * MIB), row("lossy", **fault)).recommended == "kept"


def test_the_smallest_fix_that_closes_the_gap_is_recommended():
    fixes = [row("small", 5 * MIB), row("medium", host_peak_bytes=9), row("large", host_peak_bytes=1)]
    assert judged(row("as-written", 9 * MIB), fixes=fixes).recommended == "medium"


def test_a_fix_that_only_helps_is_recommended_where_none_closes_the_gap():
    assert judged(row("as-written", 9 * MIB), fixes=[row("a", 9 * MIB), row("b", 5 * MIB)]).recommended == "b"


def test_a_fix_that_changes_nothing_is_not_recommended():
    result = judged(row("as-written", 9 * MIB), fixes=[row("a", 9 * MIB), row("b", status="oom")])
    assert result.recommended is None
    assert "No fix that was tried helped." in result.notes
    assert codes(result, "error") == set()


def test_fixes_that_were_skipped_are_not_said_to_have_failed():
    assert "No fix could be tried." in judged(row("as-written", 9 * MIB), fixes=[row("a", status="skipped")]).notes


def test_a_healthy_resume_needs_no_fix():
    result = judged(row("as-written"), fixes=[row("a")])
    assert result.recommended is None
    assert result.verdict.startswith("No problem found")


@pytest.mark.parametrize(("reserved", "is_noted"), [((None, None), False), ((10 * MIB, 30 * MIB), True)])
def test_only_a_gpu_keeps_a_deleted_dict_in_its_cache(reserved, is_noted):
    fresh, deleted = ({"allocated_after_load_bytes": 10 * MIB, "reserved_after_load_bytes": one} for one in reserved)
    result = judged(row("skipped", status="skipped"), row("del", **deleted), fresh=row("fresh", **fresh))
    assert any("allocator's cache" in note for note in result.notes) is is_noted


@pytest.mark.parametrize("extra", [0, 9 * MIB])
def test_the_verdict_names_each_object_that_lost_state(extra):
    lost = [Finding("state-lost", "warning", f"`{name}` begins anew.", "", holder=name) for name in ("critic", "actor")]
    assert "`critic` begins anew. Also affected: `actor`." in judged(row("as-written", extra), findings=lost).verdict


def test_the_causes_add_up_to_the_extra_memory():
    result = judged(row("kept", 9 * MIB, held={"optimizer-state-cast": 6 * MIB}))
    assert finding(result, "optimizer-state-cast")["bytes"] == 6 * MIB
    assert finding(result, "unexplained")["bytes"] == 3 * MIB


def test_reserved_memory_beyond_what_is_allocated_is_layout():
    result = judged(row("del", peak_reserved_bytes=PEAK + 20 * MIB), fresh=row("fresh", peak_reserved_bytes=PEAK))
    assert finding(result, "allocator-layout")["bytes"] == 20 * MIB


def test_nothing_is_recommended_without_a_fresh_start():
    result = judged(row("safe"), fresh=row("fresh", status="oom"))
    assert result.recommended is None
    assert "fresh start itself runs out of memory" in result.verdict


def test_a_commands_row():
    measured = measure_command(Trial("as-written", "ok"), a_process(a_startup(), a_load(), *steps()))
    assert measured.trial.peak_allocated_bytes == PEAK
    assert [label for label, _, _ in measured.trial.timeline] == ["load", "step 1", "step 2", "step 3"]


@pytest.mark.parametrize(
    ("recorded", "limit", "status"),
    [
        (steps(3), None, "ok"),
        (steps(3), PEAK - 1, "oom"),
        (steps(2), None, "failed"),
        ([*steps(2), out_of_memory(3)], None, "oom"),
        (steps(3, covers=1)[-1:], None, "ok"),
    ],
)
def test_a_runs_status(recorded, limit, status):
    assert outcome(a_recording(a_process(*recorded)), None, 3, limit)[0] == status


def test_a_resume_that_does_other_work_is_given_its_bytes():
    result = judged(row("as-written", 9 * MIB), not_comparable=["the largest batch differs"])
    assert finding(result.to_dict(), "not-comparable")["bytes"] == 9 * MIB
    assert "resuming needs 9.0 MiB" in result.verdict


def test_runs_with_other_batches_are_not_comparable():
    reasons = why_not_comparable(a_process(*steps()), a_process(*steps(batch_shape=[16, 8])))
    assert reasons == ["the largest batch is 32x8 when fresh and 16x8 when resumed"]


def test_no_strategy_is_advised_where_the_fresh_start_does_not_fit():
    result = judged(row("kept", status="oom"), fresh=row("fresh", status="oom"))
    assert [item.fix for item in result.findings] == ["Lower the batch size, or raise --memory-limit."] * 2
