"""What does not fit is refused before anything changes, and damage is never loaded silently."""

import copy
import os
import zipfile

import pytest
import torch
from support import Position, assert_same, flip_byte, net, plain_save, rezip, trained, untrained
from torch import nn

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint

pytestmark = pytest.mark.usefixtures("small_chunks")


def refused(path, message, **options):
    model, optimizer = trained(seed=3)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()])
    with pytest.raises(CheckpointError, match=message):
        safe_resume(path, model, optimizer, **options)
    assert_same(before, [model.state_dict(), optimizer.state_dict(), torch.get_rng_state()])


FAULTS = {
    r"lacks 1 key \(4.bias\).*strict=False": lambda saved: saved["model"].pop("4.bias"),
    r"1 key too many \(head.weight\)": lambda saved: saved["model"].update({"head.weight": torch.ones(1)}),
    r"4.bias has shape \[5\] in the file and \[3\] here": lambda saved: saved["model"].update(
        {"4.bias": torch.ones(5)}
    ),
    r"4.bias was saved as a meta tensor": lambda saved: saved["model"].update({"4.bias": torch.ones(3, device="meta")}),
    r"4.bias has shape \[3\] here, and its saved exp_avg_sq has \[1\]": lambda saved: saved["optimizer"]["state"][
        5
    ].update(exp_avg_sq=torch.ones(1)),
    r"5 parameters in the file and 6 here": lambda saved: saved["optimizer"]["param_groups"][0]["params"].pop(),
    r"no optimizer state.*optimizer_key=": lambda saved: saved.pop("optimizer"),
    r"'model', 'best' could each restore model.*model_key=": lambda saved: saved.update(best=net(seed=5).state_dict()),
    r"table is quantized to quint4x2.*Nothing was changed": lambda saved: saved.update(
        table=torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.quint4x2)
    ),
    r"RNG state cannot be restored": lambda saved: saved.update(rng=torch.zeros(5056, dtype=torch.uint8)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_misfit_changes_nothing(path, message):
    model, optimizer = trained()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    FAULTS[message](saved)
    torch.save(saved, path)
    refused(path, message)


@pytest.mark.parametrize("kept", [0.0, 0.05, 0.6, 0.999])
def test_a_cut_file_changes_nothing(path, kept):
    save_checkpoint(path, *trained())
    os.truncate(path, int(path.stat().st_size * kept))
    refused(path, "earlier checkpoint")


def test_another_kind_of_scheduler(path):
    model, optimizer = trained()
    save_checkpoint(path, model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 3))
    refused(
        path,
        "gamma, step_size.*CosineAnnealingLR",
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(untrained()[1], 5),
    )


def test_an_extra_named_like_a_section_is_not_taken_for_its_state(path):
    settings = {"step_size": 3, "gamma": 0.5}
    save_checkpoint(path, *trained(), extras={"scheduler": settings, "scaler": {"init_scale": 2.0}})
    scheduler = torch.optim.lr_scheduler.StepLR(untrained()[1], 3)
    refused(path, "no scheduler state", scheduler=scheduler)
    refused(path, "no scaler state", scaler=torch.amp.GradScaler("cpu"))
    refused(path, "no last_epoch", scheduler=scheduler, scheduler_key="scheduler")
    refused(path, "no last_epoch", others={"scheduler": scheduler})
    assert scheduler.gamma == 0.1
    assert safe_resume(path, *untrained()).extras["scheduler"] == settings


def test_state_that_was_saved_as_an_extra_can_be_named(path):
    saved, again = (torch.optim.lr_scheduler.StepLR(trained()[1], size) for size in (3, 5))
    save_checkpoint(path, extras={"scheduler": saved.state_dict()})
    safe_resume(path, scheduler=again, scheduler_key="scheduler")
    assert again.state_dict() == saved.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": "soon"}, "placement must be"),
        ({"model_key": "nope"}, "no entry 'nope'"),
        ({"scheduler": {}}, "no load_state_dict"),
        ({"others": [1]}, "others must be a dict"),
        ({"others": {"ema": nn.Linear(1, 1)}}, "no ema state"),
        ({"rng": True}, "no RNG state"),
    ],
)
def test_bad_arguments(path, options, message):
    plain_save(path, *trained())
    refused(path, message, **options)


def test_a_model_on_the_meta_device(path):
    save_checkpoint(path, net())
    with pytest.raises(CheckpointError, match="to_empty"):
        safe_resume(path, net("meta"))


