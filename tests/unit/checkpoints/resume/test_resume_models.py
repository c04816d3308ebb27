"""Weights: keys, dtypes, layouts, and the modules' own load code."""

import copy
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_model
from support import assert_same, net, trained
from torch import nn

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint

pytestmark = pytest.mark.usefixtures("small_chunks")


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


WRAPS = {
    "bare": lambda model: model,
    "parallel": Wrapper,
    "compiled": torch.compile,
    "both": lambda model: torch.compile(Wrapper(model)),
    "inside": lambda model: nn.Sequential(Wrapper(model[0]), torch.compile(model[1]), *model[2:]),
}


@pytest.mark.parametrize("saved_as", WRAPS)
@pytest.mark.parametrize("loaded_as", WRAPS)
def test_wrapper_prefixes_on_either_side(path, saved_as, loaded_as):
    model, again = trained()[0], net(seed=1)
    torch.save(WRAPS[saved_as](model).state_dict(), path)
    safe_resume(path, WRAPS[loaded_as](again))
    assert_same(model, again)


def test_a_child_that_is_really_called_module(path):
    def build():
        return nn.ModuleDict({"module": nn.ModuleDict({"a": nn.Linear(2, 2)}), "a": nn.Linear(2, 2)})

    model, again = build(), build()
    torch.save(Wrapper(model).state_dict(), path)
    safe_resume(path, again)
    assert_same(model, again)


def test_parameters_keep_their_identity_and_memory(path, device):
    save_checkpoint(path, trained(device)[0])
    again = net(device, seed=1)
    before = [(id(param), param.data_ptr()) for param in again.parameters()]
    graph = again(torch.ones(2, 6, device=device)).sum()
    safe_resume(path, again)
    assert before == [(id(param), param.data_ptr()) for param in again.parameters()]
    with pytest.raises(RuntimeError, match="inplace operation"):
        graph.backward()


def test_tied_weights_that_safetensors_left_out(path):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    model, again = build(), build()
    save_model(model, path)
    assert safe_resume(path, again).missing_keys == []
    assert_same(model, again)


def test_casts_and_layouts_match_load_state_dict(path, device):
    base = torch.randn(40, 30)
    saved = {
        "a.weight": base.t(),
        "b.weight": base[3:33, ::3].half(),
        "c.weight": base[0].expand(20, 30),
        "d.weight": base.double(),
    }
    torch.save(saved, path)
    again = nn.ModuleDict({key[0]: nn.Linear(*reversed(value.shape), bias=False) for key, value in saved.items()}).to(
        device
    )
    again["d"].weight.data = again["d"].weight.data.t().contiguous().t()
    expected = copy.deepcopy(again)
    expected.load_state_dict(saved)
    with pytest.warns(UserWarning, match="float64 to float32"):
        casts = safe_resume(path, again).casts
    assert_same(expected, again)
    assert {(cast.saved, cast.restored, cast.count) for cast in casts} == {
        ("float16", "float32", 1),
        ("float64", "float32", 1),
    }


def test_hooks_run_once_and_see_real_values(path):
    model, again = trained()[0], net(seed=1)
    save_checkpoint(path, model)
    seen = []

    def double(state, prefix, *_):
        seen.append("pre")
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2

    again[0]._register_load_state_dict_pre_hook(double)
    again.register_load_state_dict_post_hook(lambda module, _: seen.append(module[4].weight.clone()))
    safe_resume(path, again)
    assert_same(seen, ["pre", model[4].weight.detach()])
    assert_same(again[0].weight, model[0].weight * 2)


def test_a_hook_that_renames_keys(path):
    with pytest.warns(FutureWarning):
        old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)))
    torch.save(Wrapper(old).state_dict(), path)
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))
    safe_resume(path, new)
    assert_same(new[0].parametrizations.weight.original1, old[0].weight_v)


