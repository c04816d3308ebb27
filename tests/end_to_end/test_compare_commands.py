"""compare-resume for a user's commands.

A test that takes `replayed` judges runs that were recorded earlier. RECORD_RUNS=1 pytest ... records them again.
"""

import os
import shutil
import sys
import textwrap
import zlib
from pathlib import Path

import pytest
import replays
import torch
from support import (
    LOOP,
    LOOP_WEIGHTS,
    SAMPLES,
    codes,
    command,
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

from checkpoint_doctor import RunError, UsageError, compare_resume
from checkpoint_doctor.launch.recorded import cause_in

RESUMING = """
if "resume" in sys.argv:
    ckpt = torch.load("last.pt")
    model.load_state_dict(ckpt["model"])
    optimizer.load_state_dict(ckpt["optimizer"])
"""
TRAINING = """
for _ in range(99):
    step(); save()
"""


@pytest.fixture
def replayed(request, tmp_path):
    """The words that stand for Python."""
    name = request.node.originalname.removeprefix("test_")
    path = SAMPLES / "compare_resume" / f"{name[:50]}-{zlib.crc32(request.node.name.encode()):08x}.runs.xz"
    records = bool(os.environ.get("RECORD_RUNS"))
    with (replays.recording if records else replays.replaying)(path, str(tmp_path)):
        yield python_for_trials() if records else ["python"]


def save_a_step(folder, device="cpu", **more):
    names = {}
    exec(LOOP.replace('"cpu"', repr(device)) + "step()", names)
    plain_save(folder / "last.pt", names["model"], names["optimizer"], **more)


def compare(folder, body, words=None, device="cpu", alone=False, **options):
    script(folder, body)
    if not (folder / "last.pt").exists():
        save_a_step(folder, device)
    before = (folder / "last.pt").read_bytes()
    fresh = [*(words or python_for_trials(device)), "train.py"]
    commands = {"fresh": None if alone else fresh, "resume": [*fresh, "resume"]}
    result = compare_resume(**commands, cwd=folder, env={"DEVICE": device, "OMP_NUM_THREADS": "1"}, **options)
    assert (folder / "last.pt").read_bytes() == before
    return result.to_dict()


def trials(result):
    return {trial["strategy"]: trial for trial in result["trials"]}


def test_the_gap_its_cause_and_the_smallest_edit(tmp_path, device):
    strategies = ["release", "to-cpu", "empty-cache", *["late-placement"] * (device == "cuda")]
    result = compare(tmp_path, RESUMING + TRAINING, strategies=strategies, device=device)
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
def test_the_resume_alone_is_diagnosed_after_one_start_up_and_the_patch_trains(tmp_path):
    (tmp_path / "helper.py").write_text("import torch\ndef read(): return torch.load('last.pt')\n")
    body = RESUMING.replace('torch.load("last.pt")', "__import__('helper').read()") + "    print(len(ckpt))"
    train = script(tmp_path, body + "\nfor _ in range(4): step()\nsave()")
    save_a_step(tmp_path)
    # The wrapper replaces PYTHONPATH, and with it the hook that runs the edited source.
    resume = f"PYTHONPATH=. {Path(sys.executable).name} train.py resume"
    words = command("-m", "checkpoint_doctor", "compare-resume", "--resume", resume)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    words += " --strategy release --patch fix.patch"
    report = run("sh", "-c", f"{words} 2>&1", cwd=tmp_path, env={"PATH": path}).stdout
    verdict = "Forecast: resuming needs 2.0 MiB"
    assert report.count(verdict) == 1
    assert report.index(verdict) < report.index("ckpt-doctor: release (trial 2)") < report.index("Fix (release)")
    assert "fresh (forecast)" in report
    assert run("patch", "-p1", "-i", "fix.patch", cwd=tmp_path).returncode == 0
    assert "    print(len(ckpt))\n    del ckpt\n" in train.read_text()
    assert run_alone(train, "resume", cwd=tmp_path) == "2\n"


def compare_with_every_fix(folder, body, device, **options):
    """The checkpoint has 64 MiB more in it, so that keeping it adds to the need."""
    save_a_step(folder, device, more=torch.ones(2**24, device=device))
    result = compare(folder, body + "\nwhile True: step()", device=device, **options)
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
    result, tried = compare_with_every_fix(tmp_path, body, device, alone=True)
    assert tried == ["run", "late-placement"]
    assert result["recommended"] == "run"
    assert "\n+enable_safe_resume()\n resumer.resume(" in result["patch"]


@pytest.mark.parametrize(("alone", "opening"), [(False, "No problem found: "), (True, "No problem found in the load")])
def test_a_healthy_resume(tmp_path, replayed, alone, opening):
    result = compare(tmp_path, RESUMING + "    del ckpt" + TRAINING, replayed, alone=alone)
    assert result["verdict"].startswith(opening)
    assert codes(result, "warning") == set()
    assert [(row["strategy"], bool(row["is_forecast"])) for row in result["trials"]] == [
        ("fresh", alone),
        ("as-written", False),
    ]


def test_two_ranks(tmp_path):
    body = (
        "torch.distributed.init_process_group('gloo')\n"
        + RESUMING
        + "model = torch.nn.parallel.DistributedDataParallel(model)\nwhile True: step()"
    )
    result = compare(tmp_path, body, [*python_for_trials(), *torchrun(2)], alone=True, strategies=["release"])
    assert result["recommended"] == "release"
    assert finding(result, "checkpoint-retained")["holder"] == "ckpt"


@pytest.mark.parametrize("alone", [False, True])
def test_a_memory_limit_that_only_the_fresh_start_fits(tmp_path, replayed, alone):
    result = compare(tmp_path, RESUMING + TRAINING, replayed, alone=alone, memory_limit="11.5MiB")
    statuses = [trials(result)[name]["status"] for name in ("fresh", "as-written", "run", "release")]
    assert statuses == ["ok", "oom", "ok", "ok"]
    assert result["verdict"].startswith("A fresh start fits") is not alone
    assert "still held by the global `ckpt`" in result["verdict"]
    assert result["recommended"] == "run"
    assert "\n+    del ckpt\n" in result["patch"]
    assert codes(result, "error") == {"out-of-memory"}


# These stand in for memory that runs out unless the checkpoint waits on disk.
UNLESS_CURED = "    if not hasattr(torch.serialization, '_checkpoint_doctor_journal'): {}"


def test_a_resume_alone_that_runs_out_of_memory_is_forecast_from_the_fix_that_trains(tmp_path, replayed):
    body = RESUMING + UNLESS_CURED.format("torch.empty(2**46)") + TRAINING
    result = compare(tmp_path, body, replayed, alone=True, strategies=["release", "run"])
    assert result["verdict"].startswith("Resuming runs out of memory.")
    assert result["recommended"] == "run"
    assert trials(result)["run"]["removes_extra"]
    assert "The forecast is from the fix `run`, the first that trained." in result["notes"]


def test_a_resume_that_is_killed_while_loading_is_tried_under_run(tmp_path, replayed):
    body = RESUMING + UNLESS_CURED.format("os.kill(os.getpid(), 9)") + TRAINING
    result = compare(tmp_path, body, replayed, alone=True)
    assert list(trials(result)) == ["fresh", "as-written", "run", "late-placement"]
    assert "of host memory when last measured" in result["verdict"]
    assert finding(result, "killed-while-loading")["fix"].startswith("Use the fix `run`")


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
def test_a_fix_that_breaks_the_script_has_failed(tmp_path, replayed, use, reason):
    """These reach the variable in ways that its source does not show."""
    result = compare(tmp_path, f"{RESUMING}    {use}{TRAINING}", replayed, strategies=["release"])
    assert trials(result)["release"]["status"] == "failed"
    assert result["recommended"] is None
    assert reason in trials(result)["release"]["reason"]
    assert "del ckpt" not in str(result)


def test_a_trainer_that_halves_its_batch_is_not_comparable(tmp_path, replayed):
    body = """
    del ckpt
    model.register_forward_pre_hook(lambda _, inputs: torch.empty(2**46) if len(inputs[0]) > 32 else None)
rows = 64
while True:
    try: step(rows)
    except RuntimeError: rows //= 2
"""
    result = compare(tmp_path, RESUMING + body, replayed)
    assert "caught an out-of-memory error" in result["verdict"]
    assert "64x256 when fresh and 32x256 when resumed" in result["verdict"]
    assert "not-comparable" in codes(result, "warning")


UNCOMPARABLE = {
    "never loaded a checkpoint": TRAINING,
    "never took an optimizer step": RESUMING,
    "fresh command restores optimizer state at train.py": "sys.argv.append('resume')" + RESUMING + TRAINING,
    "resume command failed: exit status 1: KeyError: 'typo'": "raise KeyError('typo')",
}


@pytest.mark.parametrize("message", UNCOMPARABLE)
def test_commands_that_cannot_be_compared(tmp_path, replayed, message):
    with pytest.raises(RunError, match=message):
        compare(tmp_path, UNCOMPARABLE[message], replayed)


def test_a_resume_alone_that_loads_nothing(tmp_path, replayed):
    with pytest.raises(RunError, match="no known call to load a checkpoint"):
        compare(tmp_path, TRAINING, replayed, alone=True)


def test_the_placeholder_of_check_resume_is_refused_before_any_run():
    with pytest.raises(UsageError, match="checkpoint's own path"):
        compare_resume(fresh="false", resume="false {checkpoint}")


def test_a_resume_that_reads_its_file_by_no_known_call(tmp_path, replayed):
    body = "if 'resume' in sys.argv: open('last.pt', 'rb').read()" + TRAINING
    notes = compare(tmp_path, body, replayed, strategies=["release"])["notes"]
    assert any(f"since it read {tmp_path / 'last.pt'}" in note for note in notes)


def test_a_ranks_own_error_is_the_cause_and_not_what_is_printed_after_it(tmp_path, replayed):
    body = "torch.distributed.init_process_group('gloo'); import atexit; atexit.register(print, 'bye'); {}['typo']"
    with pytest.raises(RunError, match=r"The resume command failed: exit status 1: KeyError: 'typo'$"):
        compare(tmp_path, body, [*replayed, *torchrun(1)])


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
