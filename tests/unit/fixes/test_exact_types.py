"""`type(t) is torch.Tensor` holds of a waiting tensor, and the name `type` means what it did everywhere else."""

import importlib
import pickle
import runpy
import sys
import typing

import pytest
import torch
from support import assert_same
from waiting_support import waiting_target, weights  # noqa: F401

from checkpoint_doctor import enable_safe_resume
from checkpoint_doctor.fixes.cure.exact_types import ExactTypes
from checkpoint_doctor.fixes.cure.tensor import is_waiting


@pytest.fixture
def load(waiting_target, path):  # noqa: F811
    torch.save(weights(waiting_target), path)
    with enable_safe_resume(quiet=True):
        yield lambda: torch.load(path, weights_only=True)["weight"]


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs and imports one."""

    def install(source):
        (folder / "some_library.py").write_text(f"import torch\nfrom torch import Tensor\n{source}\n")
        importlib.invalidate_caches()
        return importlib.import_module("some_library")

    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    yield install
    sys.modules.pop("some_library", None)


@pytest.mark.parametrize(
    "body",
    [
        "return type(t) is torch.Tensor",
        "return not type([t][0]) is not Tensor",
        "return Tensor is type(dict(a=t).get('a'))",
        "return type(t if t is not None else 0) is Tensor",
        "return type(None or t) is Tensor",
        "cls = type(t); return cls is Tensor",
        "alias = Tensor; return type(t) is alias",
        "return all(type(each) is type(torch.ones(1)) for each in [t])",
        "return issubclass(type(t), Tensor)",
        "return isinstance(torch.ones(1), type(t))",
    ],
)
def test_a_library_sees_a_plain_tensor_which_goes_on_waiting(load, library, body):
    loaded = load()
    asks = library(f"def asks(t): {body}").asks
    # Python rewrites code that has run a few times.
    assert all(asks(loaded) for _ in range(100))
    assert is_waiting(loaded)


@pytest.mark.parametrize("read", [lambda t: t.__class__, lambda t: getattr(t, "__class__", None)])
def test_the_class_attribute_is_plain_in_code_that_has_run_often(load, read):
    assert all(read(load()) is torch.Tensor for _ in range(70))


def test_a_library_that_was_imported_and_has_run_before_is_reached_and_then_left_as_it_was(library):
    module = library("def asks(value): return type(value) is Tensor")
    before, exact_types = dict(vars(module)), ExactTypes(Exception, torch.Tensor)
    assert not any(module.asks(Exception()) for _ in range(100))
    exact_types.start()
    try:
        assert module.asks(Exception())
    finally:
        exact_types.stop()
    assert not module.asks(Exception())
    assert before.items() >= vars(module).items()


def test_a_script_that_was_not_imported_is_reached(load, tmp_path):
    source = "import torch\nloaded = load()\nanswer = type(loaded) is torch.Tensor"
    (tmp_path / "train.py").write_text(source)
    notebook = {"__name__": "__main__", "load": load}
    exec(source, notebook)
    for namespace in (notebook, runpy.run_path(str(tmp_path / "train.py"), {"load": load})):
        assert is_waiting(namespace["loaded"])
        assert namespace["answer"]


def test_other_uses_of_the_name_get_the_builtin(load, library):
    loaded = load()
    module = library("""
def asks(t: "type[Tensor]"): return type(t) is Tensor
class Meta(type): pass
Made = type("Made", (), {})
def uses(): return [type, isinstance(int, type), type(int) is type, type.mro(int), [*map(type, [1])], id(type)]
""")
    assert module.asks(loaded)
    assert module.uses() == [type, True, True, [int, object], [int], id(type)]
    assert module.Meta.__bases__ == (type,)
    assert pickle.loads(pickle.dumps(module.Made)) is module.Made
    assert typing.get_type_hints(module.asks) == {"t": type[torch.Tensor]}
    assert not hasattr(module, "type")


def test_a_module_keeps_a_type_of_its_own(load, library):
    loaded = load()
    assert library("def type(t): return 7\ndef asks(t): return type(t) is Tensor or type(t)").asks(loaded) == 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("between", ["pass", "torch._dynamo.graph_break()"])
def test_such_a_library_can_be_compiled(load, library, between):
    loaded, expected = load(), load().clone() / 2
    halved = library(f"def halved(t):\n    {between}\n    return t / 2 if type(t) is Tensor else t").halved
    torch.compiler.reset()
    assert_same(torch.compile(halved, backend="eager", fullgraph=between == "pass")(loaded), expected)


def test_tensordict_takes_waiting_tensors_as_it_takes_plain_ones(load):
    tensordict = pytest.importorskip("tensordict")

    def use(tensor):
        batch = tensordict.TensorDict({"a": tensor}, [96])
        return list(batch.keys(leaves_only=True)), batch.entry_class("a") is torch.Tensor, (batch * 2)["a"]

    assert_same(use(load()), use(load().clone()))
