"""compare-resume for a workload or a checkpoint."""

import argparse
import copy
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, ROOT, codes, doctor, doctor_json, plain_save, python, run, trained

from checkpoint_doctor import UsageError, compare_resume, inspect_checkpoint
from checkpoint_doctor.base.search import largest_that_holds
from checkpoint_doctor.base.strategies import STRATEGIES

WORKLOAD = """
import os, sys, time, torch
from checkpoint_doctor import Workload

def build(device, batch_size):
    model = torch.nn.Sequential(*(torch.nn.Linear(n, 3072 - n, bias=False) for n in (1024, 2048))).to(device)
    if os.environ.get("FAULTS"):
        model.register_load_state_dict_post_hook(lambda *_: exec(next_fault()))
    row, shape = torch.ones(1, 1024, device=device), (256 * (batch_size or 1), 1024)
    loss = lambda: (model(row) * torch.ones(shape, device=device)).tanh().sum()
    return Workload(model, torch.optim.AdamW(model.parameters()), loss)

def next_fault():
    name = min(os.listdir(os.environ["FAULTS"]))
    fault = open(path := os.path.join(os.environ["FAULTS"], name)).read()
    os.unlink(path)
    return fault

def nothing(device, batch_size):
    pass
"""
WEIGHTS = 16 * MIB


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "my work.py").write_text(WORKLOAD)
    return f"{tmp_path / 'my work.py'}:build"


def by_name(result):
    return {trial["strategy"]: trial for trial in result["trials"]}


def test_every_strategy(workload, device):
    result = doctor_json("compare-resume", "--workload", workload, "--device", device, "--strategy", "all")
    rows = by_name(result)
    ran = {name: row for name, row in rows.items() if row["status"] != "skipped"}
    assert list(rows) == list(STRATEGIES)
    assert set(rows) - set(ran) == {name for name, item in STRATEGIES.items() if item.needs_cuda and device == "cpu"}
    assert {row["status"] for row in ran.values()} == {"ok"}
    assert {name for name, row in ran.items() if row["state_matches"] is False} == {
        name for name in ran if STRATEGIES[name].loses
    }
    causes = {name: {cause["code"]: cause["bytes"] for cause in row["causes"]} for name, row in ran.items()}
    assert causes["saved-kept"]["checkpoint-retained"] == pytest.approx(WEIGHTS, abs=64)
    assert causes["state-downcast"]["optimizer-state-cast"] == WEIGHTS
    assert "unexplained" not in codes(result)
    assert rows["safe-resume"]["extra_allocated_bytes"] == 0
    assert rows["saved-del"]["extra_allocated_bytes"] == 0
    assert result["subject"] == "saved-kept"
    assert rows[result["recommended"]]["removes_extra"] is True
    assert rows[result["recommended"]]["caveat"] is None
    if device == "cpu":
        assert {
            row[key]
            for row in rows.values()
            for key in ("peak_reserved_bytes", "extra_reserved_bytes", "nvidia_smi_bytes")
        } == {None}
        assert "cpu-del" in [*result["tied"], result["recommended"]]
    else:
        assert rows["safe-resume"]["extra_reserved_bytes"] == 0
        assert causes["state-to-device"]["step-on-device"] == causes["cuda-del"]["step-on-device"] == 1024


def test_a_memory_limit_and_the_batch_that_is_lost(workload, device):
    limit = {"cpu": "98MiB", "cuda": "200MiB"}[device]
    options = [
        "--workload",
        workload,
        "--device",
        device,
        "--memory-limit",
        limit,
        "--strategy",
        "saved-kept,safe-resume",
    ]
    done = doctor("compare-resume", "--json", *options, "--find-batch-size", "--batch-size", "8")
    rows = by_name(json.loads(done.stdout))
    assert (
        rows["fresh"]["max_batch_size"] == rows["safe-resume"]["max_batch_size"] > rows["saved-kept"]["max_batch_size"]
    )
    rows = by_name(doctor_json("compare-resume", *options, "--batch-size", rows["fresh"]["max_batch_size"], status=1))
    assert [(row["status"], row["peak_allocated_bytes"] is None) for row in rows.values()] == [
        ("ok", False),
        ("oom", True),
        ("ok", False),
    ]


def test_a_checkpoint_alone_agrees_with_the_forecast(path, device):
    model, optimizer = trained(device, width=2**18)
    plain_save(path, model, optimizer, ema=copy.deepcopy(model).state_dict())
    before = path.read_bytes()
    names = ["saved-kept", "safe-resume", *(["cuda-kept", "cpu-del"] if device == "cuda" else [])]
    result = compare_resume(path, strategies=names, device=device)
    forecasts = {item.strategy: item for item in inspect_checkpoint(path).forecast}
    assert "no activations" in " ".join(result.notes)
    for trial in result.trials[1:]:
        forecast = forecasts["cuda-kept" if device == "cpu" and trial.strategy == "saved-kept" else trial.strategy]
        assert trial.state_matches
        assert trial.peak_allocated_bytes == pytest.approx(
            result.trials[0].peak_allocated_bytes + forecast.extra_allocated_bytes, rel=0.02
        )
    assert path.read_bytes() == before


