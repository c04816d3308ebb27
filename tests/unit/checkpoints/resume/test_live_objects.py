"""No placeholder reaches a live object: a value is rebuilt from a class that the object holds, or refused."""

import argparse
import collections
import dataclasses
import enum
import functools

import pytest
import torch
from support import assert_same, net, plain_save, train, trained, untrained
from torch import nn
from torch.optim import lr_scheduler

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
savers = pytest.mark.parametrize("save", [plain_save, save_checkpoint])
calls = []


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


@dataclasses.dataclass
class Progress:
    phase: Phase
    seen: int

    def __post_init__(self):
        calls.append("post_init")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int


class Outer:
    class Inner(enum.Enum):
        A = 1
        B = 2


Pair = collections.namedtuple("Pair", "low high")


class Plain:
    def __init__(self, count):
        self.count = count

    def __eq__(self, other):
        return type(self) is type(other) and self.count == other.count


class WithSetState(Plain):
    def __setstate__(self, state):
        calls.append("setstate")


class WithFinalizer(Plain):
    def __del__(self):
        pass


class MadeByCall(Plain):
    def __init__(self, count):
        calls.append("init")
        self.count = count

    def __reduce__(self):
        return MadeByCall, (self.count,)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class WithExtraState(nn.Linear):
    def __init__(self, value):
        super().__init__(2, 2)
        self.value = value

    def get_extra_state(self):
        return {"value": self.value}

    def set_extra_state(self, state):
        self.value = state["value"]


class Callable:
    def __init__(self, value):
        self.value = value

    def __call__(self, step):
        return 1.0


def sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)


def in_group(value):
    optimizer = sgd()
    optimizer.param_groups[0]["value"] = value
    return optimizer, lambda: optimizer.param_groups[0]["value"]


def in_state(value):
    optimizer = torch.optim.Optimizer([param := nn.Parameter(torch.ones(1))], {})
    optimizer.state[param]["value"] = value
    return optimizer, lambda: optimizer.state[param]["value"]


def in_extra_state(value):
    model = nn.Sequential(WithExtraState(value))
    return model, lambda: model[0].value


def in_schedulers_callable(value):
    optimizer, function = sgd(), Callable(value)
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.LambdaLR(optimizer, function)]
    return lr_scheduler.SequentialLR(optimizer, inner, [2]), lambda: function.value


def in_other_object(value):
    holder = Holder(value)
    return holder, lambda: holder.value


places = pytest.mark.parametrize("place", [in_group, in_state, in_extra_state, in_schedulers_callable, in_other_object])
# What the live object holds, and what the file does.
VALUES = {
    "enum": (Phase.WARM, Phase.MAIN),
    "flag": (Parts.HEAD, Parts.HEAD | Parts.BODY),
    "nested class": (Outer.Inner.A, Outer.Inner.B),
    "dataclass": (Progress(Phase.WARM, 0), Progress(Phase.MAIN, 7)),
    "frozen dataclass": (Frozen(1), Frozen(2)),
    "named tuple": (Pair(0, 1), Pair(2, 3)),
    "inside a namespace": (argparse.Namespace(phase=Phase.WARM), argparse.Namespace(phase=Phase.MAIN)),
    "as a key": ({Phase.WARM: 1}, {Phase.MAIN: 2}),
}
WRITERS = {
    "protocol 2": lambda path, live: torch.save({"it": live.state_dict()}, path),
    "protocol 5": lambda path, live: torch.save({"it": live.state_dict()}, path, pickle_protocol=5),
    "own": lambda path, live: save_checkpoint(path, others={"it": live}),
}


@places
@pytest.mark.parametrize("writer", WRITERS)
def test_a_value_of_a_class_that_the_object_holds_is_restored(path, place, writer):
    for ours, theirs in VALUES.values():
        WRITERS[writer](path, place(theirs)[0])
        live, value = place(ours)
        calls.clear()
        safe_resume(path, others={"it": live}, rng=False)
        assert value() == theirs
        assert type(value()) is type(theirs)
        assert calls == []


@places
def test_so_is_a_plain_object(path, place):
    WRITERS["protocol 2"](path, place(Plain(2))[0])
    live, value = place(Plain(1))
    safe_resume(path, others={"it": live})
    assert value() == Plain(2)


