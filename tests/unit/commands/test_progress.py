"""What is printed on standard error while a command works."""

import time

import pytest

from checkpoint_doctor import UsageError
from checkpoint_doctor.commands.app import app
from checkpoint_doctor.commands.progress import percent_lines, progress_bar, trial_lines

COMMANDS = ["--fresh", "python train.py", "--resume", "python train.py --resume last.pt"]


@pytest.mark.parametrize(("seconds_each", "percents"), [(0.001, []), (1, range(0, 100, 10))])
def test_only_slow_work_prints_percentages_into_a_pipe(capsys, monkeypatch, seconds_each, percents):
    done = 0
    monkeypatch.setattr(time, "monotonic", lambda: done * seconds_each)
    with progress_bar(percent_lines()) as progress:
        for done in range(1000):
            progress("verifying", done, 1000)
    assert capsys.readouterr().err.splitlines() == [f"ckpt-doctor: verifying ({n}% done)" for n in percents]


def test_trials_are_numbered_without_the_skipped_ones(capsys):
    progress = trial_lines(skip_first=True)
    for label, done in ("prepare", 0), ("fresh", 1), ("fresh", 1), ("mmap", 5):
        progress(label, done, 9)
    assert capsys.readouterr().err.splitlines() == ["ckpt-doctor: fresh (trial 1)", "ckpt-doctor: mmap (trial 2)"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["compare-resume", *COMMANDS, "--device", "cpu"],
        ["compare-resume", *COMMANDS, "--strategy", "typo"],
        ["check-resume", *COMMANDS, "--steps", "0"],
        ["watch", "--try-fixes", "--memory-limit", "typo", "--", "python", "train.py"],
    ],
)
def test_nothing_is_printed_before_a_usage_error(capsys, arguments):
    with pytest.raises(UsageError):
        app(arguments)
    assert capsys.readouterr().err == ""
