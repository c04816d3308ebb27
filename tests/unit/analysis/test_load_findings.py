"""What a load costs: one run by itself, and less what a baseline shows too."""

import pytest
from recordings import MIB, PEAK, a_load, a_process, a_startup, retained, steps

from checkpoint_doctor.analysis.config_diff import RunPair
from checkpoint_doctor.analysis.load_findings import RUN_FIX, Resume, load_findings
from checkpoint_doctor.analysis.memory_diff.shares import Share
from checkpoint_doctor.recording.memory_events import OptimizerLoad

KEEPS = a_process(a_load(), retained(), *steps())
HEALTHY = a_process(*steps())
KEPT = Share("checkpoint-retained", 10 * MIB, "", "", "train.py:5")


@pytest.mark.parametrize(
    ("resume", "severities"),
    [
        (Resume(RunPair(KEEPS)), ["warning"]),
        (Resume(RunPair(KEEPS, HEALTHY), [KEPT]), ["warning"]),
        (Resume(RunPair(KEEPS, KEEPS)), ["info"]),
        (Resume(RunPair(KEEPS, HEALTHY)), []),
    ],
    ids=["alone", "extra", "the baseline keeps it too", "the baseline made the same tensors"],
)
def test_a_kept_checkpoint_counts_only_beyond_the_baseline(resume, severities):
    assert [item.severity for item in load_findings([resume])] == severities


def test_each_rank_is_set_against_its_own_baseline():
    other = a_process(a_load(), retained(), *steps(), rank=1)
    (found,) = load_findings([Resume(RunPair(KEEPS, HEALTHY)), Resume(RunPair(other, HEALTHY), [KEPT])])
    assert found.message.endswith("(On rank 1.)")


@pytest.mark.parametrize(("has_gap", "severity"), [(False, "info"), (True, "warning")])
def test_state_that_existed_twice_below_the_peak_matters_only_with_a_gap(has_gap, severity):
    load = OptimizerLoad(identity=1, location="train.py:7", before=[], after=[], replaced_bytes=8 * MIB)
    process = a_process(a_startup(PEAK - MIB), a_load(), load, *steps())
    (found,) = load_findings([Resume(RunPair(process, HEALTHY), has_gap=has_gap)])
    assert (found.code, found.severity) == ("load-peak", severity)


@pytest.mark.parametrize(("via", "fix"), [(None, "Let go of `ckpt` once"), ("ultralytics", RUN_FIX)])
def test_no_edit_is_spelled_out_where_edits_are_tried(via, fix):
    process = a_process(a_load(via=via), retained(is_variable=not via), *steps())
    (found,) = load_findings([Resume(RunPair(process), tries_edits=True)])
    assert found.fix.startswith(fix)