class Hostile:
    def __reduce__(self):
        return os.mkdir, (os.environ["MARKER"],)


def test_a_checkpoint_that_torch_load_refuses_is_measured_and_never_run(path, monkeypatch):
    monkeypatch.setenv("MARKER", str(path.with_name("ran")))
    model, optimizer = trained()
    torch.save({"net": model, "opt": optimizer, "args": argparse.Namespace(), "payload": Hostile()}, path)
    result = compare_resume(path, strategies=["cpu-del", "safe-resume"], device="cpu")
    assert [(trial.status, trial.state_matches) for trial in result.trials[1:]] == [("ok", True)] * 2
    assert not path.with_name("ran").exists()


def test_a_checkpoints_keys_stay_text_in_the_lines_that_trials_run(path):
    model, optimizer = trained()
    marker = path.with_name("ran")
    key = f"+str(open('{marker}','w'))+"
    torch.save({"🙂 {optimizer}": model.state_dict(), key: optimizer.state_dict()}, path)
    result = compare_resume(path, strategies=["cpu-del"], device="cpu")
    assert result.trials[1].status == "ok"
    assert result.trials[1].state_matches is True
    assert marker.exists() is False


FAULTS = {
    "os.kill(os.getpid(), 9)": "killed by SIGKILL",
    "1 / 0": "ZeroDivisionError at my work.py:8",
    "os._exit(0)": "exited before",
    "time.sleep(999)": "no progress for 20 s",
}


def test_a_child_that_dies_or_hangs_is_a_failed_row(workload, tmp_path):
    (folder := tmp_path / "faults").mkdir()
    for number, fault in enumerate(FAULTS):
        (folder / str(number)).write_text(fault)
    options = ["--device", "cpu", "--strategy", "saved-kept,saved-del,cpu-kept,cpu-del", "--timeout", "20"]
    result = doctor_json("compare-resume", "--workload", workload, *options, env={"FAULTS": str(folder)}, status=2)
    assert [trial["status"] for trial in result["trials"]] == ["ok", *["failed"] * len(FAULTS)]
    for trial, reason in zip(result["trials"][1:], FAULTS.values(), strict=True):
        assert reason in trial["reason"]
    assert result["recommended"] is None
    assert "No problem" not in result["verdict"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_child_and_no_file(tmp_path, number):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    parent = subprocess.Popen(
        [sys.executable, "-m", "checkpoint_doctor", "compare-resume"],
        cwd=ROOT,
        env=environment,
        stderr=subprocess.PIPE,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    while not list(tmp_path.glob("*/digests.json")) or not (children := psutil.Process(parent.pid).children()):
        assert parent.poll() is None
        time.sleep(0.05)
    parent.send_signal(number)
    assert b"Traceback" not in parent.communicate()[1]
    assert parent.returncode == 128 + number
    assert list(tmp_path.iterdir()) == []
    assert [child for child in children if child.is_running()] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--strategy", "fastest"], "no strategy 'fastest'"),
        (["--workload", "missing.py:build"], "does not exist"),
        (["--workload", "bert"], "no workload 'bert'"),
        (["--workload", "my work.py:nothing"], "returned a NoneType"),
        (["--memory-limit", "16"], "has no unit"),
        (["--steps", "1"], "at least 3"),
        (["--device", "mps"], "not supported"),
        (["--device", "cuda:99"], "There is no cuda:99"),
        (["--fresh", "true"], "go together"),
        (["my work.py"], "text file"),
    ],
)
def test_bad_usage(tmp_path, workload, options, message):
    done = doctor("compare-resume", *options, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_a_function_as_the_workload(tmp_path):
    script = tmp_path / "main.py"
    call = "print(compare_resume(workload=build, strategies=['cpu-kept'], device='cpu').subject)"
    script.write_text(f"{WORKLOAD}\nfrom checkpoint_doctor import compare_resume\nif __name__ == '__main__': {call}")
    assert python(script).stdout == "cpu-kept\n"


def test_a_workload_file_that_compares_when_it_is_imported(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(f"{WORKLOAD}\nfrom checkpoint_doctor import compare_resume\ncompare_resume(workload=build)")
    assert '`if __name__ == "__main__":`' in run(sys.executable, script).stderr


def test_a_workload_that_cannot_be_imported():
    with pytest.raises(UsageError, match="top level"):
        compare_resume(workload=lambda device, batch_size: None)


@given(edge=st.integers(0, 1000), start=st.integers(0, 2000), stride=st.integers(1, 50))
def test_the_search_finds_the_edge_in_few_tries(edge, start, stride):
    tries = []
    assert largest_that_holds(lambda n: tries.append(n) or n <= edge, start, 1000, stride) == edge
    assert len(tries) == len(set(tries)) <= 22
