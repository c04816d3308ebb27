"""Windows' paths and command lines, as far as another system can check them."""

import ntpath
import os
import sys

import pytest
from recordings import a_process, a_recording

from checkpoint_doctor.commands.check_resume.saved_files import later_checkpoints
from checkpoint_doctor.launch.commands import as_command
from checkpoint_doctor.launch.recorded import Run
from checkpoint_doctor.recording.check_events import SavedAs
from checkpoint_doctor.recording.places import label
from checkpoint_doctor.recording.state_events import Save


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (r'python "C:\my runs\train.py" --out ~\it' + "'s", ["python", r"C:\my runs\train.py", "--out", r"~\it's"]),
        ("cd src && python train.py", ["cmd", "/d", "/c", "cd", "src", "&&", "python", "train.py"]),
    ],
)
def test_a_command_keeps_its_backslashes_and_gets_windows_shell(text, words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        found = as_command(text)
    assert found == words


def test_a_script_on_another_drive_has_a_label():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: r"C:\job")
        patch.setattr(os, "path", ntpath)
        found = label(r"D:\code\train.py", 7)
    assert found == "train.py:7"


def test_only_later_checkpoints_are_hidden_and_never_the_saved_one():
    path, nothing = "C:/job/step-5.pt", {"contents": {}, "narrow": {}, "first_inputs": [], "last_inputs": []}
    recording = a_recording(a_process(Save(stretch=1, files=[path], **nothing), SavedAs(path=path, is_whole=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: r"C:\job")
        patch.setattr(os, "listdir", lambda _: ["step-5.pt", "step-7.pt", "step-9.pt"])
        patch.setattr(os, "path", ntpath)
        patch.setattr(os, "sep", "\\")
        found = later_checkpoints(Run(recording, recording.ending), [r"C:\job\step-7.pt", r"C:\job"])
    assert found == ["C:/job/step-9.pt"]
