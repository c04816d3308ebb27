"""diff lines runs up, and names what diverged first."""

import pytest
from support import doctor_json, script
from watching import warm_python

BODY = """
from checkpoint_doctor import safe_resume, save_checkpoint
change, done = sys.argv[1], 0
model.insert(1, torch.nn.Dropout(0.1))
data = torch.randn(8, 16, 256)
if change.startswith("resume"):
    objects = [model] if "weights" in change else [model, optimizer]
    done = safe_resume("last.pt", *objects, rng=change != "resume without rng").extras["step"]
if change == "settings":
    torch.backends.cudnn.benchmark = True; optimizer.param_groups[0]["eps"] = 1e-3; model.eval()
for number in range(done, 8):
    now = change if number == 5 else None
    with torch.autocast("cpu", enabled=change == "settings"):
        loss = model(data[number] + (now == "inputs")).square().mean() * (2 if now == "loss" else 1)
    loss.backward()
    if change == "settings" or now == "gradients":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step(); optimizer.zero_grad()
    if number == 2 and change == "none":
        save_checkpoint("last.pt", model, optimizer, extras={"step": 3})
"""


@pytest.fixture(scope="module")
def against_unchanged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    script(folder, BODY)

    def record(change, name):
        doctor_json("watch", "--fingerprint", "--output", name, "--", *warm_python(), "train.py", change, cwd=folder)

    record("none", "a.jsonl")

    def compare(change, order=1):
        record(change, "b.jsonl")
        return doctor_json("diff", *["a.jsonl", "b.jsonl"][::order], cwd=folder)

    return compare


@pytest.mark.parametrize(
    ("change", "step", "cause"),
    [
        ("inputs", 6, "inputs"),
        ("loss", 6, "loss"),
        ("gradients", 6, "gradients"),
        ("resume without rng", 4, "RNG"),
        ("resume weights", 4, "weights"),
    ],
)
def test_what_diverged_first(against_unchanged, change, step, cause):
    result = against_unchanged(change, order=-1 if "weights" in change else 1)
    assert result["first_divergent_step"] == step
    assert result["diverged_first"] == cause


def test_a_resumed_run_follows_the_uninterrupted_one(against_unchanged):
    result = against_unchanged("resume")
    assert result["first_divergent_step"] is None
    assert result["step_offset"] == 3
    assert result["steps_compared"] == 5
    assert result["differences"] == []


def test_settings_that_differ(against_unchanged):
    assert {item["name"]: (item["a"], item["b"]) for item in against_unchanged("settings")["differences"]} == {
        "cudnn.benchmark": (False, True),
        "gradient clipping": ("none", "norm 0.001"),
        "autocast": ("off", "bfloat16"),
        "mode": ("train", "eval"),
        "optimizer.eps": (1e-8, 1e-3),
    }
