"""compare-resume accounts for a difference by its holder and its line, also where nobody foresaw the cause."""

import textwrap

import pytest
from support import LOOP_WEIGHTS, MIB, codes, finding, line_of, script
from watching import run_alone, run_watched

from checkpoint_doctor.base.errors import RunError
from checkpoint_doctor.commands.compare_resume.commands import compare_commands
from checkpoint_doctor.commands.compare_resume.verdict import judge
from checkpoint_doctor.commands.diff.recordings import diagnose_pair
from checkpoint_doctor.launch.recorded import Run
from checkpoint_doctor.recording.events import Ending
from checkpoint_doctor.recording.reader import read_recording

LOAD = """
def load(path="last.pt", **options):
    ckpt = torch.load(path, map_location="cpu", weights_only=False)
    model.load_state_dict(ckpt["model"], **options)
    optimizer.load_state_dict(ckpt["optimizer"])
resuming, saving = "resume" in sys.argv, "save" in sys.argv
"""
TRAIN = """
for _ in range(3): step()
if saving: save()
"""


class Commands:
    """Runs the two commands to their ends, in forks where it can, which is quicker than the launcher."""

    steps, limit = 3, None

    def __init__(self, folder, body, device="cpu", resume_status=0):
        self.path = script(folder, LOAD + textwrap.dedent(body) + TRAIN)
        self.device, self.statuses, self.recordings = device, {"resume": resume_status}, {}
        run_alone(self.path, "save", cwd=folder, device=device)

    def recorded(self, mode):
        if mode not in self.recordings:
            status = self.statuses.get(mode, 0)
            run_watched(self.path, mode, device=self.device, status=status)
            self.recordings[mode] = read_recording(str(self.path.parent / "watched.jsonl"))
            self.recordings[mode].ending = Ending(status=status)
        return self.recordings[mode]

    def start(self, label, command, fix):
        recording = self.recorded(command[0])
        return Run(recording, recording.ending)

    def resume(self, command, fix):
        return self.start("", command, fix)

    def compare(self, alone=False):
        return judge(compare_commands(self, None if alone else ["fresh"], ["resume"])[0])

    def line(self, text):
        return line_of(self.path, text)


def warnings(result):
    """On a GPU, any load can leave the allocator's memory laid out differently."""
    return codes(result, "warning", "error") - {"allocator-layout"}


def causes(result, code):
    return {cause.holder: cause for cause in result.trials[1].causes if cause.code == code and cause.bytes > 4096}


def test_tensors_that_only_the_resumed_run_has(tmp_path, device):
    commands = Commands(
        tmp_path,
        """
        import copy, types
        def remember(tensors):
            return lambda: tensors
        if resuming:
            load()
            best = copy.deepcopy(model)
            state = types.SimpleNamespace(cache=[torch.ones(2**20, device=device)])
            hook = remember(torch.ones(2**21, device=device))
            warm = model(torch.ones(2**11, 256, device=device)).sum()
        """,
        device,
    )
    result = commands.compare()
    found = causes(result, "extra-tensors")
    assert {name: (cause.bytes, cause.location) for name, cause in found.items() if name not in ("warm", None)} == {
        "best": (LOOP_WEIGHTS, commands.line("deepcopy")),
        "state.cache": (4 * MIB, commands.line("SimpleNamespace")),
        "hook.tensors": (8 * MIB, commands.line("hook =")),
    }
    assert found["warm"].bytes == pytest.approx(2**11 * (256 + 1024) * 4, abs=1024)
    assert "autograd graph" in found["warm"].description
    assert warnings(result) == {"extra-tensors"}


def test_a_pickled_module_and_two_loads_through_one_helper(tmp_path, device):
    commands = Commands(
        tmp_path,
        """
        def read(path):
            return torch.load(path, weights_only=False)
        if saving:
            torch.save({"model": model}, "whole.pt")
        if resuming:
            load()
            first = read("whole.pt")
            second = read("whole.pt")
        """,
        device,
    )
    messages = {item.holder: item.message for item in commands.compare().findings if item.bytes == LOOP_WEIGHTS}
    assert f"(called from {commands.line('first =')})" in messages["first"]
    assert f"(called from {commands.line('second =')})" in messages["second"]


def test_stale_optimizer_states_in_a_history(tmp_path):
    body = """
        import copy
        if saving:
            step()
            torch.save([{"optimizer": copy.deepcopy(optimizer.state_dict())} for _ in range(3)], "history.pt")
        if resuming:
            load()
            history = torch.load("history.pt")
        """
    found = finding(Commands(tmp_path, body).compare(), "checkpoint-retained")
    assert "`history` has 3 optimizer states in it" in found["message"]


