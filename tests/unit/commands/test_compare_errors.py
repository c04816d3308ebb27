"""What compare-resume says of a resume command that finds no checkpoint."""

from types import SimpleNamespace

import pytest
from recordings import a_process, a_recording, steps

from checkpoint_doctor import RunError
from checkpoint_doctor.commands.compare_resume.commands import compare_commands
from checkpoint_doctor.launch.recorded import Run

ADVICE = "train and save once first"


def error_of(*recorded, status=0, last_line=""):
    """Both commands run alike."""
    recording = a_recording(a_process(*recorded), status=status)
    run = Run(recording, recording.ending, last_line)
    runs = SimpleNamespace(steps=3, limit=None, resume=lambda *_: run, start=lambda *_: run)
    with pytest.raises(RunError) as caught:
        compare_commands(runs, ["train"], ["train", "--resume", "last.pt"])
    return str(caught.value)


@pytest.mark.parametrize(
    ("last_line", "is_advised"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'last.pt'", True),
        ("checkpoint_doctor.base.errors.UnreadableError: last.pt does not exist.", True),
        ("ValueError: Can't find a valid checkpoint at out/checkpoint-500", True),
        ("AssertionError: last.pt not found", True),
        ("KeyError: 'typo'", False),
        ("ModuleNotFoundError: No module named 'checkpoint_doctor'", False),
    ],
)
def test_a_failure_that_may_be_a_missing_checkpoint(last_line, is_advised):
    assert (ADVICE in error_of(status=1, last_line=last_line)) is is_advised


def test_a_script_that_starts_afresh_without_its_checkpoint():
    assert ADVICE in error_of(*steps())


def test_a_script_that_ends_quietly_without_its_checkpoint():
    assert ADVICE in error_of()