@places
@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        (None, Phase.MAIN, "Phase"),
        (None, argparse.Namespace(inner=collections.deque([Plain(2)])), "Plain"),
        (None, print, "print"),
        (WithSetState(1), WithSetState(2), "WithSetState"),
        (WithFinalizer(1), WithFinalizer(2), "WithFinalizer"),
        (MadeByCall(1), MadeByCall(2), "MadeByCall"),
    ],
)
def test_any_other_is_refused_before_anything_changes(path, place, ours, theirs, named):
    torch.save({"model": net().state_dict(), "it": place(theirs)[0].state_dict()}, path)
    model, (live, value) = net(seed=1), place(ours)
    calls.clear()
    with pytest.raises(CheckpointError, match=rf"{named}.*add_safe_globals.*Nothing was changed"):
        safe_resume(path, model, model_key="model", others={"it": live}, placement="late")
    assert value() is ours
    assert calls == []
    assert_same(model, net(seed=1))


def test_a_refusal_names_every_class_to_allow(path):
    torch.save({"it": {"value": [Plain(Frozen(1)), Pair(1, 2)]}}, path)
    with pytest.raises(CheckpointError, match=r"holds \w+.Plain.*also names \w+.Frozen, \w+.Pair"):
        safe_resume(path, others={"it": Holder(None)})


def test_a_namespace_that_contains_itself_is_refused(path):
    namespace = argparse.Namespace()
    namespace.itself = namespace
    torch.save({"it": {"value": namespace}}, path)
    with pytest.raises(CheckpointError, match="contains itself"):
        safe_resume(path, others={"it": Holder(None)})


def test_a_configuration_that_equals_the_live_one_needs_no_rebuilding(path):
    omegaconf = pytest.importorskip("omegaconf")

    def build(betas, resume):
        config = omegaconf.OmegaConf.create({"betas": betas, "resume": resume})
        optimizer = sgd()
        optimizer.param_groups[0]["betas"] = config.betas
        return optimizer

    torch.save(build([0.9, 0.95], None).state_dict(), path)
    same = build([0.9, 0.95], "last.pt")
    safe_resume(path, optimizer=same)
    assert list(same.param_groups[0]["betas"]) == [0.9, 0.95]
    with pytest.raises(CheckpointError, match="ListConfig"):
        safe_resume(path, optimizer=build([0.9, 0.5], None))


def test_a_setting_that_is_kept_need_not_be_rebuilt(path):
    torch.save(in_group(WithSetState(2))[0].state_dict(), path)
    optimizer, value = in_group(WithSetState(1))
    safe_resume(path, optimizer=optimizer, keep=["value"])
    assert value().count == 1


@pytest.mark.parametrize("function", [abs, functools.partial(round, ndigits=2)])
def test_the_same_function_stays_without_a_word(path, function):
    torch.save({"it": {"value": function}}, path)
    holder = Holder(function)
    assert safe_resume(path, others={"it": holder}).notes == []
    assert holder.value is function


@pytest.mark.parametrize("saved", [abs, functools.partial(round, ndigits=3), Plain(1)])
def test_another_function_stays_with_a_warning(path, saved):
    torch.save({"it": {"value": saved}}, path)
    holder = Holder(function := functools.partial(round, ndigits=2))
    with pytest.warns(UserWarning, match="keeps its own it.value, which differs"):
        safe_resume(path, others={"it": holder})
    assert holder.value is function


@savers
@pytest.mark.parametrize("placement", ["now", "late"])
def test_lazy_modules(path, device, save, placement):
    def build():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).to(device)
        return model, torch.optim.AdamW(model.parameters())

    first, second = build(), build()
    first[0](torch.ones(5, 6, device=device))
    train(*first)
    save(path, *first)
    assert safe_resume(path, *second, placement=placement).placement == placement
    for run in (first, second):
        torch.manual_seed(0)
        train(*run)
    assert_same(first[0], second[0])
    assert_same(first[1], second[1])


def test_a_list_of_one_key_names_one_optimizer(path):
    first, second = trained(), untrained()
    plain_save(path, *first, other=untrained()[1].state_dict())
    safe_resume(path, *second, optimizer_key=["optimizer"])
    assert_same(first[1], second[1])
    with pytest.raises(CheckpointError, match="2 keys for 1 object"):
        safe_resume(path, *second, optimizer_key=["optimizer", "other"])


@savers
def test_weights_that_torchao_quantized(path, save):
    quantization = pytest.importorskip("torchao.quantization")

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(32, 32))
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model

    first, second = build(0), build(1)
    save(path, first, sgd())
    safe_resume(path, second)
    assert torch.equal(first(torch.ones(1, 32)), second(torch.ones(1, 32)))
