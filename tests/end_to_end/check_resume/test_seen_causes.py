"""check-resume gives a cause and a line only where it saw them, and calls each fault by its own name."""

import pytest
from small_loops import check_script, named

TRAINING = """
    for number in range(3 * resuming, 9):
        step(data)
        if number == 2: save()
"""
RATE = "optimizer.param_groups[0]['lr']"


def test_the_line_after_a_long_loop_is_not_blamed_for_it(python):
    body = """
    if resuming:
        load()
        for _ in range(20):
            optimizer.param_groups[0]["lr"] *= 0.9
        print("resumed")
    """
    result, line = check_script(python, body + TRAINING)
    assert named(result) == [(RATE, "overwritten", line("*= 0.9"))]


def test_under_a_debugger_nothing_is_guessed(replayed):
    body = """
    class Count: done = 0
    count = Count(); count.done = 0
    sys.settrace(lambda *_: None)
    if resuming:
        count.done = load()["done"]
        count.done = 0
    for number in range(3 * resuming, 9):
        count.done += 1
        step(data * count.done)
        if number == 2: save(done=count.done)
    """
    assert named(check_script(replayed, body)[0]) == [("count.done", "not-seen", None)]


@pytest.mark.parametrize("restored", ["teacher", "user.teacher"])
def test_a_module_that_is_used_but_stale(replayed, restored):
    body = f"""
    class User: pass
    teacher = copy.deepcopy(model).requires_grad_(False)
    user = User(); user.teacher = teacher
    if resuming:
        {restored} = load()["teacher"]
    for number in range(3 * resuming, 9):
        step(user.teacher(data))
        user.teacher.weight.lerp_(model.weight.data, 0.5)
        if number == 2: save(teacher=teacher)
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("user.teacher" if restored == "teacher" else "teacher.weight", "stale", line("= load()"))]


def test_a_model_that_is_wrapped_twice(replayed):
    body = """
    class Wrapper(torch.nn.Module):
        def __init__(self, base): super().__init__(); self.base = base
        def forward(self, batch): return self.base(batch)
    model = Wrapper(model)
    if resuming:
        load()
        model = Wrapper(model)  # again
    """
    result, line = check_script(replayed, body + TRAINING)
    assert named(result) == [("model.base", "wrapped-differently", line("again"))]
    assert result.lost[0].resumed == "model.base.base.weight"


def test_an_optimizer_that_is_restored_and_never_stepped(replayed):
    body = """
    head = torch.nn.Linear(4, 4)
    second = torch.optim.SGD(head.parameters(), 0.1)
    if resuming:
        head.load_state_dict(load()["head"])
    for number in range(3 * resuming, 9):
        step(head(data))
        if not resuming: second.step()
        second.zero_grad()
        if number == 2: save(head=head.state_dict())
    """
    assert named(check_script(replayed, body)[0]) == [("second", "not-stepped", None)]


EPOCHS = """
import random
class Noisy(torch.utils.data.Dataset):
    def __getitem__(self, row): return data[row] + random.random()
order = list(range(4))
loader = torch.utils.data.DataLoader(Noisy(), 2, sampler=order, num_workers=1, **OPTIONS)
if resuming:
    RESUME
for epoch in range(resuming, 3):
    for batch in loader: step(batch)
    if epoch == 0: save()
"""


def test_a_workers_generator_is_told_from_the_position(python):
    body = EPOCHS.replace("**OPTIONS", "persistent_workers=True, multiprocessing_context='fork'").replace(
        "RESUME", "load()"
    )
    result, _ = check_script(python, body)
    assert [(item.name, item.kind, item.cause) for item in result.lost] == [("loader", "rng", "worker-generator")]
    assert "their own `random`" in result.findings[0].message


@pytest.mark.parametrize(
    ("resume", "lost"),
    [
        ("load(); order.reverse()", ("data", "resumes-elsewhere")),
        ("load(); torch.manual_seed(5)", ("rng", "overwritten")),
    ],
)
def test_workers_are_not_blamed_for_another_order_or_a_lost_seed(replayed, resume, lost):
    result, _ = check_script(replayed, EPOCHS.replace(", **OPTIONS", "").replace("RESUME", resume))
    assert [(item.kind, item.cause) for item in result.lost] == [lost]


LIGHTNING = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = model
    def training_step(self, batch):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss
    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters())
        schedule = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(adam), "monitor": "loss"}
        return {"optimizer": adam, "lr_scheduler": schedule}
del optimizer
saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "last")
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=[saver], enable_progress_bar=False)
net = Net.load_from_checkpoint("last.ckpt") if resuming and not WHOLE else Net()
trainer.fit(net, torch.utils.data.DataLoader(data, 4), ckpt_path="last.ckpt" if resuming and WHOLE else None)
"""


def test_lightning_is_named_where_it_steps_a_scheduler_after_its_save(replayed):
    result, line = check_script(replayed, LIGHTNING.replace("WHOLE", "True"))
    assert named(result) == [("trainer.lr_scheduler_configs[0].scheduler", "changed-after-save", line("trainer.fit"))]
    assert "no fault of the script: Lightning steps" in result.findings[0].message


def test_lightnings_own_way_to_resume_is_the_fix(replayed):
    result, line = check_script(replayed, LIGHTNING.replace("WHOLE", "False"))
    assert named(result)[0] == ("trainer.optimizers[0].state", "never-loaded", line("load_from_checkpoint"))
    assert "ckpt_path" in result.findings[0].fix


AGENT = """
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
del model, optimizer
if resuming:
    agent = PPO.load("rl_model_32_steps.zip", make_vec_env("CartPole-v1", seed=0))
else:
    agent = PPO("MlpPolicy", make_vec_env("CartPole-v1"), seed=0, n_steps=16, batch_size=8, n_epochs=1)
agent.learn(100, CheckpointCallback(32, "."), reset_num_timesteps=RESETS or not resuming)
"""


@pytest.mark.parametrize("resets", [True, False])
def test_an_agent_loses_its_count_only_if_learn_resets_it_and_never_its_rollout(replayed, resets):
    result, line = check_script(replayed, AGENT.replace("RESETS", str(resets)))
    state = [(item.name, item.location) for item in result.lost if item.kind not in ("rng", "data")]
    assert state == [("agent.num_timesteps", line("agent.learn"))] * resets
    assert ("reset_num_timesteps=False" in result.findings[0].fix) == resets
    assert "agent.env" in [item.name for item in result.lost]


def test_what_a_pickle_in_the_save_may_hold_is_not_called_unsaved(replayed):
    body = """
    import pickle
    class Rows(torch.utils.data.Dataset): pass
    rows = Rows(); rows.cursor = 0
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        step(data[rows.cursor]); rows.cursor += 1
        if number == 2: save(rows=pickle.dumps(vars(rows)))
    """
    result, line = check_script(replayed, body, max_trials=2)
    assert named(result) == [("rows.cursor", "not-restored", line("torch.load"))]
    assert "The data starts over: step 4 gets the inputs of step 1." in result.findings[0].message


def test_a_saved_count_is_not_credited_to_a_second_of_a_like_name(replayed):
    body = """
    done, local_done = load()["done"] if resuming else 0, 0
    while done < 9:
        step(data * (1 + local_done)); done += 1; local_done += 1
        if done == 3: save(done=done)
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("local_done", "never-saved", line("torch.save"))]
