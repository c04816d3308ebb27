"""--help."""

import pytest
from typer.testing import CliRunner

from checkpoint_doctor.commands.app import app


def help_of(*words):
    return CliRunner().invoke(app, [*words, "--help"], prog_name="ckpt-doctor").output


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("inspect", "PATH"),
        ("compare-resume", "[CHECKPOINT]"),
        ("watch", "-- COMMAND..."),
        ("run", "-- COMMAND..."),
        ("report", "FILE..."),
        ("diff", "A B"),
    ],
)
def test_arguments_are_shown_as_they_are_typed(command, arguments):
    text = help_of(command)
    assert text.splitlines()[0] == f"Usage: ckpt-doctor {command} [OPTIONS] {arguments}"
    assert "str>" not in text
    assert "[str]" not in text
    assert "\\[" not in text


def test_the_examples_show_how_to_check_your_own_command():
    assert 'check-resume --resume "python train.py --resume last.pt"' in help_of()


@pytest.mark.parametrize("command", ["check-resume", "compare-resume"])
@pytest.mark.parametrize("words", ["--resume python train.py", "-- python train.py"])
def test_a_command_without_its_quotes(command, words):
    assert "in quotes" in str(CliRunner().invoke(app, [command, *words.split()]).exception)
