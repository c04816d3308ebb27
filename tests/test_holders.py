"""watch names what keeps a checkpoint alive, and what grows."""

import json

import pytest
import torch
from support import LOOP_WEIGHTS, SAMPLES, codes, doctor_json, finding, line_of, script, torchrun, watch

HOLDERS = """
import types
from safetensors import safe_open
from safetensors.torch import load_file, save_file
step(); save(); save_file(model.state_dict(), "weights.safetensors")
def used(state):
    model.load_state_dict(state)
    return state
class Trainer:
    __slots__ = ("state",)
trainer, cache = Trainer(), {"other": 1}
trainer.state = used(torch.load("last.pt")["model"])  # attribute
cache["last"] = used(torch.load("last.pt")["model"])  # container
renamed = {key.upper(): value.view(-1) for key, value in used(torch.load("last.pt")["model"]).items()}  # views
tensors = used(load_file("weights.safetensors", device=device))  # safetensors
with safe_open("weights.safetensors", "pt", device=device) as file:  # opened
    one_by_one = used({key: file.get_tensor(key) for key in file.keys()})
used(torch.load("last.pt")["model"])
def main():
    ckpt = torch.load("last.pt")  # local
    model.load_state_dict(ckpt["model"]); optimizer.load_state_dict(ckpt["optimizer"])
    for _ in range(3): step()
main()
"""


def test_every_kind_of_holder(tmp_path, device):
    path = script(tmp_path, HOLDERS)
    found = [
        item
        for item in watch(path, cwd=tmp_path, env={"DEVICE": device})["findings"]
        if item["code"] == "checkpoint-retained"
    ]
    expected = {
        "trainer.state": "attribute",
        "cache['last']": "container",
        "renamed": "views",
        "tensors": "safetensors",
        "one_by_one": "opened",
        "ckpt": "local",
    }
    assert {item["holder"]: item["location"] for item in found} == {
        name: line_of(path, f"# {mark}") for name, mark in expected.items()
    }
    assert {item["bytes"] for item in found} == {LOOP_WEIGHTS}


GROWTH = """
import numpy
total, losses, outputs, numbers, arrays = 0, [], [], [], []
bank = torch.empty(0, 256, device=device)
for _ in range(40):
    total += step()
    losses.append({"loss": step()})
    made = torch.ones(64, 256, device=device)
    outputs.append(made)
    bank = torch.cat([bank, made])
    numbers.append(step().detach())
    arrays.append(numpy.ones(50_000))
"""


def test_every_kind_of_growth(tmp_path, device):
    path = script(tmp_path, GROWTH)
    found = {
        item["holder"]: item
        for item in watch(path, cwd=tmp_path, env={"DEVICE": device})["findings"]
        if item["severity"] == "warning"
    }
    assert {name: (item["code"], item["location"]) for name, item in found.items()} == {
        "total": ("graph-retained", line_of(path, "total +=")),
        "losses": ("graph-retained", line_of(path, "losses.append")),
        "outputs": ("memory-growth", line_of(path, "made =")),
        "bank": ("memory-growth", line_of(path, "torch.cat")),
        "arrays": ("memory-growth", line_of(path, "arrays.append")),
    }
    assert found["outputs"]["bytes"] == pytest.approx(64 * 256 * 4 / 3, rel=0.1)
    assert "Forecast: at this rate" in found["outputs"]["message"]


def test_the_search_runs_no_code_of_a_key_or_a_container(tmp_path):
    body = """
    class Sample:
        __hash__ = object.__hash__
        def __eq__(self, other):
            return self.number == other.number
    class Replay(list):
        def __iter__(self):
            raise RuntimeError("draws from the random generator")
    seen, replay = {}, Replay()
    for _ in range(24):
        step()
        seen[Sample()] = {"output": torch.ones(9000)}
        replay.append(Sample())
        replay[-1].output = torch.ones(9000)
    """
    findings = watch(script(tmp_path, body))["findings"]
    assert {item["holder"] for item in findings if item["code"] == "memory-growth"} == {"seen", "replay"}


# So many objects that one search uses up the time allowed for optional ones.
LARGE_PROGRAM = "ballast = [{'words': [number]} for number in range(50_000)]\n"


