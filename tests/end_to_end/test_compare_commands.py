"""compare-resume --fresh and --resume."""

import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import (
    LOOP,
    LOOP_WEIGHTS,
    codes,
    command,
    doctor,
    doctor_json,
    finding,
    line_of,
    plain_save,
    python,
    run,
    script,
    torchrun,
)
from watching import python_for_trials, run_alone

from checkpoint_doctor.launch.recorded import cause_in

RESUMING = """
if "resume" in sys.argv:
    ckpt = torch.load("last.pt")
    model.load_state_dict(ckpt["model"])
    optimizer.load_state_dict(ckpt["optimizer"])
"""
TRAINING = """
for _ in range(1 if "first" in sys.argv else 99):
    step(); save()
"""


def compare(folder, body, *options, launcher=(), device="cpu", as_json=True, **rest):
    path = script(folder, body)
    run_alone(script(folder, TRAINING, "first.py"), "first", cwd=folder, device=device)
    before = (folder / "last.pt").read_bytes()
    fresh = command(*launcher, path.name) if launcher else shlex.join([*python_for_trials(device), path.name])
    commands = ["--fresh", fresh, "--resume", f"{fresh} resume"]
    result = (doctor_json if as_json else doctor)(
        "compare-resume", *commands, *options, cwd=folder, env={"DEVICE": device}, **rest
    )
    assert (folder / "last.pt").read_bytes() == before
    return result


def trials(result):
    return {trial["strategy"]: trial for trial in result["trials"]}


def test_the_gap_its_cause_and_the_smallest_edit(tmp_path, device):
    result = compare(
        tmp_path, RESUMING + TRAINING, "--strategy", "release,to-cpu,empty-cache,late-placement", device=device
    )
    rows, path = trials(result), tmp_path / "train.py"
    assert rows["as-written"]["extra_allocated_bytes"] == pytest.approx(LOOP_WEIGHTS, rel=0.05)
    assert rows["release"]["extra_allocated_bytes"] == 0
    assert rows["release"]["state_matches"] is True
    assert finding(result, "checkpoint-retained")["location"] == line_of(path, "torch.load")
    assert '(ckpt["optimizer"])\n+    del ckpt\n' in rows["release"]["code"]
    assert path.read_text() == LOOP + RESUMING + TRAINING
    if device == "cpu":
        assert result["fix"] == result["patch"] == rows["release"]["code"]
        assert rows["to-cpu"]["status"] == "skipped"
    else:
        assert {row["status"] for row in rows.values()} == {"ok"}
        assert rows["late-placement"]["extra_reserved_bytes"] == 0
        assert '+    ckpt = torch.load("last.pt", map_location="cpu")' in rows["to-cpu"]["code"]


@pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch program")
def test_the_diagnosis_comes_first_and_once_and_the_patch_trains(tmp_path):
    (tmp_path / "helper.py").write_text("import torch\ndef read(): return torch.load('last.pt')\n")
    body = RESUMING.replace('torch.load("last.pt")', "__import__('helper').read()") + "    print(len(ckpt))"
    script(tmp_path, body + "\nfor _ in range(4): step()\nsave()")
    python("train.py", cwd=tmp_path)
    # The wrapper replaces PYTHONPATH, and with it the hook that runs the edited source.
    resume = f"PYTHONPATH=. {Path(sys.executable).name} train.py resume"
    words = command("-m", "checkpoint_doctor", "compare-resume", "--fresh", command("train.py"), "--resume", resume)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    words += " --strategy release --patch fix.patch"
    report = run("sh", "-c", f"{words} 2>&1", cwd=tmp_path, env={"PATH": path}).stdout
    assert report.count("Resuming needs") == 1
    assert report.index("Resuming needs") < report.index("ckpt-doctor: release") < report.index("Fix: release")
    assert run("patch", "-p1", "-i", "fix.patch", cwd=tmp_path).returncode == 0
    assert "    print(len(ckpt))\n    del ckpt\n" in (tmp_path / "train.py").read_text()
    assert python("train.py", "resume", cwd=tmp_path).stdout == "2\n"


def compare_with_every_fix(folder, body, device):
    """The checkpoint has 64 MiB more in it, so that keeping it adds to the need."""
    names = {}
    exec(LOOP.replace('"cpu"', repr(device)) + "step()", names)
    plain_save(folder / "last.pt", names["model"], names["optimizer"], more=torch.ones(2**24, device=device))
    script(folder, body + "\nwhile True: step()")
    commands = ["--fresh", command("train.py"), "--resume", command("train.py", "resume")]
    result = doctor_json("compare-resume", *commands, cwd=folder, env={"DEVICE": device})
    return result, [trial["strategy"] for trial in result["trials"][2:] if trial["status"] != "skipped"]


@pytest.mark.cuda
def test_run_asks_less_than_the_edit_which_is_still_given(tmp_path):
    result, tried = compare_with_every_fix(tmp_path, RESUMING, "cuda")
    assert tried == ["run", "release"]
    assert result["fix"] == f"ckpt-doctor run -- {command('train.py', 'resume')}"
    assert trials(result)["run"]["state_matches"] is True
    assert "\n+    del ckpt\n" in result["patch"]


def test_run_is_the_answer_for_a_load_in_a_library(tmp_path, device):
    (library := tmp_path / "site-packages").mkdir()
    header = "import sys, torch\ndef resume(model, optimizer):\n global ckpt"
    (library / "resumer.py").write_text(header + textwrap.indent(RESUMING, " "))
    body = "sys.path.append('site-packages')\nimport resumer\nresumer.resume(model, optimizer)"
    result, tried = compare_with_every_fix(tmp_path, body, device)
    assert tried == ["run", "late-placement"]
    assert result["recommended"] == "run"
    assert "\n+enable_safe_resume()\n resumer.resume(" in result["patch"]


