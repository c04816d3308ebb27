"""What inspect says about a checkpoint."""

import argparse
import copy
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import codes, finding, flip_byte, net, plain_save, rezip, trained, untrained

from checkpoint_doctor import CheckpointError, inspect_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.base.errors import UsageError
from checkpoint_doctor.commands.inspect.cli import inspect
from checkpoint_doctor.commands.inspect.report import inspection_document
from checkpoint_doctor.render.terminal import render_text

WEIGHTS = 4 * (6 * 8 + 8 + 8 + 8 + 8 * 3 + 3)
BUFFERS = 4 * 16 + 8


def as_if_saved_on_gpu(path):
    """Only the device's name differs in such a file."""
    rezip(
        path,
        change=lambda name, data: (
            data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0") if name.endswith(".pkl") else data
        ),
    )


def test_roles_are_found_by_structure(path):
    model, optimizer = trained()
    content = {
        "a": model.state_dict(),
        "b": {"c": [optimizer.state_dict()]},
        "d": torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(),
        "e": torch.amp.GradScaler("cpu").state_dict(),
        "f": {"x": random.getstate(), "y": np.random.get_state(), "z": torch.get_rng_state()},
        "g": torch.optim.swa_utils.AveragedModel(model).state_dict(),
        "state_dict_ema": copy.deepcopy(model.state_dict()),
        "schema": {"mean": torch.ones(3)},
        "iter_num": torch.tensor(40),
        "epoch": 2,
    }
    torch.save(content, path)
    found = inspect_checkpoint(path)
    assert [(item.role, item.key) for item in found.sections] == [
        *[("model", "a"), ("optimizer", "b.c.0"), ("scheduler", "d"), ("scaler", "e"), ("rng", "f")],
        *[("ema", "g"), ("ema", "state_dict_ema"), ("other", "schema"), ("other", "iter_num")],
    ]
    assert [item.storage_bytes for item in found.sections[:2]] == [WEIGHTS + BUFFERS, 2 * WEIGHTS + 6 * 4]
    assert sum(item.storage_bytes for item in found.sections) == found.storage_bytes
    assert found.step == 40
    assert found.epoch == 2
    assert "AdamW" in found.optimizers[0].kind
    assert found.optimizers[0].groups[0]["lr"] == 0.001


def test_a_healthy_file_has_no_finding(path):
    save_checkpoint(path, *trained(), extras={"best": torch.tensor(0.5)})
    found = inspect_checkpoint(path, verify=True)
    assert found.findings == []
    assert found.verdict[:16] == "No problem found"
    assert found.step == 2