EMA = """
    shadow = {name: value.clone() for name, value in model.state_dict().items()}
    if saving:
        torch.save(shadow, "ema.pt")
    if resuming:
        load()
        shadow = torch.load("ema.pt")
"""
HEALTHY = {
    "an EMA that adopts the loaded tensors": EMA,
    "a schedule": """
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    if resuming: load()
    """,
    "a rate that the script lowered": """
    if saving: optimizer.param_groups[0]["lr"] /= 10
    if resuming: load()
    """,
    "settings that are left to the checkpoint": """
    if resuming: load()
    else: optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)
    """,
    "the same tensors under another name": """
    if resuming:
        load()
        table = torch.ones(2**20)
    else:
        other = torch.zeros(2**20)
    """,
    "weights that both runs load and keep": """
    if saving: torch.save(model.state_dict(), "pretrained.pt")
    pretrained = torch.load("pretrained.pt")
    if resuming: load()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_resume(tmp_path, name):
    commands = Commands(tmp_path, HEALTHY[name])
    assert warnings(commands.compare()) == set()
    assert warnings(commands.compare(alone=True)) == set()


def test_watch_does_not_call_an_ema_that_is_updated_a_retained_checkpoint(tmp_path):
    updates = "    optimizer.register_step_post_hook(lambda *_: [value.mul_(0.9) for value in shadow.values()])\n"
    commands = Commands(tmp_path, EMA + updates)
    assert "checkpoint-retained" not in codes(run_watched(commands.path, "resume").result)


def test_settings_that_the_load_replaced(tmp_path, device):
    body = """
        options = dict(foreach=True, lr=0.01) if saving else dict(fused=True, lr=0.002)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        step.__defaults__ = (1,)
        if resuming: load()
        """
    commands = Commands(tmp_path, body, device)
    result = commands.compare()
    found = finding(result, "settings-overwritten")
    assert "fused=True, lr=0.002 with the saved foreach=True, fused=None, lr=0.01" in found["message"]
    assert found["bytes"] == pytest.approx(LOOP_WEIGHTS, rel=0.02)
    assert found["location"] == commands.line("optimizer.load_state_dict")


@pytest.mark.parametrize(
    ("before", "on_resume", "words", "nbytes"),
    [
        ("model[0].requires_grad_(False)", "model.requires_grad_(True)", "trains 0.weight, 0.bias", 3 * MIB),
        ("", "model.double(); torch.set_default_dtype(torch.float64)", "float64 in the resumed run", 8 * MIB),
        (
            "model.extend([torch.nn.Linear(256, 256) for _ in 'ab']); model[4].weight = model[3].weight",
            "model[4].weight = torch.nn.Parameter(model[3].weight.detach().clone())",
            "`3.weight` and `4.weight` are one parameter in the fresh run",
            MIB,
        ),
    ],
)
def test_a_model_that_the_resume_changed(tmp_path, before, on_resume, words, nbytes):
    body = f"""
        {before}
        if resuming:
            model.load_state_dict(torch.load("last.pt")["model"])
            {on_resume}
        optimizer = torch.optim.Adam([param for param in model.parameters() if param.requires_grad])
        """
    result = Commands(tmp_path, body).compare()
    assert warnings(result) == {"model-changed", "state-lost"}
    # The script loads only the weights.
    assert [item.holder for item in result.findings if item.code == "state-lost"] == ["optimizer"]
    assert words in finding(result, "model-changed")["message"]
    assert finding(result, "model-changed")["bytes"] == pytest.approx(result.trials[1].extra_allocated_bytes, abs=64)
    assert finding(result, "model-changed")["bytes"] >= nbytes


def test_an_optimizer_that_steps_tensors_the_model_no_longer_uses(tmp_path):
    result = Commands(tmp_path, "if resuming: load(assign=True)").compare()
    assert warnings(result) == {"state-detached"}


def test_state_that_has_no_parameter(tmp_path, device):
    body = """
        if saving: optimizer.state[7] = {"exp_avg": torch.ones(2**20, device=device)}
        if resuming:
            ckpt = torch.load("last.pt")
            model.load_state_dict(ckpt["model"])
            optimizer.load_state_dict(ckpt["optimizer"])
            del ckpt
        """
    result = Commands(tmp_path, body, device).compare()
    assert warnings(result) == {"orphan-state"}
    assert finding(result, "orphan-state")["bytes"] == 4 * MIB


def test_state_that_existed_twice_during_the_load(tmp_path):
    body = """
        step.__defaults__ = (1,)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        if resuming:
            for param in model.parameters():
                optimizer.state[param] = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
            load()
        """
    commands = Commands(tmp_path, body)
    found = finding(commands.compare(), "load-peak")
    assert f"existed twice during the load: 4.0 MiB of it, made at {commands.line('zeros_like')}," in found["message"]
    assert found["severity"] == "warning"


def test_the_one_copy_that_any_load_makes_on_the_cpu_is_only_a_note(tmp_path):
    body = """
        step.__defaults__ = (1,)
        model.register_buffer("table", torch.ones(2**21))
        if resuming: load()
        """
    result = Commands(tmp_path, body).compare()
    assert warnings(result) == set()
    assert "every torch.load holds one copy" in finding(result, "load-peak")["message"]


def test_an_optimizer_that_copies_its_state_as_it_loads(tmp_path):
    body = """
        import copy
        class Copying(torch.optim.Adam):
            def load_state_dict(self, state):
                super().load_state_dict(copy.deepcopy(state))
        step.__defaults__ = (1,)
        optimizer = Copying(model.parameters(), fused=True)
        if resuming: load()
        """
    commands = Commands(tmp_path, body)
    found = finding(commands.compare(), "load-peak")
    assert f"the loaded one: 4.0 MiB of optimizer state made at {commands.line('deepcopy')}" in found["message"]
    assert found["severity"] == "warning"


@pytest.mark.cuda
def test_offloaded_state_that_comes_back_on_the_gpu(tmp_path):
    body = """
        class Offloaded(torch.optim.Optimizer):
            def step(self):
                for param in self.param_groups[0]["params"]:
                    self.state[param].setdefault("average", torch.zeros(4, *param.shape))
        optimizer = Offloaded(model.parameters(), {})
        if resuming: load()
        """
    found = finding(Commands(tmp_path, body, "cuda").compare(), "state-moved")
    assert "on cuda:0 in the resumed run, and on cpu in the fresh run" in found["message"]
    assert found["bytes"] == 4 * LOOP_WEIGHTS


def test_a_resume_that_raises_is_compared_up_to_there(tmp_path):
    body = """
        if resuming: load()
        model.double(); torch.set_default_dtype(torch.float64)
        """
    commands = Commands(tmp_path, "if saving: step(); save(); sys.exit()\n" + textwrap.dedent(body), resume_status=1)
    result = commands.compare()
    assert result.trials[1].status == "failed"
    assert "float32 in the resumed run, and float64 in the fresh" in finding(result, "optimizer-state-cast")["message"]


def test_an_optimizer_whose_load_raises_for_its_other_parameters(tmp_path):
    body = """
        if not resuming: model[0].requires_grad_(False)
        optimizer = torch.optim.Adam([param for param in model.parameters() if param.requires_grad])
        if resuming: load()
        """
    found = finding(Commands(tmp_path, body, resume_status=1).compare(), "model-changed")
    assert found["message"] == "Adam has 525,568 parameters in the resumed run, and 262,400 in the fresh run."


def test_other_batches_do_not_hide_what_only_the_resumed_run_keeps(tmp_path):
    body = """
        step.__defaults__ = (256 if resuming else 8,)
        batch = torch.ones(step.__defaults__[0], 4096)
        if resuming:
            load()
            cache = torch.ones(2**20)
        """
    result = Commands(tmp_path, body).compare()
    assert sorted((item.code, item.holder) for item in result.findings) == [
        ("extra-tensors", "cache"),
        ("not-comparable", None),
    ]


def test_a_trial_forward_pass_that_only_the_resumed_run_does(tmp_path, device):
    body = """
        if resuming:
            load()
            model(torch.ones(2**14, 256, device=device))
        """
    commands = Commands(tmp_path, body, device)
    found = finding(commands.compare(), "extra-tensors")
    assert found["message"].startswith("Before its first update, the resumed run peaks higher than its later steps")
    assert found["location"] == commands.line("2**14")
    assert "held by" not in found["message"]


def test_a_checkpoint_that_is_gone_is_not_held_though_the_model_ran_before_the_load(tmp_path):
    body = """
        model(torch.ones(1, 256))
        if saving: torch.save({"model": model.state_dict(), "bulk": torch.ones(2**24)}, "bulky.pt")
        if resuming: model.load_state_dict(torch.load("bulky.pt")["model"])
        """
    assert warnings(Commands(tmp_path, body).compare()) == {"load-peak"}


def test_the_holders_of_modules_inside_others(tmp_path):
    body = """
        import copy
        if resuming:
            load()
            deep = copy.deepcopy(model)
            for _ in range(20): deep = torch.nn.Sequential(deep)
            deep.register_buffer("count", torch.zeros(1))
            facade = torch.nn.ModuleDict({"inner": copy.deepcopy(model)})
            facade.inner(torch.ones(1, 256))
            model.extras = {"best": deep}
            del deep
        """
    found = causes(Commands(tmp_path, body).compare(), "extra-tensors")
    sizes = {holder: cause.bytes for holder, cause in found.items()}
    assert sizes == {"model.extras['best']": LOOP_WEIGHTS + 4, "facade": LOOP_WEIGHTS}


def test_an_evaluation_that_only_the_resumed_run_does(tmp_path, device):
    body = """
        if resuming:
            load()
            with torch.no_grad():
                model(torch.ones(2**13, 256, device=device))
        """
    result = Commands(tmp_path, body, device).compare()
    assert warnings(result) == {"evaluation-peak"}
    assert finding(result, "evaluation-peak")["message"].startswith("Only the resumed run evaluates")


def test_a_resume_that_loads_only_what_the_fresh_run_loads(tmp_path):
    body = """
        if saving: save()
        model.load_state_dict(torch.load("last.pt")["model"])
        """
    with pytest.raises(RunError, match="Nothing was resumed"):
        Commands(tmp_path, body).compare()


def test_a_checkpoint_that_pickle_read(tmp_path):
    body = """
        import pathlib, pickle
        if saving: pathlib.Path("last.pkl").write_bytes(pickle.dumps(model.state_dict()))
        if resuming:
            state = pickle.loads(pathlib.Path("last.pkl").read_bytes())
            model.load_state_dict(state)
        """
    found = finding(Commands(tmp_path, body).compare(), "extra-tensors")
    assert (found["holder"], found["bytes"]) == ("state", LOOP_WEIGHTS)


def test_pickled_modules_that_are_copied_by_hand(tmp_path):
    body = """
        import pathlib, pickle
        if saving: pathlib.Path("last.pkl").write_bytes(pickle.dumps({"a": model[0], "b": model[2]}))
        if resuming:
            kept = pickle.loads(pathlib.Path("last.pkl").read_bytes())
            model[0].weight.data.copy_(kept["a"].weight.data)
        """
    found = finding(Commands(tmp_path, body).compare(), "extra-tensors")
    assert (found["holder"], found["bytes"]) == ("kept", LOOP_WEIGHTS)


def test_a_switch_that_explains_more_activations(tmp_path):
    body = """
        from torch.utils.checkpoint import checkpoint
        class Block(torch.nn.Sequential):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=False) if self.recompute else super().forward(x)
        model = torch.nn.Sequential(*[Block(torch.nn.Linear(256, 256), torch.nn.GELU()) for _ in range(8)])
        optimizer, step.__defaults__ = torch.optim.Adam(model.parameters()), (1024,)
        for block in model: block.recompute = not resuming
        if resuming: load()
        """
    found = finding(Commands(tmp_path, body).compare(), "model-changed")
    assert "`recompute` is off in the resumed run, and on in the fresh run. That adds" in found["message"]


def test_a_distributed_checkpoint_is_one_load(tmp_path):
    body = """
        import torch.distributed.checkpoint as dcp
        state = {"model": model.state_dict()}
        if saving: dcp.save(state, checkpoint_id="shards")
        if resuming: dcp.load(state, checkpoint_id="shards")
        """
    commands = Commands(tmp_path, body)
    (load,) = run_watched(commands.path, "resume").result["ranks"][0]["loads"]
    assert load["kind"] == "dcp.load"
    assert load["path"] == str(tmp_path / "shards")
    assert load["location"] == commands.line("dcp.load")


def test_from_pretrained_is_a_load(tmp_path):
    pytest.importorskip("transformers")
    body = """
        from transformers import GPT2Config, GPT2Model
        GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)).save_pretrained("tiny")
        other = GPT2Model.from_pretrained("tiny")
        step()
        """
    path = script(tmp_path, body)
    (load,) = run_watched(path).result["ranks"][0]["loads"]
    assert load["location"] == line_of(path, "from_pretrained")


def test_diff_names_the_holder_and_the_line(tmp_path):
    commands = Commands(tmp_path, "import copy\nif resuming: teacher = copy.deepcopy(model).requires_grad_(False)")
    result = diagnose_pair(commands.recorded("resume"), commands.recorded("fresh"))
    assert [(cause.bytes, cause.holder) for cause in result.causes] == [(-LOOP_WEIGHTS, "teacher")]
    assert result.causes[0].location == commands.line("deepcopy")
    assert result.verdict.endswith("held by the global `teacher`.")


WRAPPER = """
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.state = inner, inner.state
        def step(self):
            self.inner.step()
    optimizer = Wrapper(optimizer)
    if resuming: load()