def test_a_healthy_resume(tmp_path):
    result = compare(tmp_path, RESUMING + "    del ckpt" + TRAINING)
    assert result["verdict"][:16] == "No problem found"
    assert codes(result, "warning") == set()
    assert list(trials(result)) == ["fresh", "as-written"]


def test_two_ranks(tmp_path):
    body = (
        "torch.distributed.init_process_group('gloo')\n"
        + RESUMING
        + "model = torch.nn.parallel.DistributedDataParallel(model)\nwhile True: step()"
    )
    result = compare(tmp_path, body, "--strategy", "release", launcher=torchrun(2))
    assert result["recommended"] == "release"
    assert finding(result, "checkpoint-retained")["holder"] == "ckpt"


def test_a_memory_limit_that_only_the_fresh_start_fits(tmp_path):
    result = compare(tmp_path, RESUMING + TRAINING, "--memory-limit", "11.5MiB", status=1)
    statuses = [trials(result)[name]["status"] for name in ("fresh", "as-written", "run", "release")]
    assert statuses == ["ok", "oom", "ok", "ok"]
    assert result["recommended"] == "run"
    assert "\n+    del ckpt\n" in result["patch"]
    assert codes(result, "error") == {"out-of-memory"}


@pytest.mark.cuda
def test_a_load_that_itself_runs_out_of_gpu_memory(tmp_path):
    big = (
        "def save(): torch.save({'model': model.state_dict(), 'optimizer': optimizer.state_dict(), 'x': "
        "torch.ones(2**26, device=device)}, 'last.pt')"
    )
    python(script(tmp_path, f"{big}\nstep(); save()"), cwd=tmp_path, env={"DEVICE": "cuda"})
    script(tmp_path, RESUMING + "while True: step()")
    commands = [
        "--fresh",
        command("train.py"),
        "--resume",
        command("train.py", "resume"),
        "--strategy",
        "release,to-cpu",
    ]
    result = doctor_json(
        "compare-resume", *commands, "--memory-limit", "200MiB", cwd=tmp_path, env={"DEVICE": "cuda"}, status=1
    )
    assert [trial["status"] for trial in result["trials"]] == ["ok", "oom", "skipped", "ok"]
    assert result["recommended"] == "to-cpu"
    assert 'map_location="cpu"' in result["fix"]


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        ("sys.modules[__name__].ckpt", "has no attribute 'ckpt'"),
        ("model[0].bias.data += hasattr(sys.modules[__name__], 'ckpt')", "changed the losses"),
    ],
)
def test_a_fix_that_breaks_the_script_has_failed(tmp_path, use, reason):
    """These reach the variable in ways that its source does not show."""
    result = compare(tmp_path, f"{RESUMING}    {use}{TRAINING}", "--strategy", "release")
    assert trials(result)["release"]["status"] == "failed"
    assert result["recommended"] is None
    assert reason in trials(result)["release"]["reason"]
    assert "del ckpt" not in str(result)


def test_a_trainer_that_halves_its_batch_is_not_comparable(tmp_path):
    body = """
    del ckpt
    model.register_forward_pre_hook(lambda _, inputs: torch.empty(2**46) if len(inputs[0]) > 32 else None)
rows = 64
while True:
    try: step(rows)
    except RuntimeError: rows //= 2
"""
    result = compare(tmp_path, RESUMING + body, status=2)
    assert "caught an out-of-memory error" in result["verdict"]
    assert "64x256 when fresh and 32x256 when resumed" in result["verdict"]
    assert "not-comparable" in codes(result, "warning")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (TRAINING, "never loaded a checkpoint"),
        (RESUMING, "never took an optimizer step"),
        ("sys.argv.append('resume')" + RESUMING + TRAINING, "fresh command restores optimizer state at train.py"),
        ("raise KeyError('typo')", "resume command failed: exit status 1: KeyError: 'typo'"),
    ],
)
def test_commands_that_cannot_be_compared(tmp_path, body, message):
    done = compare(tmp_path, body, as_json=False)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_resume_that_reads_its_file_by_no_known_call(tmp_path):
    body = "if 'resume' in sys.argv: open('last.pt', 'rb').read()" + TRAINING
    notes = compare(tmp_path, body, "--strategy", "release")["notes"]
    assert any(f"since it read {tmp_path / 'last.pt'}" in note for note in notes)


def test_a_ranks_own_error_is_the_cause_and_not_what_is_printed_after_it(tmp_path):
    body = "torch.distributed.init_process_group('gloo'); import atexit; atexit.register(print, 'bye'); {}['typo']"
    words = command(*torchrun(1), script(tmp_path, body))
    done = doctor("compare-resume", "--fresh", words, "--resume", words, cwd=tmp_path)
    assert done.stderr.endswith("The resume command failed: exit status 1: KeyError: 'typo'\n")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("", ""),
        ("usage: train.py\ntrain.py: error: no such flag\n\n", "train.py: error: no such flag"),
        ('  File "a.py", line 1\n    x = (\n        ^\nSyntaxError: never closed\nbye', "SyntaxError: never closed"),
        ('  File "a"\nKeyError: 1\n\nDuring that:\n  File "a"\n    f()\nValueError: two\nlines', "ValueError: two"),
    ],
)
def test_the_cause_in_a_log(log, cause):
    assert cause_in(log) == cause
