"""check-resume says why state was lost, and at which line."""

import pytest
from small_loops import check_script, named
from support import codes


def test_a_scheduler_that_was_unpickled_with_a_copy_of_its_optimizer(python):
    body = """
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    if resuming:
        scheduler = load()["scheduler"]
    for number in range(3 * resuming, 9):
        step(data); scheduler.step()
        if number == 2: save(scheduler=scheduler)
    """
    result, line = check_script(python, body)
    assert named(result) == [("scheduler.optimizer", "other-optimizer", line("= load()"))]
    assert "state-detached" in codes(result)


def test_a_trained_tensor_that_the_resume_binds_anew(python):
    body = """
    scale = torch.ones(4, requires_grad=True)
    optimizer.add_param_group({"params": [scale]})
    if resuming:
        scale = load()["scale"]
    for number in range(3 * resuming, 9):
        step(data * scale)
        if number == 2: save(scale=scale)
    """
    result, line = check_script(python, body)
    assert named(result) == [("scale", "detached", line("= load()"))]


def test_statistics_and_inputs_that_only_follow_a_lost_count(replayed):
    body = """
    class Centre(torch.nn.Module):
        def forward(self, batch):
            self.count += 1
            return batch - self.mean.lerp_(batch.mean(0), 1 / self.count)
    centre = Centre()
    centre.count = 0
    centre.register_buffer("mean", torch.zeros(4))
    if resuming:
        centre.load_state_dict(load()["centre"])
    for number in range(3 * resuming, 9):
        step(centre(torch.randn(8, 4)))
        if number == 2: save(centre=centre.state_dict())
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("centre.count", "never-saved", line("torch.save"))]
    assert "may be made from what was lost" in " ".join(result.notes)


def test_a_callback_that_overwrites_the_weights_kept_during_a_save(python):
    body = """
    class Swapper:
        def on_start(self):
            self.kept = [param.detach().clone() for param in model.parameters()]
        def swap_out(self):
            self.on_start()
            for param in model.parameters(): param.data.mul_(0.5)
        def swap_in(self):
            for param, kept in zip(model.parameters(), self.kept): param.data.copy_(kept)
    swapper = Swapper()
    if resuming:
        swapper.kept = load()["kept"]
    swapper.on_start(); swapper.swap_in()
    for number in range(3 * resuming, 9):
        step(data)
        if number == 2: swapper.swap_out(); save(kept=swapper.kept); swapper.swap_in()
    """
    result, line = check_script(python, body)
    assert named(result) == [("swapper.kept", "overwritten", line("self.kept = "))]


def test_a_constant_that_the_resume_works_out_from_loaded_state(replayed):
    body = """
    if resuming:
        load()
    peak = optimizer.param_groups[0]["lr"]
    first = 3 * resuming
    for number in range(first, 9):
        step(data)
        optimizer.param_groups[0]["lr"] = peak / (2 + number)
        if number == 2: save()
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("peak", "made-differently", line("peak = "))]


def test_a_frozen_reference_that_is_copied_from_the_loaded_model(replayed):
    body = """
    if resuming:
        load()
    reference = copy.deepcopy(model)
    reference.requires_grad_(False)
    for number in range(3 * resuming, 9):
        (model(data) - 2 * reference(data)).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
        if number == 2: save()
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("reference", "made-differently", line("deepcopy"))]


@pytest.mark.parametrize(
    ("saved", "entry", "cause"),
    [("", "model", "never-saved"), ("target=model.state_dict()", "target", "saved-wrongly")],
)
def test_a_target_network_that_the_resume_fills_from_the_model(replayed, saved, entry, cause):
    body = f"""
    target = copy.deepcopy(model).requires_grad_(False)
    if resuming:
        target.load_state_dict(load()["{entry}"])
    for number in range(3 * resuming, 9):
        (model(data) - 2 * target(data)).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
        if number % 7 == 0: target.load_state_dict(model.state_dict())
        if number == 2: save({saved})
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("target", cause, line("torch.save"))]
    assert "It has the values of `model.weight`." in result.findings[0].message


@pytest.mark.parametrize("changed", ["[1:]", "[1]"])
def test_tensors_that_differ_are_not_shown_alike(replayed, changed):
    body = f"""
    model.register_buffer("table", torch.zeros(1000))
    if resuming:
        load()
        model.table{changed} += 1
    for number in range(3 * resuming, 9):
        step(data)
        if number == 2: save()
    """
    (lost,) = check_script(replayed, body)[0].lost
    assert lost.name == "model.table"
    assert lost.saved != lost.resumed


def test_master_weights_that_the_resume_makes_from_a_narrow_model(replayed):
    body = """
    model.bfloat16()
    masters = [param.detach().float() for param in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    if resuming:
        load()
        for master, param in zip(masters, model.parameters()): master.copy_(param.data)
    for number in range(3 * resuming, 9):
        model(data.bfloat16()).square().mean().backward()
        for master, param in zip(masters, model.parameters()): master.grad, param.grad = param.grad.float(), None
        optimizer.step()
        for master, param in zip(masters, model.parameters()): param.data.copy_(master)
        if number == 2: save()
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("masters", "never-saved", line("torch.save"))]


def test_a_wrapper_that_no_longer_shares_its_state_after_the_load(replayed):
    body = """
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups
        def step(self): self.inner.step()
    optimizer = Wrapper(optimizer)
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        step(data)
        if number == 2: save()
    """
    result, line = check_script(replayed, body)
    assert named(result) == [("optimizer.inner.state", "never-loaded", line("optimizer.load_state_dict"))]
    assert "put its values into `optimizer` instead" in result.findings[0].message


def test_a_count_that_is_loaded_and_then_reset_by_the_call_that_trains(replayed):
    body = """
    class Agent:
        def learn(self, steps):
            self.done = 0
            while self.done < steps:
                self.done += 1
                step(data / self.done)
                if self.done == 5 and not resuming: save(done=self.done)
    agent = Agent()
    agent.done = load()["done"] if resuming else 0
    agent.learn(9 - agent.done)
    """
    result, line = check_script(replayed, body)
    assert named(result)[0] == ("agent.done", "overwritten", line("agent.learn"))


@pytest.mark.parametrize(
    ("schedule", "exact"), [("StepLR(optimizer, 100)", False), ("ExponentialLR(optimizer, 0.9)", True)]
)
def test_a_forgotten_scheduler_is_lost_if_it_reads_its_count(replayed, schedule, exact):
    body = f"""
    scheduler = torch.optim.lr_scheduler.{schedule}
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        step(data); scheduler.step()
        if number == 2: save()
    """
    assert check_script(replayed, body)[0].exact is exact