"""


def test_loaded_state_that_a_wrapper_keeps_from_its_inner_optimizer(tmp_path):
    commands = Commands(tmp_path, WRAPPER)
    result = commands.compare()
    found = finding(result, "state-lost")
    assert (found["holder"], found["location"]) == ("optimizer.state", commands.line("optimizer.load_state_dict"))
    assert found["bytes"] == pytest.approx(2 * LOOP_WEIGHTS, abs=64)
    assert warnings(result) == {"state-lost"}


def test_a_wrapper_that_passes_the_loaded_state_on(tmp_path):
    assert warnings(Commands(tmp_path, WRAPPER + "    optimizer.inner.state = optimizer.state").compare()) == set()


def test_an_optimizer_that_is_built_again_after_the_load_hides_no_other_loss(tmp_path):
    body = "if resuming: load()\noptimizer = torch.optim.Adam(model.parameters())"
    body += "\nif resuming: model[0].weight.data.normal_()"
    lost = [item.message for item in Commands(tmp_path, body).compare().findings if item.code == "state-lost"]
    assert len(lost) == 2 and "is dropped" in lost[0] and "does not have it at the first step" in lost[1]


TEACHER = """
teacher = torch.nn.Linear(256, 4096).eval()
{before}
for number in range(8):
    teacher(torch.randn(2, 256)).sum().backward()
    step(2)
    {after}
