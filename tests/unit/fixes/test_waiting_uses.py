"""Whatever a script does with loaded tensors, it sees what it would see after plain torch.load."""

import contextlib
import copy
import ctypes
import io
import os
import pickle
import random
import threading
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from support import assert_same
from torch import nn
from waiting_support import target, waiting_target, weights  # noqa: F401

from checkpoint_doctor import enable_safe_resume
from checkpoint_doctor.fixes.cure.tensor import is_waiting
from checkpoint_doctor.probe.state.values import Describer
from checkpoint_doctor.probe.tensors import storages_in

pytestmark = pytest.mark.filterwarnings("ignore")


def checkpoint(device):
    torch.manual_seed(0)

    def new(*shape):
        return torch.randn(shape or (80, 64)).to(device)

    base, in_module = new(), new()
    module = nn.Linear(64, 80).to(device)
    module.register_buffer("shared", in_module)
    return {
        "tensors": OrderedDict(
            weight=new(),
            base=base,
            same=base,
            tied=base.detach(),
            rows=base[10:50],
            transposed=base.t(),
            expanded=base[0].expand(5, 64),
            half=new(200, 64).bfloat16(),
            whole=new().mul(9).long(),
            small=new(3, 4),
            scalar=new(1)[0],
            empty=new(0, 4),
            channels_last=new(8, 8, 9, 9).contiguous(memory_format=torch.channels_last),
            on_host=new().cpu(),
            needs_grad=new().requires_grad_(),
            parameter=nn.Parameter(new()),
            conjugate=torch.complex(new(), new()).conj(),
            also_in_module=in_module,
        ),
        "module": module,
        "sparse": new().relu().to_sparse(),
        "epoch": 3,
    }


def set_data(t, other):
    param = nn.Parameter(torch.zeros(1, device=other.device))
    param.data = t
    return param


def set_grad(t, other):
    param = nn.Parameter(torch.zeros(t.shape, dtype=t.dtype, device=t.device))
    param.grad = t
    return param.grad


def load_into_module(t, other, assign=False):
    module = nn.Module()
    module.weight = nn.Parameter(torch.zeros(t.shape, device=other.device))
    module.load_state_dict({"weight": t}, assign=assign)
    return module.weight


def save_again(t, other):
    buffer = io.BytesIO()
    torch.save([t, other], buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def in_inference_mode(t, other):
    with torch.inference_mode():
        return float(t.abs().sum())


def on_a_thread(t, other):
    results = []
    thread = threading.Thread(target=lambda: results.append(t * 2))
    thread.start()
    thread.join()
    return results


def write_through_address(t, other):
    if t.is_cpu and t.numel():
        ctypes.memset(t.data_ptr(), 0, 1)


def as_optimizer_state(t, other):
    param = nn.Parameter(torch.ones(t.shape, device=other.device))
    optimizer = torch.optim.SGD([param], lr=0.1, momentum=0.9)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"momentum_buffer": t}}})
    param.grad = torch.ones_like(param)
    return optimizer


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value * 2


class Marked(torch.Tensor):
    pass


