"""watch names what grows, and tells a leak from a buffer that is filling."""

import pytest
from support import LOOP_WEIGHTS, codes, finding, line_of, script
from watching import report_of, run_watched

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
        for item in report_of(path, cwd=tmp_path, device=device)["findings"]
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


def test_the_line_is_found_in_a_script_that_collects_at_every_step(tmp_path):
    body = "import gc\nkept = []\nfor _ in range(10):\n    made = torch.ones(64, 256)\n    kept.append(made)\n"
    path = script(tmp_path, body + "    gc.collect(1)\n    step()\n")
    assert finding(report_of(path, cwd=tmp_path), "memory-growth")["location"] == line_of(path, "made =")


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
    findings = report_of(script(tmp_path, body))["findings"]
    assert {item["holder"] for item in findings if item["code"] == "memory-growth"} == {"seen", "replay"}


# So many objects that one search uses up the time allowed for optional ones.
LARGE_PROGRAM = "ballast = [{'words': [number]} for number in range(50_000)]\n"


@pytest.mark.cuda
def test_growth_that_starts_after_a_steady_stretch(tmp_path):
    body = "kept = []\nfor n in range(120):\n step()\n if n > 64: kept.append(torch.ones(2**18, device=device))"
    found = finding(report_of(script(tmp_path, LARGE_PROGRAM + body), device="cuda"), "memory-growth")
    assert found["holder"] == "kept"


def test_a_checkpoint_released_during_a_steady_stretch(tmp_path, device):
    body = (
        "step(); save()\nckpt = torch.load('last.pt', map_location='cpu')\nmodel.load_state_dict(ckpt['model'])\n"
        "for n in range(40):\n step()\n if n == 20: del ckpt"
    )
    path = script(tmp_path, LARGE_PROGRAM + body)
    events = run_watched(path, device=device).events
    assert [bool(event["bytes"]) for event in events if event["event"] == "retained"] == [True, False]


def test_a_run_too_short_to_tell(tmp_path):
    result = report_of(script(tmp_path, "kept = []\nfor _ in range(8): step(); kept.append(torch.ones(9000))"))
    assert finding(result, "memory-growth")["severity"] == "info"
    assert "No problem" not in result["verdict"]
    assert "too few to tell" in finding(result, "memory-growth")["message"]


def test_host_memory_that_is_not_tensors(tmp_path):
    result = report_of(script(tmp_path, "kept = []\nfor _ in range(60): step(); kept.append(b'x' * 2**23)"))
    assert finding(result, "memory-growth")["bytes"] == pytest.approx(2**23, rel=0.1)


@pytest.mark.cuda
def test_a_cache_that_fragments(tmp_path):
    body = """
    for n in range(30):
        step()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(2**23, device=device)
    """
    result = report_of(script(tmp_path, body), device="cuda")
    assert codes(result, "warning") == {"cache-growth"}
    assert finding(result, "cache-growth")["bytes"] == pytest.approx(2**25, rel=0.1)


def test_a_modules_buffer_that_grows_among_many_that_do_not(tmp_path, device):
    body = """
    for number in range(40):
        model.register_buffer(f"mask{number}", torch.ones(2**16, device=device))
    model.register_buffer("bank", torch.ones(0, device=device))
    for _ in range(40):
        step()
        model.bank = torch.cat([model.bank, torch.ones(2**14, device=device)])
    """
    path = script(tmp_path, body)
    (found,) = [item for item in report_of(path, device=device)["findings"] if "growth" in item["code"]]
    assert found["holder"] == "model.bank"
    assert found["severity"] == "warning"
    assert found["location"] == line_of(path, ".cat")
    assert found["bytes"] == pytest.approx(2**16, rel=0.1)


def test_lbfgs_filling_its_history_is_no_leak(tmp_path, device):
    body = """
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1, history_size=70)
    inputs = torch.randn(512, 256, device=device)
    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().sum(1).mean()
        loss.backward()
        return loss
    for _ in range(60):
        optimizer.step(closure)
    """
    result = report_of(script(tmp_path, body), device=device)
    assert codes(result, "warning") == set()
    assert result["verdict"][:16] == "No problem found"
    assert finding(result, "bounded-growth")["bytes"] == (2 * 70 + 2) * LOOP_WEIGHTS


def test_a_leak_in_the_optimizers_state(tmp_path, device):
    body = """
    for _ in range(40):
        step()
        weight = model[0].weight
        optimizer.state[weight].setdefault("past", []).append(weight.detach().clone())
    """
    found = finding(report_of(script(tmp_path, body), device=device), "memory-growth")
    assert found["holder"] == "optimizer.state"
    assert found["severity"] == "warning"
    assert found["bytes"] == pytest.approx(2**20, rel=0.1)
    assert "`past`" in found["message"]


def test_state_that_is_made_as_layers_are_unfrozen_is_no_leak(tmp_path, device):
    body = """
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(40))).to(device).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    for layer in reversed(model):
        layer.requires_grad_()
        step()
    """
    result = report_of(script(tmp_path, body), device=device)
    assert codes(result, "warning") == set()
    assert "first gradient" in finding(result, "bounded-growth")["message"]


def test_a_bounded_buffer_does_not_hide_a_leak_elsewhere(tmp_path):
    body = """
    import collections
    recent, kept = collections.deque(maxlen=12), []
    for _ in range(60):
        step()
        recent.append(torch.ones(9000))
        kept.append(b"x" * 2**23)
    """
    result = report_of(script(tmp_path, body))
    assert finding(result, "bounded-growth")["holder"] == "recent"
    assert finding(result, "memory-growth")["bytes"] == pytest.approx(2**23, rel=0.1)