"""


@pytest.mark.parametrize("after", ["", "teacher.weight.data.mul_(0.99)"])
def test_gradients_that_no_optimizer_uses(tmp_path, after):
    path = script(tmp_path, TEACHER.format(before="", after=after))
    found = finding(run_watched(path).result, "unused-gradients")
    assert (found["holder"], found["bytes"], found["location"]) == (
        "teacher",
        4 * 257 * 4096,
        line_of(path, "teacher("),
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("slow = torch.optim.SGD(teacher.parameters())", ""),
        ("", "teacher.weight.data -= teacher.weight.grad; teacher.zero_grad(set_to_none=False)"),
        ("", "if number == 5: teacher.weight.data -= teacher.weight.grad"),
    ],
)
def test_gradients_that_something_else_uses(tmp_path, before, after):
    path = script(tmp_path, TEACHER.format(before=before, after=after))
    assert "unused-gradients" not in codes(run_watched(path).result)


def test_state_that_is_only_there_sooner(tmp_path):
    body = """
        if resuming:
            load()
        with torch.no_grad():
            model.eval()(torch.ones(2**13, 256))
        model.train()
        """
    found = finding(Commands(tmp_path, body).compare(), "extra-tensors")
    assert "already has its optimizer state at the peak" in found["message"]
    assert found["bytes"] == pytest.approx(2 * LOOP_WEIGHTS, rel=0.01)


@pytest.mark.parametrize(
    ("before", "is_sound"),
    [
        (
            "if not (saving or resuming): model[0].register_forward_hook(lambda *passed: passed[2].detach())",
            True,
        ),
        ("model[0].requires_grad_(saving or resuming)", True),
        ("model[0].requires_grad_(resuming)", False),
    ],
)
def test_a_layer_that_trains_later_is_no_cost_of_the_resume_unless_the_resume_thawed_it(tmp_path, before, is_sound):
    result = Commands(tmp_path, f"{before}\nif resuming: load()").compare()
    assert result.trials[1].extra_allocated_bytes >= LOOP_WEIGHTS
    assert result.trials[1].removes_extra is is_sound
    assert codes(result) == ({"needed-later"} if is_sound else {"model-changed"})
    assert ("such as `0.weight`, train in the resumed run" in result.verdict) is is_sound


def test_a_save_that_copies_the_state_and_an_ema_that_is_a_list(tmp_path, device):
    body = """
        import copy
        shadow_params = [param.detach().clone() for param in model.parameters()]
        for number in range(6):
            step()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "ema": shadow_params}
            if number == 3: torch.save(copy.deepcopy(state) if "copies" in sys.argv else state, "last.pt")
        """
    path = script(tmp_path, body)
    healthy, copying = (run_watched(path, word, device=device).result for word in ("healthy", "copies"))
    assert "save-peak" not in codes(healthy)
    assert healthy["ranks"][0]["categories"]["other_models"] == pytest.approx(LOOP_WEIGHTS, rel=0.01)
    found = finding(copying, "save-peak")
    assert found["location"] == line_of(path, "deepcopy")
    assert "with 8.0 MiB of copies" in found["message"]
    assert copying["ranks"][0]["highest_phase"] == "save"
