"""A fix counts only if the script still trains as it did."""

import pytest
from recordings import a_process, a_recording, steps

from checkpoint_doctor.commands.reruns import Reruns
from checkpoint_doctor.fixes.table import FIXES
from checkpoint_doctor.launch.recorded import Run


def run_with(loss):
    recording = a_recording(a_process(*steps(loss=loss)))
    return Run(recording, recording.ending)


@pytest.mark.parametrize(
    ("name", "fixed", "repeated", "status", "same"),
    [
        ("release", 1.0, 1.0, "ok", True),
        ("release", 1.00001, 1.0, "failed", False),
        ("release", 1.00001, 1.000005, "ok", None),
        ("release", float("nan"), 1.000005, "failed", False),
        ("fused-optimizer", 1.00001, 1.0, "ok", None),
        ("fused-optimizer", 1.1, 1.0, "failed", False),
    ],
)
def test_losses_are_checked_against_the_noise_between_unchanged_runs(name, fixed, repeated, status, same):
    reruns = Reruns(run_with(1.0), lambda fix: run_with(fixed if fix else repeated), steps=3, limit=None)
    rerun = reruns.with_fix(FIXES[name])
    assert rerun.status == status
    assert rerun.same_losses is same
