"""What a search of the script's variables reaches, and what it does when there is too much."""

import functools
import gc
import itertools
import sys
import types
import weakref

import pytest
import torch

from checkpoint_doctor.base.collector import collector_paused
from checkpoint_doctor.probe import budgets
from checkpoint_doctor.probe.memory.census import CensusTaker, find_holdings
from checkpoint_doctor.probe.memory.cpu_meter import StorageCounter
from checkpoint_doctor.probe.memory.garbage import find_garbage
from checkpoint_doctor.probe.memory.ledger_labels import ledger_table
from checkpoint_doctor.probe.objects import search
from checkpoint_doctor.probe.objects.checkpoints import LoadedFile, holders
from checkpoint_doctor.probe.objects.graph import Graphs
from checkpoint_doctor.probe.objects.storages import StorageTable, known_storages
from checkpoint_doctor.probe.objects.training import Training
from checkpoint_doctor.recording.events import Place

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """It stands still unless the test replaces `thread_time`. Searches start from the test's `variables` alone."""
    stand_in = types.SimpleNamespace(thread_time=lambda: 0.0)
    monkeypatch.setattr(search, "time", stand_in)
    return stand_in


@pytest.fixture
def variables(monkeypatch, clock):
    table = {}
    monkeypatch.setattr(
        search, "roots", lambda _: [search.Slot(value, name, "variable") for name, value in table.items()]
    )
    monkeypatch.setattr(search, "_iterators", list)
    return table


def held_bytes():
    found = find_holdings(Graphs(), StorageTable())
    return {item.slot.name: item.row(CPU).bytes for item in found.held.values()}, found.search_complete


def cached(tensor):
    cache = functools.cache(lambda make: make())
    pending = [tensor]
    cache(pending.pop)
    return cache


@pytest.mark.parametrize(
    "hold", [lambda tensor: iter([tensor]), lambda tensor: itertools.cycle([tensor]), cached, lambda tensor: {tensor}]
)
def test_a_container_that_is_written_in_c(variables, hold):
    variables["holder"] = hold(torch.ones(10))
    assert held_bytes() == ({"holder": 40}, True)


def test_an_iterator_that_only_a_loop_holds(clock, monkeypatch):
    monkeypatch.setattr(budgets, "LISTED_BLOCKS", sys.maxsize)
    # What other tests have left in this process could use up the search's budget.
    monkeypatch.setattr(search, "roots", lambda _: [])
    for step, _ in zip(range(4), itertools.cycle(map(torch.ones, [10] * 9)), strict=False):
        if step == 3:
            sizes, _ = held_bytes()
    assert sizes["itertools.cycle"] >= 3 * 40


@pytest.mark.parametrize(("keep", "viewed"), [(lambda row: row, 40), (torch.clone, None)])
def test_views_of_a_large_base_are_told_from_copies(variables, keep, viewed):
    variables["rows"] = [keep(torch.ones(100, 10)[0])]
    (held,) = find_holdings(Graphs(), StorageTable()).held.values()
    assert held.row(CPU).viewed_bytes == viewed


def test_an_object_that_took_a_loaded_ones_id_is_no_holder(variables):
    file, kept = LoadedFile(1, Place()), {"weight": torch.ones(10)}
    file.add(kept)
    variables["trainer"] = types.SimpleNamespace(kept=kept)
    file.containers[id(variables["trainer"])] = list
    assert [holder.name for holder in holders(file, file.alive())] == ["trainer.kept"]


def test_a_data_set_is_passed_over_and_a_leak_beside_it_is_found(variables):
    variables["data"] = [{"path": "a.jpg", "ids": [number]} for number in range(50_000)]
    variables["trainer"] = types.SimpleNamespace(log=types.SimpleNamespace(kept=[torch.ones(10)]))
    visited = []
    list(search.Search(lambda value: visited.append(None)))
    assert len(visited) < 1_000
    assert held_bytes() == ({"trainer.log.kept": 40}, False)


def test_a_long_list_of_tensors_is_sized_from_a_sample(variables):
    variables["kept"] = [torch.empty(4) for _ in range(20_000)]
    assert held_bytes() == ({"kept": 20_000 * 16}, False)


def test_when_time_runs_out_the_small_holders_have_been_found(variables, clock):
    variables["data"] = [[torch.empty(1)] for _ in range(5_000)]
    variables["log"] = {"train": {"kept": [torch.ones(10)]}}
    clock.thread_time = functools.partial(next, itertools.count(0, 0.02))
    sizes, is_complete = held_bytes()
    assert sizes["log"] == 40
    assert not is_complete


