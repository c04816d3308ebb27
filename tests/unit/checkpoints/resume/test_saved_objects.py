"""Extras and generators come back as they were: with their classes, autograd flags and shared memory."""

import collections
import dataclasses
import enum
import random
import sys
import types

import numpy as np
import pytest
import torch
from support import MIB, SAMPLES, assert_same, net, plain_save, trained, untrained
from torch import nn

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Settings:
    width: int
    mode: Mode


Span = collections.namedtuple("Span", "start end")


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda made: torch.rand(1, generator=made).item()),
    "numpy": (np.random.default_rng, lambda made: made.random()),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda made: made.random()),
    "random state": (np.random.RandomState, lambda made: made.randn()),
    "python": (random.Random, lambda made: made.random()),
}
OBJECTS = {"settings": Settings(8, Mode.FAST), "span": Span(1, 2)}
savers = pytest.mark.parametrize(
    "save", [lambda path, extras: torch.save(extras, path), lambda path, extras: save_checkpoint(path, extras=extras)]
)


def version_of(path):
    return torch.load(path, weights_only=True)["checkpoint_doctor"]["format_version"]


@savers
def test_autograd_flags(path, device, save):
    tagged = nn.Parameter(torch.ones(2, device=device))
    tagged.label = "not saved"
    extras = {
        "log_alpha": torch.ones(1, requires_grad=True, device=device),
        "tagged": tagged,
        "frozen": nn.Parameter(torch.ones(1), requires_grad=False),
        "plain": torch.ones(1),
    }
    save(path, {"epoch": 1, **extras})
    restored = safe_resume(path).extras
    for key, value in extras.items():
        assert type(restored[key]) is type(value)
        assert restored[key].requires_grad == value.requires_grad
        assert restored[key].is_leaf
        assert_same(restored[key], value, devices=False)


@savers
def test_shared_storage(path, save):
    base = torch.arange(8.0)
    save(path, {"epoch": 1, "base": base, "again": base, "parts": [base[2:].view(2, 3).T, base[1::2]]})
    extras = safe_resume(path).extras
    assert extras["again"] is extras["base"]
    extras["base"].neg_()
    assert_same(extras["parts"], [-base[2:].view(2, 3).T, -base[1::2]])


def test_two_small_slices_do_not_bring_a_large_storage(path):
    large = torch.arange(float(MIB))
    torch.save({"epoch": 1, "ends": [large[:2], large[-2:]]}, path)
    assert [part.untyped_storage().nbytes() for part in safe_resume(path).extras["ends"]] == [8, 8]


@pytest.mark.parametrize("key", OBJECTS)
def test_an_object_of_an_imported_class_comes_back_and_needs_version_2(path, key):
    save_checkpoint(path, extras={key: OBJECTS[key]})
    restored = safe_resume(path).extras[key]
    assert restored == OBJECTS[key]
    assert type(restored) is type(OBJECTS[key])
    assert version_of(path) == 2


def test_a_file_without_the_new_kinds_stays_version_1(path):
    save_checkpoint(path, *trained(), others={"noise": np.random.default_rng()}, extras={"seen": {1}})
    assert version_of(path) == 1


