"""The state of optimizers that torch did not write keeps its classes, strides, sharing and device."""

import importlib.util

import pytest
import torch
from support import ROOT, assert_same, net, plain_save, train, trained, untrained
from torch import nn

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.resume.optimizers.pending_state import PendingState


@pytest.fixture(scope="module")
def sweep():
    spec = importlib.util.spec_from_file_location("optimizer_sweep", ROOT / "benchmarks" / "optimizer_sweep.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("pytorch_optimizer", "SCION"),  # an enum in its groups
        ("pytorch_optimizer", "SOAP"),  # transposed state
        ("pytorch_optimizer", "MADGRAD"),  # state of its own, beside the parameters'
        ("pytorch_optimizer", "Prodigy"),  # progress in its groups
        ("pytorch_optimizer", "SaRA"),  # flat selections under Adam's names
        ("pytorch_optimizer", "AdaShift"),  # a deque of tensors, and its own load_state_dict
        ("torchao", "AdamW8bit"),  # tensor subclasses
        ("bitsandbytes", "Lion8bit"),  # its own load_state_dict
        ("schedulefree", "AdamWScheduleFree"),
        ("timm", "adafactor"),
    ],
)
def test_real_optimizers_resume_exactly_and_without_warnings(tmp_path, device, sweep, library, name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip(library)
    with sweep.quiet_and_eager():
        results = sweep.sweep_one(sweep.LIBRARIES[library]()[name], device, tmp_path)
    assert set(results.values()) == {("exact", "")}


class Keeper(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})


class KeeperWithOverride(Keeper):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


keepers = pytest.mark.parametrize("cls", [Keeper, KeeperWithOverride])


def keeper(cls, device, *entries):
    model = nn.ParameterList(torch.zeros(2, 3, device=device) for _ in entries)
    optimizer = cls(model.parameters())
    optimizer.state.update({param: entry for param, entry in zip(model, entries, strict=True) if entry})
    return model, optimizer


def test_state_of_a_model_of_another_width_is_still_refused(path):
    plain_save(path, *keeper(Keeper, "cpu", {"exp_avg": torch.ones(2, 4)}))
    with pytest.raises(CheckpointError, match=r"its saved exp_avg has \[2, 4\]"):
        safe_resume(path, *keeper(Keeper, "cpu", {}))


def test_the_sweep_sees_state_that_is_lost(tmp_path, sweep, monkeypatch):
    monkeypatch.setattr(sweep, "safe_resume", lambda path, model, *_, **__: safe_resume(path, model))
    with sweep.quiet_and_eager():
        results = sweep.sweep_one(torch.optim.AdamW, "cpu", tmp_path)
    assert set(results.values()) == {("silently different", "")}


@keepers
@pytest.mark.parametrize("placement", ["now", "late"])
def test_strides(path, device, cls, placement):
    entry = {"like": torch.randn(3, 2, device=device).T, "factors": [torch.randn(4, 4, device=device).T]}
    plain_save(path, *keeper(cls, device, entry))
    model, optimizer = keeper(cls, device, {})
    safe_resume(path, model, optimizer, placement=placement)
    restored = optimizer.state[model[0]]
    assert_same(restored, entry)
    assert restored["like"].stride() == (1, 2)
    assert restored["factors"][0].stride() == (1, 4)


@pytest.mark.parametrize("placement", ["now", "late"])
def test_views_of_one_flat_buffer(path, device, placement):
    flat = torch.arange(12.0, device=device)
    plain_save(path, *keeper(Keeper, device, {"flat": flat, "m": flat[:6].view(2, 3)}, {"m": flat[6:].view(2, 3)}))
    model, optimizer = keeper(Keeper, device, {}, {})
    safe_resume(path, model, optimizer, placement=placement)
    optimizer.state[model[0]]["flat"].neg_()
    assert_same(optimizer.state[model[1]]["m"], -flat[6:].view(2, 3))


@keepers
def test_a_mapped_buffer_is_filled_and_not_replaced(path, tmp_path, device, cls):
    plain_save(path, *keeper(cls, device, {"m": torch.ones(2, 3)}))
    mapped = torch.from_file(str(tmp_path / "state"), shared=True, size=6).view(2, 3)
    model, optimizer = keeper(cls, device, {"m": mapped})
    safe_resume(path, model, optimizer)
    assert optimizer.state[model[0]]["m"] is mapped
    assert_same(mapped, torch.ones(2, 3))