def test_saved_on_gpu_and_its_forecast(path):
    model = torch.nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model.weight.sum().backward()
    optimizer.step()
    plain_save(path, model, optimizer)
    as_if_saved_on_gpu(path)
    found, size = inspect_checkpoint(path), 2**20
    assert finding(found, "saved-on-gpu")["bytes"] == 3 * size + 4
    rows = {
        row.strategy: (row.extra_allocated_bytes // size, row.load_peak_bytes // size, row.host_kept_bytes // size)
        for row in found.forecast
    }
    assert [rows[name] for name in ("saved-kept", "cuda-del", "cpu-kept", "mmap")] == [
        (1, 4, 0),
        (0, 4, 0),
        (0, 3, 3),
        (0, 3, 3),
    ]
    assert found.forecast[-1].host_peak_bytes // size == 3
    assert rows["safe-resume"] == (0, 1, 0)
    assert "cannot be known from a file" in found.notes[0]
    assert safe_resume(path, model, optimizer).restored


def test_views_of_a_large_storage_but_not_a_flat_buffer_that_is_all_used(path):
    base = torch.zeros(20_000)
    torch.save({"a.weight": base[:200], "a.bias": base[100:212], "b.weight": base[:200]}, path)
    assert finding(inspect_checkpoint(path), "oversized-storage")["bytes"] == 80_000 - 848
    torch.save({"a.weight": base[::2], "a.bias": base[1::2], "mask.weight": torch.ones(1).expand(1000, 1000)}, path)
    assert codes(inspect_checkpoint(path)) == {"no-optimizer-state"}


def test_key_prefix(path):
    torch.save({"features.module.0.weight": torch.ones(2)}, path)
    assert "`module.`" in finding(inspect_checkpoint(path), "key-prefix")["message"]


@pytest.mark.parametrize("which", ["weights", "moments"])
def test_dtype_mismatch(path, which):
    model, optimizer = trained()
    for entry in optimizer.state.values() if which == "moments" else ():
        entry.update(exp_avg=entry["exp_avg"].bfloat16(), exp_avg_sq=entry["exp_avg_sq"].bfloat16())
    plain_save(path, model.bfloat16() if which == "weights" else model, optimizer)
    assert finding(inspect_checkpoint(path), "dtype-mismatch")["bytes"] == WEIGHTS * (2 if which == "weights" else 1)


def test_a_scheduler_that_drags_its_optimizer(path):
    model, optimizer = trained()
    plain_save(path, model, optimizer, scheduler=vars(torch.optim.lr_scheduler.StepLR(optimizer, 1)))
    assert codes(inspect_checkpoint(path)) == {"duplicate-state", "needs-unpickling"}


def test_bitsandbytes_state_is_no_mismatch(path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    plain_save(path, *trained(make=bitsandbytes.optim.Adam8bit, width=1024))
    found = inspect_checkpoint(path)
    assert found.optimizers[0].kind == "bitsandbytes"
    assert "uint8" in found.dtypes
    assert codes(found) == set()


@pytest.mark.parametrize("container", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_truncated_and_shows_what_is_left(path, container):
    state = net(width=64).state_dict()
    if container == "safetensors":
        save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=container == "zip")
    size, whole = path.stat().st_size, inspect_checkpoint(path)
    for cut in range(size - 1, 40, -37):
        os.truncate(path, cut)
        found = inspect_checkpoint(path, verify=True)
        assert codes(found, "error") == {"truncated"}, cut
        assert cut < 0.6 * size or [replace(item, whole=True) for item in found.sections] == whole.sections


def test_a_flipped_bit_is_found_only_by_verify(path):
    model = net()
    save_checkpoint(path, model)
    flip_byte(path, model[4].weight)
    assert codes(inspect_checkpoint(path), "error") == set()
    assert (
        "data of model.4.weight does not"
        in finding(inspect_checkpoint(path, verify=True), "checksum-mismatch")["message"]
    )


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "bfloat16", "float16", "float8_e5m2", "float8_e4m3fn", "complex64"]
)
def test_nan(path, dtype):
    values = torch.tensor([[1, float("nan")], [-448, 2]]).to(getattr(torch, dtype))
    torch.save({"bad.weight": values, "good.weight": values[:, 0], "also_good.weight": values[1]}, path)
    assert finding(inspect_checkpoint(path, verify=True), "non-finite")["message"] == "There is NaN in bad.weight."


@pytest.mark.parametrize(("name", "severity"), [("layer.weight", "error"), ("layer.mask", "info")])
def test_inf_is_an_error_only_in_what_is_trained(path, name, severity):
    torch.save({name: torch.tensor([0, float("-inf")])}, path)
    assert finding(inspect_checkpoint(path, verify=True), "non-finite")["severity"] == severity


def test_the_tensor_filter(path):
    plain_save(path, *trained())
    assert [
        len(inspect_checkpoint(path, tensors=choice).tensors) for choice in (True, "exp_avg", "*.exp_avg", "nothing")
    ] == [27, 12, 6, 0]


def test_numpy_scalars_are_shown_as_numbers(path):
    model, optimizer = trained()
    optimizer.param_groups[0].update(lr=np.float64(0.25), betas=(np.float32(0.5), 0.75), maximize=np.False_)
    plain_save(path, model, optimizer, step=np.int64(40), epoch=np.array(3, ">i2"))
    found = inspect_checkpoint(path)
    settings = found.optimizers[0].groups[0]
    assert found.step == 40
    assert found.epoch == 3
    assert settings["lr"] == 0.25
    assert settings["betas"] == (0.5, 0.75)
    assert settings["maximize"] is False


@pytest.mark.parametrize("content", [{}, {"epoch": 3}, argparse.Namespace(lr=0.1), torch.nn.ReLU()])
def test_a_file_with_no_tensors(path, content):
    torch.save(content, path)
    found = inspect_checkpoint(path, verify=True)
    assert codes(found, "warning", "error") == set()
    assert "no-optimizer-state" not in codes(found)
    assert "It holds no tensors" in found.verdict