class Growing(nn.Module):
    _version = 7

    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.randn(size))
        self.inner = nn.Linear(2, 2)
        self.note = {"size": size, "sample": torch.randn(2)}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen_version = metadata.get("version")
        self.table = torch.empty_like(state[f"{prefix}table"])
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_an_override_that_resizes_with_metadata_and_extra_state(path):
    model, again = Growing(9), Growing(2)
    save_checkpoint(path, Wrapper(model))
    safe_resume(path, again)
    assert_same(model, again)
    assert again.seen_version == 7


def test_a_model_with_an_override_is_still_unchanged_after_a_refusal(path):
    state = Growing(9).state_dict()
    state["inner.weight"] = torch.zeros(3, 3)
    torch.save(state, path)
    again = Growing(2)
    before = copy.deepcopy(again.state_dict())
    with pytest.raises(CheckpointError, match=r"inner.weight has shape \[3, 3\].*Nothing was changed"):
        safe_resume(path, again)
    assert_same(before, again.state_dict())
    assert not hasattr(again, "seen_version")


def test_a_post_hook_that_excuses_a_key(path):
    state = net().state_dict()
    del state["4.bias"]
    torch.save(state, path)
    again = net(seed=1)
    again.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    safe_resume(path, again)
    assert_same(again[4].weight.detach(), state["4.weight"])


def test_an_override_of_load_state_dict(path):
    class Renaming(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict({key.removeprefix("old."): value for key, value in state.items()})

    saved = nn.ModuleDict({"old": nn.Linear(2, 2)})
    torch.save(saved.state_dict(), path)
    again = Renaming(2, 2)
    safe_resume(path, again)
    assert_same(saved["old"].weight, again.weight)


def test_old_batch_norm_without_a_batch_count(path):
    state = OrderedDict((key, value) for key, value in trained()[0].state_dict().items() if "num_batches" not in key)
    torch.save(state, path)
    again = net(seed=1)
    safe_resume(path, again)
    assert_same(again[1].running_mean, state["1.running_mean"])


def test_lazy_modules(path):
    model, again = nn.Linear(4, 3), nn.LazyLinear(3)
    save_checkpoint(path, model)
    safe_resume(path, again)
    assert_same(model, again)


def test_activation_checkpoint_wrappers(path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, again = trained()[0], net(seed=1)
    save_checkpoint(path, model)
    assert safe_resume(path, nn.Sequential(checkpoint_wrapper(again[0]), *again[1:])).notes == []
    assert_same(model, again)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model(path):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))

    model, again = build(), build()
    torch.save(model.state_dict(), path)
    safe_resume(path, again)
    assert_same(model(torch.ones(1, 4)), again(torch.ones(1, 4)))


class Unimportable(nn.Sequential):
    pass


def test_a_pickled_half_module_under_ema(path, monkeypatch):
    ema = Unimportable(*trained()[0]).half()
    torch.save({"model": None, "ema": ema, "epoch": -1}, path)
    monkeypatch.delitem(globals(), "Unimportable")
    again = net(seed=1)
    with pytest.raises(CheckpointError, match=r"'ema' \(ema\).*model_key="):
        safe_resume(path, again)
    assert safe_resume(path, again, model_key="ema").extras == {"model": None, "epoch": -1}
    assert_same(ema.float(), again)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot write TorchScript")
def test_a_torchscript_archive(path):
    model, again = trained()[0], net(seed=1)
    torch.jit.save(torch.jit.script(model), path)
    safe_resume(path, again)
    assert_same(model, again)


def test_one_part_of_a_larger_model(path):
    model, again = trained()[0], net(seed=1)
    torch.save({"state_dict": nn.ModuleDict({"net": model, "loss": nn.Linear(1, 1)}).state_dict()}, path)
    with pytest.raises(CheckpointError, match=r"model_key='state_dict.net'"):
        safe_resume(path, again)
    safe_resume(path, again, model_key="state_dict.net")
    assert_same(model, again)


def test_weights_among_other_entries(path):
    model, again = trained()[0], net(seed=1)
    state = model.state_dict()
    state["epoch"] = 3
    torch.save(state, path)
    assert safe_resume(path, again).extras == {"epoch": 3}
    assert_same(model, again)