USES = {
    "layout": lambda t, o: (t.shape, t.size(), t.stride(), t.dtype, t.dim(), t.numel(), t.is_contiguous()),
    "place": lambda t, o: (t.device, t.is_cuda, t.is_cpu, t.requires_grad, t.storage_offset()),
    "kind": lambda t, o: (
        isinstance(t, torch.Tensor),
        isinstance(t, nn.Parameter),
        torch.is_tensor(t),
        type(t).__name__,
    ),
    "class": lambda t, o: (type(t) == torch.Tensor, t.__class__, hasattr(t, "nothing"), vars(t).copy()),  # noqa: E721
    "exact class": lambda t, o: (type(t) is torch.Tensor, type(t) is type(o), issubclass(type(t), torch.Tensor)),
    "legacy class": lambda t, o: (isinstance(t, torch.cuda.FloatTensor), isinstance(o, torch.FloatTensor)),
    "text": lambda t, o: repr(t),
    "length": lambda t, o: len(t),
    "arithmetic": lambda t, o: (t + 1, 2 - t, t**2, -t),
    "with another": lambda t, o: t * o,
    "comparison": lambda t, o: t == o,
    "view": lambda t, o: t[1:],
    "detach": lambda t, o: t.detach(),
    "data": lambda t, o: t.data,
    "add in place": lambda t, o: t.add_(1),
    "set item": lambda t, o: t.__setitem__(0, 5),
    "out": lambda t, o: torch.neg(o, out=t) if t.shape == o.shape else None,
    "foreach": lambda t, o: torch._foreach_mul_([t], 2),
    "stack": lambda t, o: torch.stack([t, t]),
    "from a list": lambda t, o: torch.tensor([t, t]),
    "as tensor": lambda t, o: torch.as_tensor(t),
    "copy from": lambda t, o: torch.zeros(t.shape, dtype=torch.float64, device=o.device).copy_(t),
    "copy into": lambda t, o: t.copy_(o),
    "to": lambda t, o: t.to(o.device),
    "to host": lambda t, o: t.cpu(),
    "to cuda": lambda t, o: t.cuda(),
    "to dtype": lambda t, o: t.to(dtype=o.dtype, device=t.device, non_blocking=True),
    "to like": lambda t, o: t.to(o),
    "numpy": lambda t, o: t.cpu().numpy().fill(3),
    "address": write_through_address,
    "item": lambda t, o: t.item(),
    "share": lambda t, o: (t.is_shared(), t.share_memory_().is_shared()),
    "swap": lambda t, o: torch.utils.swap_tensors(t, torch.ones(2, device=t.device)),
    "class attribute": lambda t, o: type(t).norm(t.float()),
    "list": lambda t, o: t.tolist(),
    "storage": lambda t, o: (t.untyped_storage().nbytes(), t.untyped_storage().device),
    # Cloned, since a later "set own data" or "share" frees the memory under it, after a plain load too.
    "dlpack": lambda t, o: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).add_(1).clone(),
    "parameter": lambda t, o: nn.Parameter(t),
    "subclass": lambda t, o: torch.Tensor._make_subclass(nn.Parameter, t),
    "with a subclass": lambda t, o: torch.ones(1, device=t.device).as_subclass(Marked) + t,
    "set data": set_data,
    "set grad": set_grad,
    "set own data": lambda t, o: setattr(t, "data", torch.ones(2, dtype=t.dtype, device=t.device)),
    "load": load_into_module,
    "assign": lambda t, o: load_into_module(t, o, assign=True),
    "optimizer": as_optimizer_state,
    "gradient": lambda t, o: torch.autograd.grad(t.requires_grad_().sum(), t),
    "function": lambda t, o: Doubled.apply(t),
    "vmap": lambda t, o: torch.vmap(lambda x: x + t)(torch.ones(2, device=t.device)),
    "copy": lambda t, o: copy.copy(t),
    "deepcopy": lambda t, o: copy.deepcopy([t, o]),
    "pickle": lambda t, o: pickle.loads(pickle.dumps(t)),
    "save": save_again,
    "inference": in_inference_mode,
    "thread": on_a_thread,
}
SPOILERS = [
    lambda path: None,
    os.remove,
    lambda path: os.truncate(path, 0),
    lambda path: path.write_bytes(bytes(path.stat().st_size)),
]


def described(value, storages):
    """Plain data, with a number for each storage, so that equal descriptions mean equal aliasing."""
    if isinstance(value, torch.optim.Optimizer):
        with contextlib.suppress(RuntimeError):
            value.step()
        return described([*value.param_groups[0]["params"], *value.state.values()], storages)
    if isinstance(value, dict):
        return {key: described(item, storages) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item, storages) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    number = storages.setdefault((value.device, storage.data_ptr()), len(storages))
    data = value.detach().resolve_conj().cpu().flatten().clone(memory_format=torch.contiguous_format)
    layout = value.shape, value.stride(), value.dtype, value.device, value.requires_grad, value.is_inference()
    return type(value), layout, number, hash(data.view(torch.uint8).numpy().tobytes()) if data.numel() else None


