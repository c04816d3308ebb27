"""On a GPU, rounding noise in the steps after a resume is no divergence. On the CPU every bit counts."""

import pytest

from checkpoint_doctor.analysis.step_diff import compare_steps, first_real
from checkpoint_doctor.analysis.training_state import TrackedRun
from checkpoint_doctor.recording.reader import Process
from checkpoint_doctor.recording.state_events import Stretch, Update


def one_update(error, on_gpu):
    stretch, process = Stretch(number=1, steps_done=0, recorded_steps=0, after_save=False), Process()
    process.add(
        Update(
            stretch=1,
            step=1,
            inputs=["#1"],
            batch_size=4,
            losses=[2 + error],
            rates=[0.1],
            gradients=repr(error),
            gradient_sample=[1 + error, -1],
            had_gradients=False,
            skipped=False,
            on_gpu=on_gpu,
        )
    )
    return TrackedRun(process, stretch, [])


@pytest.mark.parametrize(("error", "on_gpu", "what"), [(1e-6, True, None), (0.1, True, "loss"), (1e-6, False, "loss")])
def test_what_counts_as_a_difference(error, on_gpu, what):
    difference = first_real(compare_steps(one_update(0, on_gpu), one_update(error, on_gpu)))
    assert (difference and difference.what) == what
