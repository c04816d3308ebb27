"""Following a resume reads only what has changed."""

import random

import pytest
import torch

from checkpoint_doctor.probe.objects.search import VARIABLE, Slot
from checkpoint_doctor.probe.state import snapshot, values
from checkpoint_doctor.probe.state.changes import ChangeLog
from checkpoint_doctor.probe.state.roles import public_attributes, reads_its_count


@pytest.fixture
def script(monkeypatch):
    """The script's variables, and a function that gives the holders that changed and how many weights it read."""
    model = torch.nn.Sequential(*(torch.nn.Linear(80, 80, bias=False) for _ in range(4)))
    variables = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    monkeypatch.setattr(snapshot, "roots", lambda **_: [Slot(item, name, VARIABLE) for name, item in variables.items()])
    shapes, digest, log = [], values.digest, ChangeLog()
    monkeypatch.setattr(values, "digest", lambda tensor: shapes.append(tensor.shape) or digest(tensor))

    def look():
        shapes.clear()
        return [holder.name for holder in log.look() or () if holder.values], shapes.count((80, 80))

    assert look()[1] == 4
    return variables, look


def test_a_setting_or_a_loaded_file_costs_no_reading_of_weights(script):
    variables, look = script
    assert look() == ([], 0)
    variables["optimizer"].param_groups[0]["lr"] = 0.5
    variables["saved"] = {"weight": torch.ones(80, 80)}
    assert look() == (["saved", "optimizer"], 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.detach()[3, 5].add_(1),
        lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    ],
    ids=["through .data", "one element", "other memory"],
)
def test_only_the_tensor_that_was_written_to_is_read_again(script, write):
    variables, look = script
    write(variables["model"][2])
    assert look() == (["model"], 1)


def test_a_flag_of_a_module_or_a_parameter_is_a_change(script):
    variables, look = script
    for change in (variables["model"][1].eval, lambda: variables["model"][1].requires_grad_(False)):
        change()
        assert look() == (["model"], 0)


def test_a_property_gives_a_public_name_only_if_it_does_nothing_else():
    class Inner:
        _items = None
        items = property(lambda self: self._items)

    class Outer:
        items = property(lambda self: self._inner.items)
        computed = property(lambda self: pytest.fail("a property was run"))

    outer = Outer()
    outer._inner = Inner()
    outer._inner._items = ["an optimizer"]
    assert public_attributes(outer) == {"items": ["an optimizer"]}


def test_which_schedulers_read_their_count():
    schedulers = torch.optim.lr_scheduler
    assert not reads_its_count(schedulers.ExponentialLR)
    names = ("StepLR", "LambdaLR", "MultiplicativeLR", "CosineAnnealingLR", "SequentialLR", "OneCycleLR", "ConstantLR")
    assert all(reads_its_count(getattr(schedulers, name)) for name in names)


def test_an_imported_module_takes_no_generators_name(script):
    script[0]["random"] = random
    names = snapshot.StateSnapshot(values.Describer(for_watch=False), set()).holders
    assert [name for name in names if name.startswith("random")] == ["random"]
