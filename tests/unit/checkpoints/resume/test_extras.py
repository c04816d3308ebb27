"""The file's other entries come back as themselves, and none of its code runs."""

import argparse
import collections
import dataclasses
import datetime
import os
import random
import types
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from support import MIB, SAMPLES, assert_same, flip_byte, net, plain_save, trained, untrained

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint

VALUES = {
    "namespace": argparse.Namespace(lr=0.1, out=Path("runs/é 1"), nested=types.SimpleNamespace(a=[1])),
    "windows": PureWindowsPath("C:/data"),
    "score": np.float32(0.25),
    "double": np.float64(0.1),
    "flag": np.bool_(True),
    "empty": [np.str_(""), np.bytes_(b"")],
    "containers": [{1, 2}, frozenset("a"), (1, (2,)), b"\x00\xff", b"", bytearray(b"x"), range(3), 1 + 2j, 2**80],
    "history": collections.deque([1, 2], maxlen=5),
    "counts": collections.Counter("aab"),
    "lists": collections.defaultdict(list, a=[1]),
    "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda", 1)],
    "when": [datetime.datetime(2026, 1, 2, 3, 4), datetime.date(2026, 1, 2), datetime.timedelta(seconds=5)],
    "by_path": {Path("a"): 1},
    "ordered_by_path": collections.OrderedDict({PurePosixPath("a"): 1}),
    "counted_by_path": collections.Counter([Path("a")]),
    "version": torch.__version__,
    "long": {2**3000: [-(2**3000), 2**2039 - 1, 2**2039, -(2**2039), -(2**2039) - 1]},
    "lookalike": {"__checkpoint_doctor__": "set", "value": [1]},
}
SAVERS = {
    "own": lambda path, extras: save_checkpoint(path, net(), extras=extras),
    **{
        f"protocol {number}": lambda path, extras, number=number: torch.save(
            {"model": net().state_dict(), **extras}, path, pickle_protocol=number
        )
        for number in (2, 5)
    },
}


