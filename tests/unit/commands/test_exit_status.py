"""A check that could not be made never passes."""

import pytest

from checkpoint_doctor.base.findings import finding
from checkpoint_doctor.base.results import Comparison, Diff, ResumeCheck, Trial, WatchReport
from checkpoint_doctor.base.strategies import AS_WRITTEN, FRESH
from checkpoint_doctor.commands.output import Output


def found(*codes):
    return [finding(code, "", "") for code in codes]


def comparison(statuses, *codes):
    trials = [Trial(strategy=name, status=status) for name, status in statuses.items()]
    return Comparison(device="cpu", workload="", trials=trials, findings=found(*codes))


RESULTS = {
    "exact": (ResumeCheck(exact=True), 0, 0),
    "other batches": (ResumeCheck(exact=False, findings=found("runs-diverge")), 0, 1),
    "cannot be told": (ResumeCheck(exact=None), 2, 2),
    "cannot be told, with a warning": (ResumeCheck(exact=None, findings=found("runs-diverge")), 2, 2),
    "no step": (WatchReport(script=[], ranks=[], findings=found("nothing-recorded")), 2, 2),
    "other digests": (Diff(paths=[], runs=[], findings=found("not-comparable")), 2, 2),
    "other batch sizes": (comparison({FRESH: "ok", AS_WRITTEN: "ok"}, "not-comparable"), 2, 2),
    "the fresh start failed": (comparison({FRESH: "failed", "naive": "ok"}, "trial-failed"), 2, 2),
    "the resume failed": (comparison({FRESH: "ok", AS_WRITTEN: "failed", "run": "ok"}, "trial-failed"), 2, 2),
    "a fix failed": (comparison({FRESH: "ok", AS_WRITTEN: "ok", "run": "failed"}, "trial-failed"), 0, 1),
    "out of memory is an answer": (comparison({FRESH: "ok", AS_WRITTEN: "oom"}, "out-of-memory"), 1, 1),
}


@pytest.mark.parametrize("case", RESULTS)
def test_the_status_by_default_and_when_warnings_fail(case):
    result, *statuses = RESULTS[case]
    assert [Output(True, {}, level).emit(result, list) for level in ("error", "warning")] == statuses