def play(seed, path, device, uses):
    """Loads, and uses the tensors at random. Gives all that a script could see."""
    choice = random.Random(seed).choice
    torch.save(checkpoint(device), path)
    places = [None, device, torch.device(device), {"cpu": device}, "cpu", lambda storage, _: storage, lambda *_: None]
    options = {"map_location": choice(places), "weights_only": False}
    with open(path, "rb") as file:
        loaded = torch.load(choice([path, str(path), file]), **options)
    choice(SPOILERS)(path)
    tensors, results = list(loaded["tensors"].values()), []
    for name in uses:
        try:
            result = USES[name](choice(tensors), choice(tensors))
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, BufferError) as error:
            result = type(error)
        results.append((name, result))
        if isinstance(result, torch.Tensor):
            tensors.append(result)
    return described([results, tensors, loaded["module"].state_dict(), loaded["sparse"].to_dense()], {})


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_random_uses_see_what_plain_torch_load_gives(target, path, first_seed):  # noqa: F811
    uses = {seed: random.Random(seed).choices(list(USES), k=16) for seed in range(first_seed, first_seed + 20)}
    plain = {seed: play(seed, path, target, uses[seed]) for seed in uses}
    # Once, since it looks through every module that the suite has imported.
    with enable_safe_resume(quiet=True) as cure:
        for seed in uses:
            loads_before = len(cure.outcomes)
            assert play(seed, path, target, uses[seed]) == plain[seed], seed
            assert len(cure.outcomes) > loads_before, seed


@pytest.mark.parametrize("name", USES)
def test_each_use_can_be_the_first(waiting_target, path, name):  # noqa: F811
    def first_use():
        first, second = torch.load(path, weights_only=True).values()
        waited = is_waiting(first)
        try:
            result = USES[name](first, second)
        except (RuntimeError, AssertionError, ValueError) as error:
            result = type(error)
        return waited, described([result, first, second], {})

    torch.save(weights(waiting_target), path)
    _, plain = first_use()
    with enable_safe_resume(quiet=True):
        assert first_use() == (True, plain)


@pytest.mark.parametrize(
    "name", ["layout", "place", "kind", "exact class", "copy from", "to", "load", "save", "optimizer"]
)
def test_the_uses_of_a_resume_leave_a_tensor_waiting(waiting_target, path, name):  # noqa: F811
    torch.save(weights(waiting_target), path)
    with enable_safe_resume(quiet=True):
        first, second = torch.load(path, weights_only=True).values()
        USES[name](first, second)
    assert is_waiting(first)


@pytest.fixture
def waiting(waiting_target, path):  # noqa: F811
    """A waiting tensor, after the cure has been undone, and its values."""
    saved = weights(waiting_target)
    torch.save(saved, path)
    with enable_safe_resume(quiet=True):
        loaded = torch.load(path, weights_only=True)["weight"]
    assert is_waiting(loaded)
    return loaded, saved["weight"]


def test_the_probe_counts_no_storage_and_leaves_it_waiting(waiting):
    loaded, _ = waiting
    assert storages_in([loaded]) == {}
    assert is_waiting(loaded)


def test_a_use_in_the_same_line_as_isinstance_is_caught(waiting):
    loaded, saved = waiting
    param = nn.Parameter(torch.zeros_like(saved))
    param.data = loaded if isinstance(loaded, torch.Tensor) else None
    loaded.add_(1)
    assert_same(param.data, saved + 1)


