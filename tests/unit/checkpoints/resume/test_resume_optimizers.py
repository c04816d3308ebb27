"""Optimizer state: dtypes, matching, hooks and wrappers."""

import copy
from functools import partial

import pytest
import torch
from support import assert_same, net, plain_save, train, trained, untrained
from torch import nn

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint

pytestmark = pytest.mark.usefixtures("small_chunks")
has_names = pytest.mark.skipif(torch.__version__ < "2.6", reason="optimizers take names from torch 2.6")


def moment_dtypes(optimizer):
    return {entry["exp_avg"].dtype for entry in optimizer.state.values()}


def with_moments_as(optimizer, dtype):
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        entry.update({key: entry[key].to(dtype) for key in ("exp_avg", "exp_avg_sq")})
    return saved


@pytest.mark.filterwarnings("ignore:.*loses precision")
@pytest.mark.parametrize("placement", ["now", "late"])
@pytest.mark.parametrize(("params", "moments"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_stock_state_gets_the_parameters_dtype_and_the_cast_is_reported(path, device, params, moments, placement):
    saved = with_moments_as(trained(device)[1], getattr(torch, moments))
    torch.save(saved, path)
    model = net(device).to(getattr(torch, params))
    optimizer, by_torch, kept = (torch.optim.AdamW(model.parameters()) for _ in range(3))
    (cast,) = safe_resume(path, optimizer=optimizer, placement=placement).casts
    assert cast.section == "optimizer"
    assert cast.saved == moments
    assert cast.restored == params
    assert cast.count == 12
    by_torch.load_state_dict(saved)
    assert_same(list(by_torch.state.values()), list(optimizer.state.values()))
    assert safe_resume(path, optimizer=kept, state_dtype="saved", placement=placement).casts == []
    assert moment_dtypes(kept) == {getattr(torch, moments)}


class OwnState(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state.setdefault("exp_avg", torch.zeros_like(param, dtype=torch.float32)).lerp_(param.grad.float(), 0.1)
            state |= {
                "signs": (param.grad > 0).to(torch.uint8),
                "count": torch.tensor(1001, device=param.device),
                "mode": "text",
            }
            param.sub_(state["exp_avg"].to(param.dtype))
        return loss


class WithOverride(OwnState):
    def load_state_dict(self, state_dict):
        self.calls = getattr(self, "calls", 0) + 1
        super().load_state_dict(state_dict)


@pytest.mark.parametrize("cls", [OwnState, WithOverride])
def test_an_optimizer_with_its_own_dtypes_keeps_them(path, device, cls):
    first, second = ((model := net(device).bfloat16(), cls(model.parameters())) for _ in range(2))
    train(*first)
    save_checkpoint(path, *first)
    resumed = safe_resume(path, *second)
    assert resumed.casts == []
    assert resumed.placement == "now"
    assert getattr(second[1], "calls", 1) == 1
    assert_same(first[1], second[1])


def test_hooks_may_rewrite_the_state_and_see_it_loaded(path):
    model, optimizer = trained()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["params"].append(99)
    torch.save(saved, path)
    again, seen = torch.optim.AdamW(model.parameters()), []

    def drop_last(_, state):
        return {
            **state,
            "param_groups": [{**state["param_groups"][0], "params": state["param_groups"][0]["params"][:-1]}],
        }

    again.register_load_state_dict_pre_hook(drop_last)
    again.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    safe_resume(path, optimizer=again)
    assert seen == [6]
    assert_same(optimizer, again)


def two_layers(order, named):
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
    params = list(model.named_parameters())[::order]
    return model, torch.optim.Adam(params if named else [param for _, param in params])


@pytest.mark.parametrize("named", [pytest.param(True, marks=has_names), False])
def test_swapped_parameters_are_matched_by_name(path, named):
    (model, optimizer), (again, swapped) = two_layers(1, named), two_layers(-1, named)
    train(model, optimizer)
    (plain_save if named else save_checkpoint)(path, model, optimizer)
    safe_resume(path, again, swapped)
    assert_same(
        [optimizer.state[param] for param in model.parameters()], [swapped.state[param] for param in again.parameters()]
    )
    assert not named or swapped.param_groups[0]["param_names"] == ["1.weight", "0.weight"]


def test_swapped_parameters_without_names_are_refused_where_shapes_differ(path):
    plain_save(path, *trained())
    model = net(seed=1)
    with pytest.raises(CheckpointError, match=r"4.bias has shape \[3\] here, and its saved exp_avg has \[8, 6\]"):
        safe_resume(path, model, torch.optim.AdamW(list(model.parameters())[::-1]))
    assert_same(model, net(seed=1))


KINDS = [
    partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    *(getattr(torch.optim, name) for name in ("AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adadelta")),
    OwnState,
]


@pytest.mark.parametrize("saved_by", range(len(KINDS)))
def test_another_kind_of_optimizer_is_refused(path, saved_by):
    plain_save(path, *trained(make=KINDS[saved_by]))
    for make in KINDS[:saved_by] + KINDS[saved_by + 1 :]:
        with pytest.raises(CheckpointError, match=r"was saved by .* and this is .*Nothing was changed"):
            safe_resume(path, *untrained(make=make))


@has_names
def test_adamw_state_is_refused_by_adam(path):
    plain_save(path, *trained())
    with pytest.raises(CheckpointError, match="saved by AdamW, and this is Adam"):
        safe_resume(path, *untrained(make=torch.optim.Adam))


@pytest.mark.parametrize("placement", ["now", "late"])
def test_an_old_file_with_addresses_for_ids_and_integer_steps(path, placement):
    first, second = trained(make=torch.optim.Adam), untrained(make=torch.optim.Adam)
    saved = first[1].state_dict()
    state = {47163075480936 - 8 * number: {**entry, "step": 2} for number, entry in saved["state"].items()}
    group = {key: saved["param_groups"][0][key] for key in ("lr", "betas", "eps", "weight_decay")}
    torch.save(
        {"state": state, "param_groups": [{**group, "params": list(state)}]}, path, _use_new_zipfile_serialization=False
    )
    safe_resume(path, optimizer=second[1], placement=placement)
    assert_same(first[1], second[1])


def test_a_whole_pickled_optimizer(path):
    first, second = trained(), untrained()
    torch.save({"net": first[0], "opt": first[1]}, path)
    safe_resume(path, *second)
    assert_same(first[0], second[0])
    assert_same(first[1], second[1])


def test_an_unknown_wrapper_gets_its_own_load_state_dict(path):
    class Lookahead:
        def __init__(self, inner, count):
            self.inner, self.count = inner, count

        def state_dict(self):
            return {"inner": self.inner.state_dict(), "count": self.count}

        def load_state_dict(self, state):
            self.inner.load_state_dict(state["inner"])
            self.count = state["count"]

    first = Lookahead(trained()[1], 5)
    for save in (
        lambda: save_checkpoint(path, optimizer=first),
        lambda: torch.save({"opt": first.state_dict(), "epoch": 1}, path),
    ):
        save()
        second = Lookahead(untrained()[1], 0)
        safe_resume(path, optimizer=second)
        assert_same(first, second)


def wrap_with(framework, model, optimizer, device):
    if framework == "accelerate":
        from accelerate import Accelerator
        from accelerate.optimizer import AcceleratedOptimizer

        Accelerator()
        return model, AcceleratedOptimizer(optimizer, device_placement=False)
    if framework == "fabric":
        from lightning import Fabric

        return Fabric(accelerator=device, devices=1).setup(model, optimizer)
    from lightning.pytorch.core.optimizer import LightningOptimizer

    return model, LightningOptimizer(optimizer)


@pytest.mark.parametrize("framework", ["accelerate", "fabric", "lightning"])
def test_state_reaches_the_optimizer_inside_a_frameworks_wrapper(path, device, framework):
    first, second = trained(device), untrained(device)
    save_checkpoint(path, *first)
    expected = train(*first)
    assert safe_resume(path, *wrap_with(framework, *second, device), placement="late").placement == "late"
    assert train(*second) == expected


def test_bitsandbytes_8_bit_state(path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    first, second = (build(make=bitsandbytes.optim.Adam8bit, width=1024) for build in (trained, untrained))
    save_checkpoint(path, *first)
    expected = train(*first)
    safe_resume(path, *second)
    assert torch.uint8 in {entry["state1"].dtype for entry in second[1].state.values()}
    assert train(*second) == expected