def assert_same_array(restored, expected):
    assert (restored.dtype, restored.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(restored, expected)


@pytest.mark.parametrize("saver", SAVERS)
def test_values_come_back_as_themselves(path, saver):
    arrays = [np.arange(6.0).reshape(2, 3), np.asfortranarray(np.eye(2, 3, dtype=">i2")), np.array(["ab"]), np.zeros(0)]
    SAVERS[saver](path, {**VALUES, "arrays": arrays})
    extras = safe_resume(path).extras
    for array, restored in zip(arrays, extras.pop("arrays"), strict=True):
        assert_same_array(restored, array)
        assert restored.flags.writeable
    assert extras == VALUES
    assert [type(value) for value in extras.values()] == [type(value) for value in VALUES.values()]
    assert extras["history"].maxlen == 5
    assert extras["lists"].default_factory is list


def test_plain_torch_load_opens_every_saved_value(path):
    save_checkpoint(path, extras=VALUES)
    assert set(VALUES) <= set(torch.load(path, weights_only=True))


def test_the_encoded_values_of_format_version_1_open():
    extras = safe_resume(SAMPLES / "values-v1.pt").extras
    assert_same_array(extras.pop("array"), np.eye(2, 3))
    expected = {**VALUES, "version": type(torch.__version__)("2.13.0+cpu")}
    assert extras == expected
    assert list(map(type, extras.values())) == list(map(type, expected.values()))


DTYPES = st.one_of(
    numpy_st.boolean_dtypes(),
    numpy_st.integer_dtypes(),
    numpy_st.floating_dtypes(),
    numpy_st.complex_number_dtypes(),
    numpy_st.byte_string_dtypes(),
    numpy_st.unicode_string_dtypes(endianness="="),
)
KEYS = st.one_of(
    st.none(),
    st.integers(),
    st.text(),
    st.binary(),
    st.dates(),
    st.datetimes().map(lambda when: when.replace(fold=0)),
    st.timedeltas(),
    st.text().map(Path),
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    numpy_st.arrays(DTYPES, numpy_st.array_shapes(min_dims=0, min_side=0, max_side=2)),
    numpy_st.arrays(DTYPES, ()).map(lambda array: array[()]),
)


def containers(inner):
    mappings = st.dictionaries(KEYS | st.tuples(KEYS), inner, max_size=3)
    return st.one_of(
        *(st.lists(inner, max_size=3).map(cls) for cls in (list, tuple, collections.deque)),
        *(mappings.map(cls) for cls in (dict, collections.OrderedDict)),
        st.lists(KEYS, max_size=3).map(collections.Counter),
        st.sets(KEYS, max_size=1),
        inner.map(lambda value: argparse.Namespace(value=value)),
    )


@settings(max_examples=200)
@given(st.recursive(LEAVES, containers, max_leaves=6))
def test_whatever_is_saved_comes_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.pt"
    save_checkpoint(path, extras={"value": value})
    assert "value" in torch.load(path, weights_only=True)
    # Unlike ==, repr tells the classes apart and takes NaN for NaN.
    assert repr(safe_resume(path).extras["value"]) == repr(value)


def test_small_tensors_are_on_the_cpu_and_large_ones_are_skipped(path, device):
    best = torch.tensor(0.5, device=device)
    plain_save(path, *trained(device), best=best, stats={"mean": torch.ones(3)}, replay=torch.zeros(MIB))
    resumed = safe_resume(path)
    assert_same(resumed.extras, {"best": best.cpu(), "stats": {"mean": torch.ones(3)}})
    assert resumed.skipped == ["model", "optimizer", "replay"]


def test_extras_alone_reads_no_weights(path):
    model = net()
    save_checkpoint(path, model, extras={"config": {"width": 8}, "large": torch.ones(MIB)})
    flip_byte(path, model[0].weight)
    assert_same(safe_resume(path).extras, {"config": {"width": 8}, "large": torch.ones(MIB)})


class Hostile:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@dataclasses.dataclass
class Config:
    width: int
    scale: torch.Tensor


def test_other_classes_stay_inert(path, tmp_path):
    plain_save(path, *trained(), payload=Hostile(tmp_path / "ran"), objects=np.array([Hostile(tmp_path / "ran")]))
    extras = safe_resume(path, *untrained()).extras
    assert repr(extras["payload"]) == "<inert posix.mkdir>"
    assert not (tmp_path / "ran").exists()


def test_a_class_that_the_caller_allowed(path):
    torch.save({"config": Config(3, torch.ones(1))}, path)
    assert safe_resume(path).extras["config"].state["width"] == 3
    before = list(torch.serialization.get_safe_globals())
    torch.serialization.add_safe_globals([Config])
    try:
        assert safe_resume(path).extras["config"] == Config(3, torch.ones(1))
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def test_an_object_is_never_given_inert_state(path):
    class Holder:
        def load_state_dict(self, state):
            raise AssertionError

    torch.save({"holder": {"config": Config(3, torch.ones(1))}}, path)
    with pytest.raises(CheckpointError, match=r"Config.*add_safe_globals"):
        safe_resume(path, others={"holder": Holder()})


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("nested", [False, True])
def test_rng_state_in_other_peoples_files(path, nested):
    model, optimizer = trained()
    states = {"py": random.getstate(), "numpy_state": np.random.get_state(), "torch_rng": torch.get_rng_state()}
    plain_save(
        path,
        model,
        optimizer,
        **({"rng": states} if nested else states),
        loader_generator=torch.Generator().get_state(),
    )
    expected = draws()
    assert not safe_resume(path, model).rng_restored
    assert not safe_resume(path, model, optimizer, rng=False).rng_restored
    assert draws() != expected
    extras = safe_resume(path, model, optimizer).extras
    assert draws() == expected
    np.testing.assert_array_equal((extras["rng"] if nested else extras)["numpy_state"][1], states["numpy_state"][1])


def test_a_scheduler_that_drags_its_optimizer_keeps_its_own(path):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    scheduler.step()
    plain_save(path, model, optimizer, scheduler=vars(scheduler))
    again = untrained()
    scheduler_again = torch.optim.lr_scheduler.StepLR(again[1], 3)
    safe_resume(path, *again, scheduler=scheduler_again)
    assert scheduler_again.optimizer is again[1]
    assert scheduler_again.last_epoch == 1