@pytest.mark.cuda
def test_growth_that_starts_after_a_steady_stretch(tmp_path):
    body = "kept = []\nfor n in range(120):\n step()\n if n > 64: kept.append(torch.ones(2**18, device=device))"
    found = finding(watch(script(tmp_path, LARGE_PROGRAM + body), env={"DEVICE": "cuda"}), "memory-growth")
    assert found["holder"] == "kept"


def test_a_checkpoint_released_during_a_steady_stretch(tmp_path, device):
    body = (
        "step(); save()\nckpt = torch.load('last.pt', map_location='cpu')\nmodel.load_state_dict(ckpt['model'])\n"
        "for n in range(40):\n step()\n if n == 20: del ckpt"
    )
    path = script(tmp_path, LARGE_PROGRAM + body)
    watch(path, options=["--output", "run.jsonl"], cwd=tmp_path, env={"DEVICE": device})
    events = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert [bool(event["bytes"]) for event in events if event["event"] == "retained"] == [True, False]


def test_a_run_too_short_to_tell(tmp_path):
    result = watch(script(tmp_path, "kept = []\nfor _ in range(8): step(); kept.append(torch.ones(9000))"))
    assert (finding(result, "memory-growth")["severity"], "No problem" in result["verdict"]) == ("info", False)
    assert "too few to tell" in finding(result, "memory-growth")["message"]


def test_host_memory_that_is_not_tensors(tmp_path):
    result = watch(script(tmp_path, "kept = []\nfor _ in range(60): step(); kept.append(b'x' * 2**23)"))
    assert finding(result, "memory-growth")["bytes"] == pytest.approx(2**23, rel=0.1)


def test_a_cast_while_loading(tmp_path):
    path = script(
        tmp_path,
        "step(); save(); "
        "model.double()\noptimizer.load_state_dict(torch.load('last.pt')['optimizer'])\noptimizer.step()",
    )
    found = finding(watch(path, cwd=tmp_path), "optimizer-state-cast")
    assert (found["bytes"], found["location"]) == (2 * LOOP_WEIGHTS, line_of(path, "optimizer.load_state_dict"))


def test_every_rank_loading_a_file_saved_from_the_first_gpu(path):
    events = [json.loads(line) for line in (SAMPLES / "recording-v1.jsonl").read_text().splitlines()]
    ranks = []
    for rank in (0, 1):
        text = "\n".join(
            json.dumps({**event, "pid": rank, **({"rank": rank} if "rank" in event else {})}) for event in events[1:-1]
        )
        ranks.append(text.replace('{"cpu":', '{"cuda:0":').replace('"cpu"', f'"cuda:{rank}"'))
    path.write_text("\n".join([json.dumps(events[0]), *ranks, json.dumps(events[-1])]))
    result = doctor_json("report", path)
    assert {"foreign-device", "saved-on-gpu"} <= codes(result, "warning")
    assert "on cuda:0, but rank 1 trains on cuda:1" in finding(result, "foreign-device")["message"]


@pytest.mark.cuda
def test_a_load_onto_a_device_that_the_model_is_not_on(tmp_path):
    torch.save({"0.weight": torch.ones(1024, 256, device="cuda")}, tmp_path / "last.pt")
    path = script(tmp_path, "model.load_state_dict(torch.load('last.pt'), strict=False)\nstep(); step()")
    assert finding(watch(path, cwd=tmp_path), "foreign-device")["bytes"] == 2**20


@pytest.mark.cuda
def test_a_cache_that_fragments(tmp_path):
    body = """
    for n in range(30):
        step()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(2**23, device=device)
    """
    result = watch(script(tmp_path, body), env={"DEVICE": "cuda"})
    assert codes(result, "warning") == {"cache-growth"}
    assert finding(result, "cache-growth")["bytes"] == pytest.approx(2**25, rel=0.1)


def test_a_rank_that_holds_more_than_the_others(tmp_path):
    path = script(tmp_path, "extra = torch.ones(2**21 * int(os.environ['RANK']))\nstep(); step()")
    found = finding(watch(*torchrun(2), path), "rank-imbalance")
    assert (found["bytes"], found["message"]) == (2**23, "Rank 1 peaks 8.0 MiB above rank 0, mostly in other tensors.")