def test_a_live_buffer_that_two_entries_use_is_not_filled(path):
    plain_save(path, *keeper(Keeper, "cpu", saved := {"m": torch.ones(2, 3), "v": torch.full((2, 3), 2.0)}))
    zeros = torch.zeros(2, 3).share_memory_()
    model, optimizer = keeper(Keeper, "cpu", {"m": zeros, "v": zeros})
    safe_resume(path, model, optimizer)
    assert_same(optimizer.state[model[0]], saved)


@pytest.mark.cuda
@keepers
@pytest.mark.parametrize("save", [plain_save, save_checkpoint])
@pytest.mark.parametrize("placement", ["now", "late"])
@pytest.mark.parametrize("other_device", ["cpu", "cuda"])
def test_offloaded_state_stays_on_the_host(path, cls, save, placement, other_device):
    entry = {"m": torch.ones(2, 3), "v": torch.ones(2, 3, device=other_device)}
    save(path, *keeper(cls, "cuda", entry))
    model, optimizer = keeper(cls, "cuda", {})
    assert "on the CPU" in safe_resume(path, model, optimizer, placement=placement).notes[0]
    assert_same(optimizer.state[model[0]], entry)


@pytest.mark.cuda
@keepers
def test_tensors_of_no_one_parameter_return_to_the_gpu(path, cls):
    first, second = keeper(cls, "cuda", {"m": torch.ones(2, 3, device="cuda")}), keeper(cls, "cuda", {})
    first[1].param_groups[0]["total"] = torch.ones(1, device="cuda")
    first[1].state["k"] = torch.ones(1, device="cuda")
    plain_save(path, *first)
    safe_resume(path, *second)
    assert second[1].param_groups[0]["total"].is_cuda
    assert second[1].state["k"].is_cuda


class Wrapper:
    """Adopts one saved tensor, and copies from another."""

    def __init__(self, device):
        self.inner = trained(device)[1]
        self.param_groups = self.inner.param_groups
        self.adopted, self.copied = torch.rand(2, device=device), torch.rand(2, device=device)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "adopted": self.adopted, "copied": self.copied}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.adopted = state["adopted"]
        self.copied.copy_(state["copied"])
        self.copied_from = state["copied"].device.type


def test_a_wrapper_gets_host_tensors_and_those_that_it_keeps_are_placed(path, device):
    first, second = Wrapper(device), Wrapper(device)
    first.adopted += 1
    first.copied += 1
    save_checkpoint(path, optimizer=first)
    safe_resume(path, optimizer=second)
    assert_same(first, second)
    assert second.copied_from == "cpu"


def test_state_follows_the_devices_in_a_file_from_a_gpu(path, monkeypatch):
    """The meta device stands for the GPU here. This checks the choice of device, and nothing about CUDA."""
    model, optimizer = keeper(Keeper, "cpu", {"offloaded": (offloaded := torch.ones(2, 3)), "v": torch.ones(2, 3)})
    with monkeypatch.context() as patch:
        patch.setattr(
            torch.serialization,
            "location_tag",
            lambda storage: "cpu" if storage.data_ptr() == offloaded.data_ptr() else "cuda:0",
        )
        plain_save(path, model, optimizer)
    model, optimizer = keeper(Keeper, "meta", {})
    safe_resume(path, optimizer=optimizer)
    devices = {key: value.device.type for key, value in optimizer.state[model[0]].items()}
    assert devices == {"offloaded": "cpu", "v": "meta"}


@pytest.mark.parametrize("look", ["state_dict", "values"])
def test_late_state_has_the_dtype_of_the_call(path, device, look):
    first, (model, optimizer) = trained(device), untrained(device)
    plain_save(path, *first)
    safe_resume(path, model, optimizer, placement="late")
    model.half()
    optimizer.state_dict() if look == "state_dict" else optimizer.state.values()
    model.float()
    assert_same(list(optimizer.state.values()), list(first[1].state.values()))


@pytest.mark.cuda
def test_late_state_goes_to_the_gpu_while_the_model_is_parked_on_the_cpu(path):
    first, (model, optimizer) = trained("cuda"), untrained("cuda")
    plain_save(path, *first)
    safe_resume(path, model, optimizer)
    model.cpu()
    assert_same(list(optimizer.state.values()), list(first[1].state.values()))


def test_a_step_does_not_search_all_pending_state_for_each_group(path, monkeypatch):
    def build():
        model = net()
        return model, torch.optim.AdamW([{"params": [param]} for param in model.parameters()])

    first, second = build(), build()
    train(*first)
    save_checkpoint(path, *first)
    expected = train(*first)
    safe_resume(path, *second, placement="late")
    monkeypatch.delattr(PendingState, "_pending")
    assert train(*second) == expected
