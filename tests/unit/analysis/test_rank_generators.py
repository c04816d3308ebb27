"""Other random numbers are a warning. The same ones on every rank are an error."""

import pytest
from recordings import a_recording

from checkpoint_doctor.analysis.state_diff.ranks import RankCheck
from checkpoint_doctor.analysis.training_state import track
from checkpoint_doctor.commands.check_resume.ignored import Ignored
from checkpoint_doctor.commands.check_resume.verdict import judge
from checkpoint_doctor.launch.recorded import Run
from checkpoint_doctor.recording.reader import Process
from checkpoint_doctor.recording.state_events import (
    FORWARD,
    GENERATOR,
    Holder,
    Inventory,
    Raised,
    Stretch,
    Update,
    Value,
)


def one_step(seed):
    stretch, process = Stretch(number=1, steps_done=3, recorded_steps=3, after_save=False), Process()
    for updates in (0, 1):
        state = Value(kind="rng", digest=f"{seed}{updates}")
        holder = Holder(name="noise", role=GENERATOR, class_name="Generator", values={"": state})
        process.add(Inventory(point=FORWARD, stretch=1, updates=updates, holders=[holder]))
    flags = dict.fromkeys(("had_gradients", "skipped", "on_gpu"), False)
    results = {"losses": [seed], "gradients": str(seed), "gradient_sample": [seed]}
    process.add(Update(stretch=1, step=1, inputs=["#1"], batch_size=4, rates=[0.1], **results, **flags))
    return track(process, stretch)


def a_run(status, *processes):
    recording = a_recording(*processes, status=status)
    return Run(recording, recording.ending)


@pytest.mark.parametrize(
    ("fresh", "resumed", "ranks", "cause", "severity"),
    [
        ((1, 2), (1, 1), [1], "shared-by-ranks", "error"),
        ((1, 2), (3, 3), [0, 1], "shared-by-ranks", "error"),
        ((1, 2), (3, 4), [0, 1], "not-restored", "warning"),
        ((1, 1), (3, 3), [0, 1], "not-restored", "warning"),
    ],
)
def test_the_seeds_of_two_ranks(fresh, resumed, ranks, cause, severity):
    checks = [RankCheck(rank, one_step(fresh[rank]), one_step(resumed[rank]), []) for rank in (0, 1)]
    result = judge(checks, a_run(0), repeats=True, ignored=Ignored([]), misfits=[])
    assert [(item.name, item.cause, item.ranks) for item in result.lost] == [("noise", cause, ranks)]
    assert [item.severity for item in result.findings] == [severity]
    assert ("is whole" in result.verdict) == (severity == "warning")


def test_a_failure_is_that_of_the_rank_that_raised_first():
    checks = [RankCheck(rank, one_step(rank), one_step(rank), []) for rank in (0, 1)]
    errors = {"train.py:30": "RuntimeError: Connection closed by peer", "train.py:12": "KeyError: 'epoch'"}
    for check, (location, message) in zip(checks, errors.items(), strict=True):
        check.resumed.process.add(Raised(message=message, location=location))
    resumed = a_run(1, *(check.resumed.process for check in checks))
    (found,) = judge(checks, resumed, repeats=True, ignored=Ignored([]), misfits=[]).findings
    assert (found.message, found.location) == ("The resumed run raised KeyError: 'epoch'", "train.py:12")