def test_a_class_that_is_not_imported_is_not_imported(path, tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    cls = dataclasses.make_dataclass("Config", ["width"])
    cls.__module__ = "unimported"
    save_checkpoint(path, extras={"config": cls(8)})
    resumed = safe_resume(path)
    assert resumed.extras["config"] == types.SimpleNamespace(width=8)
    assert "unimported.Config is a SimpleNamespace" in resumed.notes[0]


@pytest.mark.parametrize("named", ["subprocess.Popen", "argparse.ArgumentParser"])
def test_a_file_cannot_pass_another_class_off_as_a_dataclass(path, named):
    config = {"__checkpoint_doctor__": "dataclass", "value": [named, {"width": 8}]}
    torch.save({"checkpoint_doctor": {"format_version": 2, "sections": {}}, "config": config}, path)
    assert safe_resume(path).extras["config"] == types.SimpleNamespace(width=8)


def test_a_field_that_was_added_since_gets_its_default(path, monkeypatch):
    save_checkpoint(path, extras=OBJECTS)
    fields = ["width", "mode", ("tags", list, dataclasses.field(default_factory=list))]
    monkeypatch.setattr(sys.modules[__name__], "Settings", dataclasses.make_dataclass("Settings", fields))
    assert safe_resume(path).extras["settings"] == Settings(8, Mode.FAST, [])


def test_the_encoded_values_of_format_version_2_open():
    sample = SAMPLES / "values-v2.pt"
    assert version_of(sample) == 2
    before = list(torch.serialization.get_safe_globals())
    torch.serialization.add_safe_globals([Wrapped])
    try:
        resumed = safe_resume(sample)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
    extras = resumed.extras
    assert resumed.notes == []
    for key, (make, draw) in GENERATORS.items():
        assert draw(extras.pop(key)) == draw(make(5))
    assert extras.pop("wrapped").inner.tolist() == [0, 1, 2]
    assert extras == OBJECTS


@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_in_others(path, kind):
    make, draw = GENERATORS[kind]
    first, second = make(1), make(2)
    draw(first)
    save_checkpoint(path, others={"noise": first})
    safe_resume(path, others={"noise": second})
    assert draw(second) == draw(first)


@pytest.mark.cuda
def test_a_cuda_generator_in_others_and_extras(path):
    first, second = (torch.Generator("cuda").manual_seed(seed) for seed in (1, 2))
    torch.rand(1, device="cuda", generator=first)
    save_checkpoint(path, others={"noise": first}, extras={"copy": first})
    third = safe_resume(path, others={"noise": second}).extras["copy"]
    assert len({torch.rand(1, device="cuda", generator=made).item() for made in (first, second, third)}) == 1


def test_generator_states_that_a_script_saved(path):
    saved = {"data_rng": torch.Generator().manual_seed(1), "noise": np.random.default_rng(1)}
    live = {"data_rng": torch.Generator(), "noise": np.random.default_rng(2)}
    states = {"data_rng": saved["data_rng"].get_state(), "noise": saved["noise"].bit_generator.state}
    plain_save(path, *trained(), torch_rng=torch.get_rng_state(), **states)
    expected = torch.rand(1)
    safe_resume(path, *untrained(), others=live)
    assert torch.rand(1) == expected
    assert_same(live["data_rng"].get_state(), states["data_rng"])
    assert live["noise"].random() == saved["noise"].random()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 cannot pickle a generator")
@pytest.mark.parametrize("kind", ["torch", "python"])
def test_a_generator_that_was_pickled_whole(path, kind):
    make, draw = GENERATORS[kind]
    first, second = make(1), make(2)
    torch.save({"noise": first}, path)
    safe_resume(path, others={"noise": second})
    assert draw(second) == draw(first)


def test_another_kind_of_generator_is_refused_before_anything_changes(path):
    save_checkpoint(path, net(), others={"noise": GENERATORS["philox"][0](1)})
    model = net(seed=1)
    with pytest.raises(CheckpointError, match=r"not the state of a generator like noise.*Nothing was changed"):
        safe_resume(path, model, others={"noise": np.random.default_rng()})
    assert_same(model, net(seed=1))


class Scaled(torch.Tensor):
    """Holds its own data, unlike Wrapped."""


def scaled(*values, scale):
    tensor = torch.tensor(values).as_subclass(Scaled)
    tensor.scale = scale
    return tensor


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.fixture
def file_with_subclass(tmp_path):
    value = scaled(1.0, 2.0, scale=torch.tensor(4.0))
    weights = {key: tensor.as_subclass(Scaled) for key, tensor in net().state_dict().items()}
    torch.save({"model": weights, "holder": {"value": value}}, tmp_path / "last.pt")
    return tmp_path / "last.pt"


def test_a_tensor_keeps_a_class_that_the_object_holds(file_with_subclass):
    holder = Holder(scaled(0.0, 0.0, scale=None))
    safe_resume(file_with_subclass, net(), others={"holder": holder})
    assert type(holder.value) is Scaled
    assert holder.value.tolist() == [1.0, 2.0]
    assert holder.value.scale.item() == 4.0


def test_a_tensor_of_an_unknown_class_is_refused(file_with_subclass):
    with pytest.raises(CheckpointError, match=r"Scaled.*add_safe_globals"):
        safe_resume(file_with_subclass, net(), others={"holder": Holder(torch.zeros(2))})


def test_extras_say_that_a_tensor_lost_its_class(file_with_subclass):
    resumed = safe_resume(file_with_subclass, net())
    assert resumed.extras["holder"]["value"].tolist() == [1.0, 2.0]
    assert any("Scaled is a plain tensor" in note for note in resumed.notes)