def test_of_several_models_the_one_that_fits_is_taken(path):
    model, critic = net(), nn.Linear(3, 1)
    torch.save({"D": critic.state_dict(), "G": model.state_dict()}, path)
    again = net(seed=1), nn.Linear(3, 1)
    assert safe_resume(path, again[0], others={"critic": again[1]}).restored == {"model": "G", "critic": "D"}
    assert_same([model, critic], again)


@pytest.mark.parametrize("order", [("train", "added"), ("added", "train")])
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 2), lambda: Position(torch.rand(1).item())])
def test_an_added_object_is_not_given_anothers_state(path, build, own, order):
    saved = build()
    if own:
        save_checkpoint(path, others={"train": saved})
    else:
        torch.save({"train": saved.state_dict()}, path)
    others = {name: build() for name in order}
    untouched = copy.deepcopy(others["added"].state_dict())
    with pytest.raises(CheckpointError, match="state for added"):
        safe_resume(path, others=others)
    resumed = safe_resume(path, others=others, strict=False)
    assert resumed.restored == {"train": "train"}
    assert resumed.missing_keys == ["added"]
    assert_same([others["train"].state_dict(), others["added"].state_dict()], [saved.state_dict(), untouched])


def test_a_name_that_save_checkpoint_was_not_given_is_not_guessed(path):
    save_checkpoint(path, *trained())
    with pytest.raises(CheckpointError, match="no model state for teacher"):
        safe_resume(path, others={"teacher": net()})


def test_strict_false_loads_what_fits_and_lists_the_rest(path):
    model, optimizer = trained()
    save_checkpoint(path, model, optimizer)
    again = nn.Sequential(*net(seed=1)[:4], nn.Linear(8, 5, bias=False), nn.Linear(5, 2))
    optimizer_again = torch.optim.AdamW(again.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer_again, 1)
    resumed = safe_resume(path, again, optimizer_again, scheduler=scheduler, strict=False)
    assert sorted(resumed.missing_keys) == ["5.bias", "5.weight", "scheduler"]
    assert resumed.unexpected_keys == ["4.bias", "optimizer[4.bias]"]
    assert resumed.mismatched_keys == ["4.weight", "optimizer[4.weight]", "optimizer[5.weight]", "optimizer[5.bias]"]
    assert_same(model[:4], again[:4])
    assert_same(list(optimizer.state.values())[:4], list(optimizer_again.state.values()))


@pytest.mark.parametrize("deflated", [False, True])
def test_damaged_weights_are_named(path, device, deflated):
    model, optimizer = trained(device)
    save_checkpoint(path, model, optimizer)
    if deflated:
        rezip(path, zipfile.ZIP_DEFLATED)
        with zipfile.ZipFile(path) as archive:
            checksum = archive.getinfo("archive/data/0").CRC.to_bytes(4, "little")
        path.write_bytes(path.read_bytes().replace(checksum, b"\1\2\3\4"))
    else:
        flip_byte(path, model[0].weight)
    with pytest.raises(
        CheckpointError, match=r"model.0.weight does not match its checksum. Weights were already overwritten"
    ):
        safe_resume(path, *untrained(device))
    assert safe_resume(path, *untrained(device), verify=False).restored


def test_damaged_late_state_raises_from_the_call_itself(path):
    model, optimizer = trained()
    save_checkpoint(path, model, optimizer)
    flip_byte(path, optimizer.state[model[4].weight]["exp_avg"])
    refused(path, r"optimizer\[4.weight\].exp_avg does not match its checksum. Nothing was changed", placement="late")


def test_damage_in_a_view_of_a_larger_storage(path):
    base = torch.randn(400)
    torch.save({"weight": base[100:112].view(3, 4), "bias": base[108:111]}, path)
    again = nn.Linear(4, 3)
    safe_resume(path, again)
    assert_same(again.bias.detach(), base[108:111])
    flip_byte(path, base[105:107])
    with pytest.raises(CheckpointError, match="checksum"):
        safe_resume(path, again)


def test_a_file_replaced_during_the_load(path):
    save_checkpoint(path, *trained())
    model, optimizer = untrained()
    model.register_load_state_dict_post_hook(lambda *_: save_checkpoint(path, *trained(seed=9)))
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        safe_resume(path, model, optimizer, placement="now")