@pytest.mark.parametrize("as_argument", [True, False])
def test_compiled_code_can_be_the_first_to_use_it(waiting, as_argument):
    loaded, saved = waiting
    torch.compiler.reset()
    if as_argument:
        result = torch.compile(lambda t: t * 2, backend="eager", fullgraph=True)(loaded)
    else:
        result = torch.compile(lambda x: loaded * x, backend="eager", fullgraph=True)(2)
    assert_same(result, saved * 2)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_a_tracer_can_be_the_first_to_use_it(waiting):
    loaded, saved = waiting
    with warnings.catch_warnings():
        traced = torch.jit.trace(lambda x: x + loaded, torch.zeros_like(saved), check_trace=False)
    assert_same(traced(saved), saved * 2)


def test_a_collective_called_from_cpp_gets_the_real_tensor(waiting):
    loaded, saved = waiting
    dist.init_process_group("nccl" if saved.is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        # Both are kept: gloo's thread would need the GIL to free them, while destroying the group holds it.
        sent = saved + 1
        work = dist.group.WORLD.allgather([[loaded]], [sent])
        work.wait()
    finally:
        dist.destroy_process_group()
    assert_same(loaded, saved + 1)


@pytest.mark.cuda
@pytest.mark.parametrize("waiting_target", ["cuda"], indirect=True)
def test_the_first_use_may_be_on_another_stream(waiting):
    loaded, saved = waiting
    with torch.cuda.stream(torch.cuda.Stream()):
        doubled = loaded * 2
    torch.cuda.synchronize()
    assert_same(doubled, saved * 2)


@pytest.mark.cuda
@pytest.mark.parametrize("waiting_target", ["cuda"], indirect=True)
@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("use", [torch.Tensor.copy_, torch.Tensor.add_])
def test_the_first_use_may_be_in_a_graphs_capture(waiting, use, mode):
    loaded, saved = waiting
    result, graph = torch.zeros_like(saved), torch.cuda.CUDAGraph()
    use(result, result)
    with torch.cuda.graph(graph, capture_error_mode=mode):
        use(result, loaded)
    assert_same(loaded, saved)
    loaded.mul_(2)
    graph.replay()
    assert_same(result, saved * 2)


@pytest.mark.cuda
@pytest.mark.parametrize("waiting_target", ["cuda"], indirect=True)
@pytest.mark.parametrize("map_location", [None, "cpu"])
def test_a_captured_step_can_be_the_first_to_use_the_state(waiting_target, path, map_location):  # noqa: F811
    def new():
        # Large enough that the allocator must ask the driver for more.
        param = nn.Parameter(torch.ones(2**23, device="cuda"))
        param.grad = torch.full_like(param, 0.5)
        return param, torch.optim.Adam([param], capturable=True)

    def go_on():
        (param, optimizer), graph = new(), torch.cuda.CUDAGraph()
        optimizer.load_state_dict(torch.load(path, map_location, weights_only=True))
        waited = is_waiting(optimizer.state[param]["exp_avg"])
        with torch.cuda.graph(graph):
            optimizer.step()
        for _ in range(3):
            graph.replay()
        return waited, [param, optimizer.state[param]]

    _, optimizer = new()
    optimizer.step()
    torch.save(optimizer.state_dict(), path)
    _, plain = go_on()
    with enable_safe_resume(quiet=True):
        assert_same(go_on(), (True, plain))


def test_its_storage_can_be_resized_where_torchs_can(device, path):
    def is_resizable():
        return torch.load(path, weights_only=True)["weight"].untyped_storage().resizable()

    torch.save({"weight": torch.ones(2**20, device=device)}, path)
    plain = is_resizable()
    with enable_safe_resume(quiet=True):
        assert is_resizable() == plain


def test_check_resume_compares_a_waiting_tensor_by_its_values(path, waiting_target):  # noqa: F811
    saved = weights(waiting_target)
    torch.save(saved, path)
    with enable_safe_resume(quiet=True):
        loaded = torch.load(path, weights_only=True)
    assert is_waiting(loaded["weight"])
    describer = Describer(for_watch=False)
    assert describer.describe(loaded["weight"], "attribute") == describer.describe(saved["weight"], "attribute")
