"""The cure and the probe start whatever a script imports first. Each process is cold, so torch is not there yet."""

import json
import sys

import pytest
import safetensors.torch
import torch
from support import doctor, line_of, script, watch

from checkpoint_doctor import save_checkpoint

# One import is under way when torch's ends, and the other has ended before it begins.
FIRST_LINES = "from safetensors import safe_open\nfrom safetensors.torch import load_file\n"


@pytest.fixture(autouse=True)
def weights(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1024, 256)}, tmp_path / "a.safetensors")


def test_run_cures_a_script_that_imports_safetensors_first(tmp_path):
    body = """
import sys, torch
sys.modules["_ckpt_doctor_probe.fixes.cure.tensor"].DEVICE_TYPES = ("cpu",)
with safe_open("a.safetensors", "pt") as file:
    loaded = [file.get_tensor("weight"), load_file("a.safetensors")["weight"]]
print([sys.modules["_ckpt_doctor_probe.fixes.cure.tensor"].is_waiting(tensor) for tensor in loaded])
"""
    (tmp_path / "train.py").write_text(FIRST_LINES + body)
    done = doctor("run", "--", sys.executable, "train.py", cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert done.stdout == "[True, True]\n", done.stderr


def test_a_local_name_for_safe_open_from_before_torch_is_cured_and_seen(tmp_path):
    source = """
import sys
def main():
    from safetensors import safe_open
    assert "torch" not in sys.modules
    with safe_open("a.safetensors", "pt") as first:
        first.get_tensor("weight")
    waiting = sys.modules["_ckpt_doctor_probe.fixes.cure.tensor"]
    waiting.DEVICE_TYPES = ("cpu",)
    with safe_open("a.safetensors", "pt") as second:
        print("waits:", waiting.is_waiting(second.get_tensor("weight")))
main()
"""
    (train := tmp_path / "train.py").write_text(source)
    cured = [sys.executable, "-m", "checkpoint_doctor", "run", "--", sys.executable, "train.py"]
    done = doctor("watch", "--output", "run.jsonl", "--", *cured, cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert "waits: True" in done.stdout, done.stderr
    events = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    locations = [event["location"] for event in events if event["event"] == "load"]
    assert locations == [line_of(train, "as first"), line_of(train, "as second")]


@pytest.mark.parametrize("first", ["", "from checkpoint_doctor import safe_resume\n"], ids=["library", "ours"])
def test_the_probe_sees_every_load_and_its_line(tmp_path, first):
    (folder := tmp_path / "ml-packages").mkdir()
    save_checkpoint(tmp_path / "b.pt", torch.nn.Linear(256, 1024))
    body = """
    from checkpoint_doctor import safe_resume
    model[0].load_state_dict(load_file("../a.safetensors"), strict=False)
    with safe_open("../a.safetensors", "pt") as file:
        model[0].load_state_dict({"weight": file.get_tensor("weight")}, strict=False)
    safe_resume("../b.pt", model[0])
    step(), step()
    """
    train = script(folder, body)
    train.write_text(first + FIRST_LINES + train.read_text())
    loads = watch(train, cwd=folder)["ranks"][0]["loads"]
    assert [load["location"] for load in loads] == [
        line_of(train, call) for call in ("load_file(", "safe_open(", "safe_resume(")
    ]
