"""Each command, started twice, in front of two torchrun agents on loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import codes, command, doctor, plain_save
from watching import python_for_trials

TRAIN = """
import os, sys, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(512, 512)
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())
if "resume" in sys.argv:
    checkpoint = torch.load("last.pt")
    model.load_state_dict(checkpoint["model"])
    if os.environ["RANK"] == "0" or "forgets" not in sys.argv:
        optimizer.load_state_dict(checkpoint["optimizer"])
while True:
    wrapped(torch.ones(2, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def on_both(tmp_path):
    """Gives what each node's ckpt-doctor did. `{}` in an argument stands for that node's training command."""
    (tmp_path / "train.py").write_text(TRAIN)
    optimizer = torch.optim.Adam((model := torch.nn.Linear(512, 512)).parameters())
    model(torch.linspace(0, 1, 512)).square().sum().backward()
    optimizer.step()
    plain_save(tmp_path / "last.pt", model, optimizer)
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--master-port={free.getsockname()[1]}"]
    python = python_for_trials()

    def start(node, arguments):
        training = command(*torchrun, f"--node-rank={node}", "train.py", python=python)
        words = [word.format(training) for word in arguments]
        return doctor(*words, cwd=tmp_path, env={"CKPT_DOCTOR_NODES_KEY": "only for this test"})

    def on_both(*arguments):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(start, range(2), [arguments] * 2))

    return on_both


def test_watch_prints_one_report_of_both_ranks(on_both, tmp_path):
    first, second = on_both("watch", "--steps=3", "--markdown=run.md", "--output=run.jsonl", "--", "{}")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "This covers both nodes" in first.stdout and "Peaks" not in second.stdout
    assert (tmp_path / "run.md").read_text().count("This covers both nodes") == 1
    joined = json.loads(doctor("report", "--json", "run.jsonl", "run.node1.jsonl", cwd=tmp_path).stdout)
    assert [(rank["rank"], rank["steps"]) for rank in joined["ranks"]] == [(0, 3), (1, 3)]


def test_check_resume_finds_what_only_the_second_node_loses(on_both):
    first, second = on_both("check-resume", "--json", "--resume={} resume forgets")
    assert (first.returncode, second.returncode) == (1, 1), first.stdout + first.stderr + second.stderr
    lost = json.loads(first.stdout)["lost"]
    assert lost == json.loads(second.stdout)["lost"]
    assert [(item["kind"], item["ranks"]) for item in lost if item["name"].startswith("opt")] == [
        ("optimizer-state", [1])
    ]


def test_compare_resume_tries_the_same_edit_on_both(on_both):
    done = on_both("compare-resume", "--json", "--strategy=release", "--fresh={}", "--resume={} resume")
    assert all(node.stdout for node in done), done[0].stderr + done[1].stderr
    first, second = (json.loads(node.stdout) for node in done)
    assert "checkpoint-retained" in codes(first) and "del checkpoint" in first["patch"]
    assert (first["verdict"], first["patch"], second["node"]) == (second["verdict"], second["patch"], 1)
