"""repair, judged by what torch.load(weights_only=True) makes of its copy."""

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib
import pickle
import random

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from support import assert_same, codes, finding, flip_byte, plain_save, rezip, train, trained, untrained

from checkpoint_doctor import (
    DamagedError,
    UnreadableError,
    inspect_checkpoint,
    repair_checkpoint,
    safe_resume,
    save_checkpoint,
)


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "mended.pt"


def load(path):
    return torch.load(path, weights_only=True)


def names(items):
    return [item.name for item in items]


def cut_inside(path, tensor):
    raw = path.read_bytes()
    path.write_bytes(raw[: raw.index(tensor.detach().numpy().tobytes()) + 1])


def one_layer():
    """It has under ten storages, so every release of torch writes them in one order."""
    model = torch.nn.Linear(6, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    return model, optimizer


def test_a_cut_file_keeps_its_model_and_small_values_but_not_half_an_optimizer(path, copy):
    model, optimizer = one_layer()
    plain_save(path, model, optimizer, epoch=3, config={"lr": 0.1})
    cut_inside(path, optimizer.state[model.bias]["exp_avg"])
    before, found = path.read_bytes(), inspect_checkpoint(path)
    assert [(section.key, section.whole) for section in found.sections] == [("model", True), ("optimizer", False)]
    assert "Whole: model. Not whole: optimizer." in finding(found, "truncated")["message"]
    assert "ckpt-doctor repair" in finding(found, "truncated")["fix"]
    assert found.forecast == []
    result = repair_checkpoint(path, copy)
    assert_same(load(copy), {"model": model.state_dict(), "epoch": 3, "config": {"lr": 0.1}})
    assert load(copy)["model"]._metadata == model.state_dict()._metadata
    assert names(result.dropped) == ["optimizer"]
    assert "start a new optimizer" in result.dropped[0].reason
    assert path.read_bytes() == before


def test_a_file_with_nothing_whole_is_refused(path, copy):
    model, optimizer = one_layer()
    plain_save(path, model, optimizer)
    cut_inside(path, model.bias)
    assert "repair" not in finding(inspect_checkpoint(path), "truncated")["fix"]
    with pytest.raises(DamagedError, match="none of its weights or optimizers is whole"):
        repair_checkpoint(path, copy)
    assert list(path.parent.iterdir()) == [path]


def test_a_second_optimizer_does_not_take_the_place_of_a_damaged_first(path, copy):
    (model, first), (_, second) = trained(), trained(seed=1)
    torch.save({"state_dict": model.state_dict(), "optimizer_states": [first.state_dict(), second.state_dict()]}, path)
    flip_byte(path, first.state[model[0].weight]["exp_avg"])
    assert names(repair_checkpoint(path, copy).dropped) == ["optimizer_states.0"]
    assert_same(load(copy)["optimizer_states"], [None, second.state_dict()])


def test_safe_resume_reads_what_is_left_of_our_own_file(path, copy):
    model, optimizer = trained()
    save_checkpoint(path, model, optimizer, extras={"args": argparse.Namespace(lr=0.1)})
    flip_byte(path, optimizer.state[model[0].weight]["exp_avg"])
    repair_checkpoint(path, copy)
    fresh, _ = untrained()
    assert safe_resume(copy, fresh).extras == {"args": argparse.Namespace(lr=0.1)}
    assert_same(fresh, model)


def _writers():
    def legacy(state, path):
        torch.save(state, path, _use_new_zipfile_serialization=False)

    def ours(state, path):
        save_checkpoint(path, extras=state)

    # The formats with no checksums can only be cut: nothing in them could show other damage.
    return {"zip": (torch.save, True), "ours": (ours, True), "legacy": (legacy, False)}


def _damaged(raw, chance, may_change):
    raw = bytearray(raw)
    for harm in (
        chance.sample(["cut", "flip", "hole", "zeros to the end"], chance.randint(1, 2)) if may_change else ["cut"]
    ):
        at = chance.randrange(len(raw))
        if harm == "cut":
            del raw[at + 1 :]
        elif harm == "flip":
            raw[at] ^= 1 << chance.randrange(8)
        else:
            end = len(raw) if harm == "zeros to the end" else min(len(raw), at + chance.randint(1, 600))
            raw[at:end] = bytes(end - at)
    return raw


@pytest.mark.parametrize("kind", _writers())
def test_every_section_that_comes_out_of_random_damage_is_the_original(path, copy, kind):
    write, may_change = _writers()[kind]
    model, optimizer = trained(width=32)
    ema = {key: value.clone() + 1 for key, value in model.state_dict().items()} | {"empty": torch.empty(0)}
    state = {"net": model.state_dict(), "ema": ema, "adam": optimizer.state_dict(), "epoch": 3}
    write(state, path)
    raw, chance, outcomes = path.read_bytes(), random.Random(0), collections.Counter()
    for _ in range(100):
        path.write_bytes(_damaged(raw, chance, may_change))
        try:
            result = repair_checkpoint(path, copy)
        except (DamagedError, UnreadableError):
            outcomes["refused"] += 1
            assert not copy.exists()
            continue
        saved = load(copy)
        lost = {key for key in state if key not in saved}
        assert lost == set(names(result.dropped)) & set(state)
        assert_same({key: saved[key] for key in state.keys() - lost}, {key: state[key] for key in state.keys() - lost})
        outcomes["partly" if lost else "whole"] += 1
        copy.unlink()
    assert outcomes["refused"]
    # The legacy format orders storages by their addresses, so a cut takes from every section.
    assert outcomes["partly"] > 10 or kind == "legacy"


def test_tensors_from_a_gpu_load_on_the_cpu(path, copy):
    model, optimizer = trained()
    plain_save(path, model, optimizer)
    rezip(
        path, change=lambda name, data: data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1") if ".pkl" in name else data
    )
    assert "ckpt-doctor repair" in finding(inspect_checkpoint(path), "saved-on-gpu")["fix"]
    assert names(repair_checkpoint(path, copy).changed) == ["model", "optimizer"]
    assert_same(load(copy), {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert inspect_checkpoint(copy).devices.keys() == {"cpu"}


def test_oversized_storages_are_trimmed_and_views_still_share(path, copy):
    base, wide = torch.randn(100_000), torch.randn(300, 300)
    state = {"a": base[50:150], "tied": base[50:150], "b": base[100:200], "far": base[-4:], "column": wide[:, 7]}
    torch.save(state, path)
    assert names(repair_checkpoint(path, copy).changed) == ["a", "column"]
    saved = load(copy)
    assert_same(saved, state)
    assert inspect_checkpoint(copy).storage_bytes == 4 * (150 + 4 + 300)
    assert saved["tied"].data_ptr() == saved["a"].data_ptr() == saved["b"].data_ptr() - 4 * 50


def test_stale_copies_and_orphans_go(path, copy):
    model, optimizer = trained()
    earlier = pickle.loads(pickle.dumps(optimizer.state_dict()))
    train(model, optimizer)
    state = optimizer.state_dict()
    with_orphan = {**state, "state": {**state["state"], 99: {"exp_avg": torch.ones(9)}}}
    earlier["state"][99] = {"exp_avg": torch.ones(9)}
    scheduler = {"last_epoch": 1, "base_lrs": [0.1], "optimizer": untrained()[1], "scale_fn": abs}
    torch.save({"model": model.state_dict(), "old": earlier, "optimizer": with_orphan, "scheduler": scheduler}, path)
    assert {"duplicate-state", "orphan-state"} <= codes(inspect_checkpoint(path))
    result = repair_checkpoint(path, copy)
    assert names(result.dropped) == ["old", "optimizer.state", "scheduler.optimizer", "scheduler.scale_fn"]
    expected = {"model": model.state_dict(), "optimizer": state, "scheduler": {"last_epoch": 1, "base_lrs": [0.1]}}
    assert_same(load(copy), expected)
    assert result.findings == []


def test_a_stale_copy_stays_where_the_latest_is_lost(path, copy):
    model, optimizer = trained()
    earlier = pickle.loads(pickle.dumps(optimizer.state_dict()))
    train(model, optimizer)
    plain_save(path, model, optimizer, old=earlier)
    flip_byte(path, optimizer.state[model[0].weight]["exp_avg"])
    repair_checkpoint(path, copy)
    assert_same(load(copy), {"model": model.state_dict(), "old": earlier})


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    depth: int
    mode: Mode


Pair = collections.namedtuple("Pair", "a b")
PLAIN_FORMS = {
    "namespace": (argparse.Namespace(lr=0.1, out=pathlib.PosixPath("/a/b")), {"lr": 0.1, "out": "/a/b"}),
    "scalars": (
        [np.float32(0.5), np.int64(3), np.bool_(True), np.str_("a"), np.complex64(1j)],
        [0.5, 3, True, "a", 1j],
    ),
    "array": (np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)), torch.arange(6).short().view(2, 3)),
    "text array": (np.array(["a", "bc"]), ["a", "bc"]),
    "object array": (np.array([1, None], dtype=object), [1, None]),
    "dataclass": (Config(2, Mode.FAST), {"depth": 2, "mode": "fast"}),
    "named tuple": (Pair(1, 2), (1, 2)),
    "defaultdict": (collections.defaultdict(list, a=[1]), {"a": [1]}),
    "deque": (collections.deque([1, 2], maxlen=3), [1, 2]),
    "omegaconf": (OmegaConf.create({"a": [1, {"b": None}], "c": "x"}), {"a": [1, {"b": None}], "c": "x"}),
    "time": ([datetime.date(2020, 1, 2), datetime.timedelta(minutes=1)], ["2020-01-02", 60.0]),
    "class": ({torch.nn.ReLU: range(2)}, {"torch.nn.modules.activation.ReLU": [0, 1]}),
    "version": (torch.__version__, str(torch.__version__)),
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", PLAIN_FORMS)
def test_a_pickled_value_gets_its_plain_form(path, copy, kind, protocol):
    if kind == "scalars" and torch.__version__ < "2.6":
        pytest.skip("an older weights_only refuses complex numbers")
    pickled, plain = PLAIN_FORMS[kind]
    torch.save({"weight": torch.ones(2), "value": pickled}, path, pickle_protocol=protocol)
    result = repair_checkpoint(path, copy)
    assert_same(load(copy)["value"], plain)
    assert any(item.noticed for item in result.changed) == (kind not in ("scalars", "version"))
    assert result.dropped == []


@pytest.mark.skipif(torch.__version__ < "2.6", reason="an older weights_only reads less")
def test_what_weights_only_reads_stays_as_it_is(path, copy):
    shared = [1]
    values = [shared, shared, (2**70, -(2**31) - 1, -1), "é\udc80", None, float("inf"), torch.Size([2]), torch.half]
    values += [torch.device("cuda", 1), collections.Counter(a=2), {(1, 2): {}}, b"\xff", bytearray(b"a"), {1}, 1j]
    torch.save(values, path)
    result = repair_checkpoint(path, copy)
    saved = load(copy)
    assert [(type(value), value) for value in saved] == [(type(value), value) for value in values]
    assert saved[0] is saved[1]
    assert "nothing to mend" in result.verdict


def test_numpys_random_state_can_still_be_set(path, copy):
    generator = np.random.RandomState(5)
    torch.save({"weight": torch.ones(2), "rng": generator.get_state()}, path)
    repair_checkpoint(path, copy)
    again = np.random.RandomState()
    again.set_state(load(copy)["rng"])
    assert again.rand() == generator.rand()


def test_pickled_objects_become_their_state_dicts(path, copy):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    with open(path, "wb") as file:
        torch.save({"model": model, "optimizer": optimizer, "scheduler": scheduler}, file)
    repair_checkpoint(path, copy)
    saved = load(copy)
    for key, live in (("model", model), ("optimizer", optimizer), ("scheduler", scheduler)):
        assert_same(saved[key], live.state_dict())


class Trap:
    def __init__(self, target):
        self.target = target

    def __reduce__(self):
        return open, (str(self.target), "w")


def test_no_code_runs_and_none_is_copied(path, copy, tmp_path):
    torch.save({"weight": torch.ones(2), "trap": Trap(tmp_path / "ran")}, path)
    assert names(repair_checkpoint(path, copy).dropped) == ["trap"]
    assert load(copy).keys() == {"weight"}
    assert not (tmp_path / "ran").exists()


def test_what_no_copy_can_cure_is_still_reported(path, copy):
    torch.save({"a.weight": torch.tensor([float("nan")])}, path)
    result = repair_checkpoint(path, copy)
    assert codes(result) == {"non-finite"}
    assert "non-finite" in result.verdict


def test_a_folder_whose_optimizer_file_is_empty(tmp_path, copy):
    folder = tmp_path / "checkpoint-5"
    folder.mkdir()
    save_file({"a.weight": torch.ones(2)}, folder / "model.safetensors")
    (folder / "optimizer.pt").touch()
    assert names(repair_checkpoint(folder, copy).dropped) == ["optimizer"]
    assert_same(load(copy), {"model": {"a.weight": torch.ones(2)}})


def test_inspect_says_what_an_exact_resume_lacks(path):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    plain_save(path, model, optimizer)
    assert inspect_checkpoint(path).lacks == ["scheduler", "rng"]
    plain_save(path, model, optimizer, lr_schedule={"done": 3}, state=torch.get_rng_state())
    assert inspect_checkpoint(path).lacks == []
    save_checkpoint(path, model, optimizer, scheduler=scheduler)
    assert inspect_checkpoint(path).lacks == []
    assert inspect_checkpoint(path).forecast
    torch.save(model.state_dict(), path)
    assert inspect_checkpoint(path).forecast == []
