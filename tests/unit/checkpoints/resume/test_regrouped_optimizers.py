"""An optimizer whose groups or parameters are no longer the saved ones."""

import random

import pytest
import torch
from support import assert_same, net, plain_save, train
from torch import nn
from torch.optim import lr_scheduler

from checkpoint_doctor import MismatchError, safe_resume, save_checkpoint


def stack(seed=0, depth=3):
    """Its hidden layers all have one shape."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), *(nn.Linear(5, 5) for _ in range(depth)), nn.Linear(5, 3))


def adamw(model, groups, **settings):
    params = dict(model.named_parameters())
    return torch.optim.AdamW([{"params": [params[name] for name in group]} for group in groups], **settings)


def names_of(model, ending=""):
    return [name for name, _ in model.named_parameters() if name.endswith(ending)]


def by_decay(model, **settings):
    optimizer = adamw(model, [names_of(model, "weight"), names_of(model, "bias")], **settings)
    optimizer.param_groups[1]["weight_decay"] = 0
    return optimizer


def states(model, optimizer):
    return {name: optimizer.state[param] for name, param in model.named_parameters() if param in optimizer.state}


def saved_run(path, save, groups=None):
    model = stack()
    optimizer = adamw(model, groups or [names_of(model)])
    train(model, optimizer)
    save(path, model, optimizer)
    return states(model, optimizer)


@pytest.mark.parametrize("placement", ["now", "late"])
@pytest.mark.parametrize("save", [save_checkpoint, plain_save])
def test_a_group_that_was_split_gets_its_state_and_keeps_the_new_settings(path, save, placement):
    expected = saved_run(path, save)
    model = stack(1)
    optimizer = by_decay(model)
    resumed = safe_resume(path, model, optimizer, strict=False, placement=placement)
    assert_same(expected, states(model, optimizer))
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0]
    assert (len(resumed.restored_parameters), resumed.fresh_parameters) == (10, [])
    train(model, optimizer)


@pytest.mark.parametrize("save", [save_checkpoint, plain_save])
def test_the_strict_error_names_the_groups_and_the_parameters(path, save):
    saved_run(path, save, [names_of(stack())[2:]])
    model = stack(1)
    with pytest.raises(MismatchError, match=r"1 parameter group and this optimizer has 2.*4.bias from group 0 to 1"):
        safe_resume(path, model, adamw(model, [names_of(model)[:-1], ["4.bias"]]))
    wanted = r"group 0 has 8 parameters in the file and 10 here.*no match here: 0.weight in group 0.*strict=False"
    with pytest.raises(MismatchError, match=wanted):
        safe_resume(path, model, adamw(model, [names_of(model)]))
    assert_same(model, stack(1))


@pytest.mark.parametrize(
    ("saved", "now"),
    [
        ([["1.weight"], ["2.weight"]], [["2.weight"], ["1.weight"]]),
        ([["1.weight", "4.bias"]], [["2.weight", "4.bias"]]),
    ],
)
def test_other_parameters_of_the_same_shapes_are_refused_by_their_names(path, saved, now):
    saved_run(path, save_checkpoint, saved)
    model = stack(1)
    with pytest.raises(MismatchError, match=r"2\.weight"):
        safe_resume(path, model, adamw(model, now))


def test_gained_and_lost_parameters_are_listed_and_the_group_gets_its_saved_settings(path):
    expected = saved_run(path, save_checkpoint, [["1.weight", "4.weight"]])
    model = stack(1)
    optimizer = adamw(model, [["2.weight", "4.weight", "4.bias"]], lr=0.5)
    with pytest.warns(UserWarning, match="replaced lr"):
        resumed = safe_resume(path, model, optimizer, strict=False)
    assert_same({"4.weight": expected["4.weight"]}, states(model, optimizer))
    assert resumed.restored_parameters == ["optimizer[4.weight]"]
    assert resumed.fresh_parameters == ["optimizer[2.weight]", "optimizer[4.bias]"]
    assert resumed.unexpected_keys == ["optimizer[1.weight]"]


def test_one_of_several_weights_of_a_shape_is_not_guessed(path):
    expected = saved_run(path, plain_save, [["2.weight", "4.weight"]])
    model = stack(1)
    optimizer = adamw(model, [["1.weight"], ["4.weight"]])
    with pytest.warns(UserWarning, match=r"1\.weight of optimizer start fresh"):
        safe_resume(path, model, optimizer, strict=False)
    assert_same({"4.weight": expected["4.weight"]}, states(model, optimizer))


def test_a_resized_head_leaves_the_rest_in_place(path):
    expected = saved_run(path, plain_save)
    model = stack(1)
    model[4] = nn.Linear(5, 7)
    optimizer = adamw(model, [names_of(model)])
    resumed = safe_resume(path, model, optimizer, strict=False)
    assert resumed.fresh_parameters == ["optimizer[4.weight]", "optimizer[4.bias]"]
    assert_same({name: expected[name] for name in names_of(model)[:-2]}, states(model, optimizer))


def test_without_a_model_only_a_shape_that_is_alone_identifies(path):
    expected = saved_run(path, save_checkpoint)
    model = stack(1)
    optimizer = by_decay(model)
    with pytest.warns(UserWarning, match="start fresh"):
        safe_resume(path, optimizer=optimizer, strict=False)
    assert_same({name: expected[name] for name in ("0.weight", "4.weight", "4.bias")}, states(model, optimizer))


@pytest.mark.filterwarnings("ignore:.*start fresh")
@pytest.mark.parametrize("save", [save_checkpoint, plain_save])
def test_no_regrouping_gives_a_parameter_anothers_state(path, save):
    chance, names, rescued = random.Random(0), names_of(stack()), 0

    def layout():
        groups = [[] for _ in range(chance.randint(1, 3))]
        for name in names:
            if chance.random() < 0.85:
                chance.choice(groups).append(name)
        return [group for group in groups if group]

    for _ in range(30):
        before, after = layout(), layout()
        if save is plain_save and list(map(len, before)) == list(map(len, after)):
            continue
        expected, model = saved_run(path, save, before), stack(1)
        optimizer = adamw(model, after)
        safe_resume(path, model, optimizer, strict=False)
        found = states(model, optimizer)
        assert_same({name: expected[name] for name in found}, found)
        assert save is plain_save or set(found) == set(expected) & {name for group in after for name in group}
        rescued += len(found)
    assert rescued > 50


def test_parameters_that_were_sorted_by_name_are_not_taken_for_the_models_order(path):
    model = stack(depth=11)
    hidden = [f"{number}.weight" for number in range(1, 12)]
    optimizer = adamw(model, [["0.weight", *sorted(hidden)]])
    train(model, optimizer)
    plain_save(path, model, optimizer)
    again = stack(1, depth=11)
    regrouped = adamw(again, [["0.weight"], hidden])
    with pytest.warns(UserWarning, match="start fresh"):
        safe_resume(path, again, regrouped, strict=False)
    assert list(states(again, regrouped)) == ["0.weight"]


SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, 1, 7), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [7]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_new_groups_go_on_from_where_the_schedule_is(path, schedule):
    def run(model, optimizer, scheduler, steps):
        rates = []
        for _ in range(steps):
            rates += [group["lr"] for group in optimizer.param_groups]
            train(model, optimizer, 1)
            scheduler.step()
        return rates

    def regrouped():
        model = net()
        optimizer = by_decay(model)
        optimizer.param_groups[1]["lr"] = 0.004
        return model, optimizer, SCHEDULES[schedule](optimizer)

    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = SCHEDULES[schedule](optimizer)
    run(model, optimizer, scheduler, 5)
    save_checkpoint(path, model, optimizer, scheduler=scheduler)
    model, optimizer, scheduler = regrouped()
    safe_resume(path, model, optimizer, scheduler=scheduler, strict=False)
    assert run(model, optimizer, scheduler, 6) == pytest.approx(run(*regrouped(), 11)[10:])


def test_a_scheduler_for_other_groups_is_refused_without_its_optimizer(path):
    optimizer = torch.optim.AdamW(net().parameters())
    save_checkpoint(path, scheduler=lr_scheduler.StepLR(optimizer, 2))
    with pytest.raises(MismatchError, match="is for 1 parameter group, and scheduler has 2"):
        safe_resume(path, scheduler=lr_scheduler.StepLR(by_decay(net()), 2))