def test_a_slow_listing_of_the_heap_hides_no_holder(variables, clock, monkeypatch):
    def slow_listing():
        clock.thread_time = lambda: 0.3
        return []

    monkeypatch.setattr(search, "_iterators", slow_listing)
    variables["settings"] = [[[]] * 100 for _ in range(10)]
    variables["log"] = {"train": {"kept": [torch.ones(1) for _ in range(500)]}}
    assert held_bytes() == ({"log": 2_000}, True)


def test_the_searches_of_one_pause_share_their_time(clock):
    now = 0.0
    clock.thread_time = lambda: now
    with search.PAUSE:
        for _ in range(5):
            now = search.PAUSE.deadline(0.25)
    assert now < 0.6
    assert search.PAUSE.deadline(0.25) == now + 0.25


def test_a_search_for_garbage_keeps_no_tensor_alive():
    with collector_paused():
        tensor = torch.ones(10)
        alive = weakref.ref(tensor)
        find_garbage(1, Graphs(), set(), CPU)
        del tensor
        assert alive() is None


class KeepsItsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.output = value * 2
        return ctx.output


def test_a_cycle_through_a_custom_functions_ctx():
    with collector_paused():
        gc.collect()
        KeepsItsOutput.apply(torch.ones(10, requires_grad=True))
        garbage, _ = find_garbage(1, Graphs(), set(), CPU)
    assert garbage.description.startswith("`ctx.output` of `KeepsItsOutput`")


def with_attribute(tensor):
    holder = torch.zeros(1)
    holder.history = tensor
    return holder


@pytest.mark.parametrize(
    ("hold", "is_searched"),
    [
        (lambda tensor: tensor, False),
        (lambda tensor: types.SimpleNamespace(projection=tensor), True),
        (with_attribute, True),
        (lambda tensor: (tensor * torch.ones(1, requires_grad=True)).sum(), True),
    ],
)
def test_an_optimizers_state_is_passed_over_only_if_it_leads_nowhere(variables, hold, is_searched):
    weight, training = torch.nn.Parameter(torch.ones(1)), Training()
    optimizer = variables["optimizer"] = torch.optim.SGD([weight])
    optimizer.state[weight] = {"step": 1, "kept": hold(torch.ones(100))}
    training.add(optimizer)
    taker = CensusTaker(Graphs(), StorageCounter(), training)
    census, _ = taker.take(1, known_storages(training), CPU, everywhere=False, in_loops=False)
    assert bool(training.plain_states()) != is_searched
    assert any(holder.bytes >= 400 for holder in census.holders.values()) == is_searched


def test_none_of_an_objects_own_code_runs(variables):
    calls = []

    def spy(name):
        return lambda *_: calls.append(name)

    overrides = {name: spy(name) for name in ("__getattribute__", "__len__", "__iter__", "__getitem__", "items")}
    overrides |= {name: property(spy(name)) for name in ("__class__", "__dict__")}
    proxy, table = type("Proxy", (), overrides)(), type("Table", (dict,), overrides)(kept=torch.ones(10))
    object.__setattr__(proxy, "table", table)
    variables["proxy"] = proxy
    file = LoadedFile(1, Place())
    file.add(proxy)
    assert held_bytes() == ({"proxy": 40}, True)
    assert len(file.storages) == 1
    assert calls == []


@pytest.mark.parametrize(
    ("name", "second_bytes", "category"), [("model_ema", 400, "other_tensors"), ("backbone", 0, "parameters")]
)
def test_the_split_and_the_ledger_agree_on_a_frozen_child(variables, name, second_bytes, category):
    head, frozen = torch.nn.Linear(10, 10, bias=False), torch.nn.Linear(10, 10, bias=False).requires_grad_(False)
    model = variables["model"] = torch.nn.ModuleDict({"head": head, name: frozen})
    optimizer, training = torch.optim.SGD(head.parameters()), Training()
    training.add(model)
    training.add(optimizer)
    split = known_storages(training).split(CPU)
    assert (split["parameters"], split["other_models"]) == (800 - second_bytes, second_bytes)
    labels = {label.holder: label.category for _, label in ledger_table(training, [], Graphs()).labelled()}
    assert labels == {"model": "parameters", f"model.{name}": category}


def test_a_data_set_is_not_charged_to_the_graphs_that_saved_its_batches(variables):
    data, weight = variables.setdefault("data", torch.ones(100, 10)), torch.ones(10, requires_grad=True)
    variables["losses"] = [(batch * weight).sum() for batch in data[:3]]
    assert held_bytes() == ({"data": 4_000, "losses": 12}, True)


def test_a_ledger_does_not_call_a_module_that_was_only_loaded_parameters(variables):
    training = Training()
    training.add(variables.setdefault("source", torch.nn.Linear(10, 10)))
    labels = {label.holder: label.category for _, label in ledger_table(training, [], Graphs()).labelled()}
    assert labels == {"source": "other_tensors"}
