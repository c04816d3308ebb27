"""watch names what keeps a checkpoint alive."""

import json

import pytest
import torch
from support import LOOP_WEIGHTS, SAMPLES, codes, command, doctor_json, finding, line_of, script, torchrun, watch
from watching import python_for_trials, report_of, warm_python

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


def test_a_cast_while_loading(tmp_path):
    path = script(
        tmp_path,
        "step(); save(); "
        "model.double()\noptimizer.load_state_dict(torch.load('last.pt')['optimizer'])\noptimizer.step()",
    )
    found = finding(watch(path, cwd=tmp_path), "optimizer-state-cast")
    assert found["bytes"] == 2 * LOOP_WEIGHTS
    assert found["location"] == line_of(path, "optimizer.load_state_dict")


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


def test_a_rank_that_holds_more_than_the_others(tmp_path):
    path = script(tmp_path, "extra = torch.ones(2**21 * int(os.environ['RANK']))\nstep(); step()")
    found = finding(watch(*torchrun(2), path, python=warm_python()), "rank-imbalance")
    assert found["bytes"] == 2**23
    assert found["message"] == "Rank 1 peaks 8.0 MiB above rank 0, mostly in other tensors."


def test_rank_0_alone_loads_and_another_rank_peaks_higher(tmp_path):
    body = """
    torch.distributed.init_process_group("gloo")
    torch.save(model.state_dict(), f"weights-{os.environ['RANK']}.pt")
    if "resume" in sys.argv and os.environ["RANK"] == "0":
        model.load_state_dict(torch.load("weights-0.pt"))
    elif "resume" in sys.argv:
        received = torch.ones(2**21)
    while True: step()
    """
    path = script(tmp_path, body)
    fresh = command(*torchrun(2), path, python=python_for_trials())
    commands = "--fresh", fresh, "--resume", f"{fresh} resume"
    result = doctor_json("compare-resume", "--strategy=release", *commands, cwd=tmp_path)
    found = finding(result, "extra-tensors")
    assert (found["holder"], found["bytes"], found["location"]) == ("received", 2**23, line_of(path, "received"))
    assert "The figures are those of rank 1, where resuming adds the most." in result["notes"]


def test_growth_inside_each_item_of_a_list(tmp_path):
    body = """
        import functools, types
        layers = [types.SimpleNamespace(outputs=[]) for _ in range(3)]
        records = []
        @functools.cache
        def read(number):
            return torch.ones(2**12)
        if "uncached" in sys.argv:
            read = read.__wrapped__
        for number in range(24):
            step(2)
            read(number)
            records.append(types.SimpleNamespace(parts=[torch.ones(2**12)]))
            for at in range(3):
                layers[at].outputs.append(torch.ones(2**12))
        """
    path = script(tmp_path, body)
    found = {item["holder"]: item["message"] for item in report_of(path)["findings"] if item["code"] == "memory-growth"}
    assert found.keys() == {"layers[*].outputs", "records", "read"}
    assert f"stored at {line_of(path, 'outputs.append')}" in found["layers[*].outputs"]
    assert "stored at" not in found["read"]
