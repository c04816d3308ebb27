"""The run's highest point, its workers, and the whole node's host memory."""

import pytest
from recordings import MIB, PEAK, a_process, a_recording, a_split, a_startup, censuses, diagnosed, steps
from support import codes, finding

from checkpoint_doctor.analysis.processes import nvidia_smi_peak
from checkpoint_doctor.analysis.run.verdict import diagnose_run
from checkpoint_doctor.recording.memory_events import EvaluationBatches, HostPeak, Workers


def test_the_verdict_names_a_start_up_that_peaks_above_training():
    assert "highest point was 300.0 MiB, in start-up." in diagnosed(a_startup(3 * PEAK), *steps()).verdict


@pytest.mark.parametrize(("times", "severity"), [(1.5, "info"), (3, "warning")])
def test_a_larger_batch_in_evaluation(times, severity):
    batches = EvaluationBatches(step=1, batches=0, batch_shape=[256, 8], location="train.py:30")
    found = finding(diagnosed(*steps(evaluation_peak_bytes=int(times * PEAK)), batches), "evaluation-peak")
    assert (found["severity"], found["location"]) == (severity, "train.py:30")
    assert "Its batch is 256, and training's is 32." in found["message"]


def test_reserved_memory_and_nvidia_smi_cover_an_evaluation():
    evaluated = steps(peak_reserved_bytes=PEAK, evaluation_peak_bytes=3 * PEAK, evaluation_reserved_bytes=30 * PEAK)
    events = [*evaluated, a_split(context_bytes=500 * MIB)]
    result = diagnosed(*events, device="cuda:0")
    assert result.ranks[0].peak_reserved_bytes == 30 * PEAK
    assert "The allocator had reserved" in finding(result, "evaluation-peak")["message"]
    assert nvidia_smi_peak(a_process(*events, device="cuda:0")) == 30 * PEAK + 500 * MIB


def test_a_variable_that_is_most_of_the_peak_and_does_not_grow():
    result = diagnosed(*steps(40), *censuses(lambda step: {"bytes": 80 * MIB, "count": 1}))
    assert finding(result, "bounded-growth")["holder"] == "kept"
    assert "`kept` held at least 80% of that." in result.verdict


@pytest.mark.parametrize(
    ("mebibytes", "grows"),
    [
        (lambda step: 2 * step, True),
        (lambda step: 20 * min(step, 4), False),
        (lambda step: 200 * (step > 50), False),
        (lambda step: 100 * (step % 10 > 4), False),
    ],
    ids=["steadily", "while warming up", "in one jump", "with each batch"],
)
def test_workers_that_take_more_memory(mebibytes, grows):
    readings = [Workers(step=step, private_bytes={"7": (9 + mebibytes(step)) * MIB}) for step in range(1, 100, 5)]
    assert ("worker-growth" in codes(diagnosed(*steps(100), *readings))) == grows


def test_the_nodes_host_peak_has_every_ranks_load_and_its_workers():
    events = [HostPeak(bytes=700 * MIB), Workers(step=1, private_bytes={"7": 20 * MIB, "8": 30 * MIB}), *steps()]
    ranks = [a_process(*events, rank=rank, world_size=3) for rank in range(3)]
    assert diagnose_run(a_recording(*ranks)).node_host_peak_bytes == 3 * 750 * MIB