def test_tensordicts_own_names_are_no_prefix(path):
    tensordict = pytest.importorskip("tensordict")
    policy = tensordict.nn.TensorDictSequential(tensordict.nn.TensorDictModule(net(), ["x"], ["y"]))
    single = tensordict.nn.TensorDictModule(net(), ["x"], ["y"])
    loss = torch.nn.ModuleDict({"actor": tensordict.nn.TensorDictParams(tensordict.from_module(single))})
    torch.save({"policy": policy.state_dict(), "loss": loss.state_dict()}, path)
    found = inspect_checkpoint(path)
    assert [item.role for item in found.sections] == ["model", "model"]
    assert codes(found) == {"no-optimizer-state"}


def test_mmengines_schedulers_are_found_and_resume(path):
    mmengine_optim = pytest.importorskip("mmengine.optim")

    def schedulers(optimizer):
        wrapper = mmengine_optim.OptimWrapper(optimizer)
        return [mmengine_optim.LinearLR(wrapper, end=5), mmengine_optim.ReduceOnPlateauLR(wrapper)]

    model, optimizer = trained()
    saved = schedulers(optimizer)
    optimizer.step()
    saved[0].step()
    plain_save(path, model, optimizer, param_schedulers=[item.state_dict() for item in saved], meta={"iter": 9})
    found = inspect_checkpoint(path)
    assert [item.role for item in found.sections] == ["model", "optimizer", "scheduler", "scheduler"]
    assert found.step == 9
    new_model, new_optimizer = untrained()
    restored = schedulers(new_optimizer)
    safe_resume(path, new_model, new_optimizer, scheduler=restored)
    assert restored[0].last_step == 1


def test_long_names_are_whole_in_the_report(path):
    keys = [f"{'checkpoint_of_the_' * 3}{word}{'_network' * 5}" for word in ("teacher", "student")]
    torch.save({key: net().state_dict() for key in keys}, path)
    report = render_text(inspection_document(inspect_checkpoint(path)))
    assert all(key in report for key in keys)


def test_deepspeeds_documented_layout(tmp_path):
    """Written by hand: these files are not from DeepSpeed itself."""
    model, tag = net(), tmp_path / "global_step5"
    tag.mkdir()
    (tmp_path / "latest").write_text(tag.name)
    torch.save(
        {"module": model.state_dict(), "optimizer": None, "global_steps": 5, "ds_version": "0.15.0"},
        tag / "mp_rank_00_model_states.pt",
    )
    for rank in (0, 1):
        flat = torch.nn.Parameter(torch.zeros(50))
        base = torch.optim.Adam([flat])
        flat.sum().backward()
        base.step()
        state = {
            "zero_stage": 2,
            "base_optimizer_state": base.state_dict(),
            "single_partition_of_fp32_groups": [flat.data],
        }
        torch.save({"optimizer_state_dict": state}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    found = inspect_checkpoint(tmp_path)
    assert found.format == "deepspeed"
    assert found.step == 5
    assert [(item.role, item.storage_bytes) for item in found.sections] == [
        ("model", WEIGHTS + BUFFERS),
        *[("optimizer", 604)] * 2,
    ]
    again = net(seed=1)
    safe_resume(tmp_path, again)
    assert torch.equal(again[0].weight, model[0].weight)
    with pytest.raises(CheckpointError, match="only DeepSpeed can load"):
        safe_resume(tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt", optimizer=torch.optim.Adam(again.parameters()))


def test_the_format_from_before_1_6_is_said_to_be_refused(path):
    torch.save(net().state_dict(), path, _use_new_zipfile_serialization=False)
    assert "From torch 2.16" in finding(inspect_checkpoint(path), "needs-unpickling")["message"]


@pytest.mark.parametrize(
    ("entry", "role"),
    [
        ({"/runs/epoch_000.ckpt": torch.tensor(0.5)}, "other"),
        ({"steps": torch.tensor([7])}, "other"),
        (torch.nn.ParameterDict({"seen": torch.nn.Parameter(torch.tensor(7), False)}).state_dict(), "other"),
        (torch.nn.ParameterDict({"log_alpha": torch.zeros(())}).state_dict(), "model"),
        (dict(torch.nn.Linear(1, 1).state_dict()), "model"),
    ],
)
def test_scores_and_counters_are_no_model(path, entry, role):
    torch.save({"state_dict": net().state_dict(), "best_k_models": entry}, path)
    assert [section.role for section in inspect_checkpoint(path).sections] == ["model", role]


def test_a_recording_is_sent_to_report(path):
    path.write_text('{"event":"recording"}\n')
    with pytest.raises(UsageError, match=f"is a recording.* ckpt-doctor report {path}"):
        inspect(str(path))
