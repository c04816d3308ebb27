"""safe_resume says what its caller would not expect, and nothing else."""

import copy
import warnings
from functools import partial

import pytest
import torch
from support import net, plain_save, train, trained, untrained
from torch import nn
from torch.optim import lr_scheduler

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint


def resume(*args, **options):
    """The notes, and those of them that were also warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        notes = safe_resume(*args, **options).notes
    return notes, [str(warning.message) for warning in caught if warning.filename == __file__]


def only_warning(*args, **options):
    notes, (warning,) = resume(*args, **options)
    assert notes == [warning]
    return warning


SILENCE = ([], [])
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 7),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, T_mult=2),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 7)], [2]
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


def save_scheduled(path, make):
    model, optimizer = untrained()
    scheduler = make(optimizer)
    for _ in range(3):
        train(model, optimizer, 1)
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    save_checkpoint(path, model, optimizer, scheduler=scheduler)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedulers_progress_is_no_news(path, kind):
    save_scheduled(path, SCHEDULERS[kind])
    model, optimizer = untrained()
    assert resume(path, model, optimizer, scheduler=SCHEDULERS[kind](optimizer)) == SILENCE


@pytest.mark.parametrize("kind", ["step", "warm-up", "sequential", "plateau"])
def test_a_new_rate_is_seen_behind_a_scheduler(path, kind):
    save_scheduled(path, SCHEDULERS[kind])
    model, optimizer = untrained(make=partial(torch.optim.AdamW, lr=0.003))
    assert "lr (0.003 here" in only_warning(path, model, optimizer, scheduler=SCHEDULERS[kind](optimizer))


def test_replaced_settings_are_named_with_both_values(path):
    plain_save(path, *trained(make=partial(torch.optim.AdamW, foreach=True)))
    warning = only_warning(path, *untrained(make=partial(torch.optim.AdamW, fused=True, lr=0.5)))
    assert "lr (0.5 here, 0.001 saved)" in warning
    assert "fused (True here, False saved)" in warning


class WithOverride(torch.optim.AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


@pytest.mark.parametrize("cls", [torch.optim.AdamW, WithOverride])
@pytest.mark.parametrize("placement", ["now", "late"])
def test_kept_settings_stay_and_train(path, device, cls, placement):
    plain_save(path, *trained(device, partial(cls, foreach=True)))
    model, optimizer = untrained(device, partial(cls, fused=True, lr=0.5))
    assert resume(path, model, optimizer, keep=["lr", "fused"], placement=placement) == SILENCE
    train(model, optimizer, 1)
    assert [optimizer.param_groups[0][key] for key in ("lr", "fused", "foreach")] == [0.5, True, None]
    assert {(entry["step"].item(), entry["step"].device.type) for entry in optimizer.state.values()} == {(3, device)}


def test_a_kept_rate_is_what_the_scheduler_goes_on_from(path):
    save_scheduled(path, SCHEDULERS["warm-up"])
    model, optimizer = untrained(make=partial(torch.optim.AdamW, lr=0.5))
    scheduler = SCHEDULERS["warm-up"](optimizer)
    assert resume(path, model, optimizer, scheduler=scheduler, keep=["lr"]) == SILENCE
    train(model, optimizer, 1)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5 * 0.4


def test_a_scheduler_restored_by_itself_reports_the_rate(path):
    save_scheduled(path, SCHEDULERS["warm-up"])
    scheduler = SCHEDULERS["warm-up"](untrained(make=partial(torch.optim.AdamW, lr=0.5))[1])
    assert "lr ([0.5] here, [0.001] saved)" in only_warning(path, scheduler=scheduler)


@pytest.mark.parametrize("kind", ["cosine", "sequential"])
@pytest.mark.parametrize("keep", [[], ["T_max"]])
def test_a_longer_schedule(path, kind, keep):
    save_scheduled(path, SCHEDULERS[kind])
    model, optimizer = untrained()
    scheduler = SCHEDULERS[kind](optimizer)
    cosine = scheduler if kind == "cosine" else scheduler._schedulers[1]
    cosine.T_max = 70
    _, warned = resume(path, model, optimizer, scheduler=scheduler, keep=keep)
    assert ["T_max (70 here, 7 saved)" in text for text in warned] == ([] if keep else [True])
    assert cosine.T_max == (70 if keep else 7)
    assert scheduler.last_epoch == 3


@pytest.mark.parametrize("keep", [["learning_rate"], ["params"], [3]])
def test_keeping_what_is_no_setting_is_refused(path, keep):
    plain_save(path, *trained())
    model, optimizer = untrained()
    with pytest.raises(CheckpointError, match="keep"):
        safe_resume(path, model, optimizer, keep=keep)
    assert not optimizer.state


@pytest.fixture(params=["scheduler", "ema"])
def left(request, path):
    """The name of an object in the file, and a way to restore it."""
    model, optimizer = trained()
    live = lr_scheduler.StepLR(optimizer, 2) if request.param == "scheduler" else net()
    plain_save(path, model, optimizer, **{request.param: live.state_dict()})
    return request.param, {"others": {request.param: live}}


def test_what_is_left_in_the_file_warns(path, left):
    assert f"'{left[0]}' was not restored" in only_warning(path, *untrained())


def test_unless_it_is_skipped_on_purpose(path, left):
    assert resume(path, *untrained(), skip=[left[0]]) == SILENCE


def test_or_an_earlier_call_restored_it(path, left):
    assert resume(path, **left[1]) == SILENCE
    assert resume(path, *untrained()) == SILENCE
    assert only_warning(path, *untrained())


def test_one_call_of_several_only_notes_it(path, left):
    model, optimizer = untrained()
    assert resume(path, model) == SILENCE
    (note,), warned = resume(path, optimizer=optimizer)
    assert left[0] in note
    assert warned == []


@pytest.mark.parametrize("key", [99, "old.weight"])
def test_state_of_no_parameter(path, key):
    saved = trained()[1].state_dict()
    saved["state"][key] = copy.deepcopy(saved["state"][0])
    torch.save(saved, path)
    assert f"no parameter owns ({key})" in only_warning(path, optimizer=untrained()[1])


def with_table(device):
    with torch.device(device):
        model = nn.Linear(4, 4)
        model.register_buffer("table", torch.arange(4.0), persistent=False)
    return model


def test_a_buffer_that_to_empty_left_unfilled(path, device):
    save_checkpoint(path, with_table(device))
    model = with_table("meta").to_empty(device=device)
    # As memory that is new from the system is. Writing through .data leaves the weight looking unwritten.
    model.weight.data.zero_()
    assert "does not fill table" in only_warning(path, model)


def test_so_too_where_only_the_weights_were_initialised_again(path, device):
    save_checkpoint(path, with_table(device))
    model = with_table("meta").to_empty(device=device)
    model.reset_parameters()
    model.table.data.view(torch.int32).fill_(0x7F12)
    assert "does not fill table" in only_warning(path, model)


def test_a_buffer_that_has_its_values_is_no_news(path, device):
    save_checkpoint(path, with_table(device))
    refilled = with_table("meta").to_empty(device=device)
    refilled.table.copy_(torch.arange(4.0))
    for model in (with_table("cpu").to(device), copy.deepcopy(with_table(device)), refilled):
        assert resume(path, model) == SILENCE


def test_nor_is_one_of_a_pretrained_model(path, tmp_path, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes))
    model.save_pretrained(tmp_path / "base")
    save_checkpoint(path, model)
    pretrained = transformers.LlamaModel.from_pretrained(tmp_path / "base")
    assert resume(path, pretrained.to(device))[1] == []
    assert resume(path, transformers.LlamaModel.from_pretrained(tmp_path / "base").to(device, torch.float64))[1] == []


@pytest.mark.parametrize("nested", [False, True])
def test_the_generator_of_another_kind_of_device(path, nested):
    states = {"torch_rng": torch.get_rng_state(), "mps_rng": torch.zeros(44, dtype=torch.uint8)}
    plain_save(path, *trained(), **({"rng": states} if nested else states))
    assert "mps random generator was not restored" in only_warning(path, *untrained())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cuda_generator_without_a_gpu(path):
    plain_save(path, *trained(), rng={"cpu": torch.get_rng_state(), "cuda": [torch.zeros(16, dtype=torch.uint8)]})
    assert "CUDA random generator was not restored" in only_warning(path, *untrained())
