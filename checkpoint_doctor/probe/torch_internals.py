"""The private parts of torch that the probe calls. test_torch_internals.py fails when one changes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..checkpoints.live.torch_internals import local_part
from ..checkpoints.live.torch_internals import never_compile as never_compile
from ..checkpoints.live.torch_internals import on_compile as on_compile
from ..fixes.cure.cuda_internals import when_a_request_fails as when_a_request_fails
from ..fixes.cure.cuda_internals import when_cuda_starts as when_cuda_starts

# The allocator's statistics: nested dicts, with numbers at the bottom.
Counters = dict[str, Any]
# For what is replaced, or left out of torch's type stubs.
untyped: Any = torch


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's bytes. A compiler's fake tensor has none."""
    tensor = local_part(tensor)
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if type(tensor).__name__ == "FakeTensor":
        return []
    # A wrapper, such as a quantized weight, names the tensors inside it.
    if flatten := getattr(type(tensor), "__tensor_flatten__", None):
        inner = [getattr(tensor, name) for name in flatten(tensor)[0]]
        return [part for item in inner if isinstance(item, torch.Tensor) for part in dense_parts(item)]
    return [tensor]


def modules_in(roots: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The roots, and then all beneath them. Several times faster than `modules()`, which builds every name."""
    modules = list(roots)
    seen = set(map(id, modules))
    for module in modules:
        for _, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def parameters_and_buffers(roots: Iterable[torch.nn.Module]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Tied ones are repeated."""
    modules = modules_in(roots)
    parameters: list[torch.Tensor] = [
        tensor for module in modules for _, tensor in module._parameters.items() if tensor is not None
    ]
    buffers = [tensor for module in modules for _, tensor in module._buffers.items() if tensor is not None]
    return parameters, buffers


def worker_pids(loader_iterator: object) -> list[int]:
    attributes = vars(loader_iterator)
    return [] if attributes["_shutdown"] else [worker.pid for worker in attributes["_workers"]]


def dataset_of(loader_iterator: object) -> object:
    return vars(loader_iterator).get("_dataset")


def batches_of_workers(iterator: object) -> tuple[int, int] | None:
    """How many its workers have handed out, and how many more they were asked for. None where it has no workers."""
    counts = vars(iterator)
    return (counts["_rcvd_idx"], counts["_send_idx"] - counts["_rcvd_idx"]) if "_send_idx" in counts else None


def has_context(device: int) -> bool:
    return bool(untyped._C._cuda_hasPrimaryContext(device))


def allocation_snapshot() -> Any:
    return torch.cuda.memory._snapshot()


# Keeps a subclass's or a mode's __torch_function__ from seeing the probe's own calls.
plain_tensor_calls: Callable[[], contextlib.AbstractContextManager[object]] = torch._C.DisableTorchFunction


class AllocatorStats:
    """The CUDA allocator's counters. We reset their peaks for each phase, and the script must not notice."""

    def __init__(self) -> None:
        self._read, self._reset = torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats
        # For each device, the readings whose peaks we have reset and the script has not.
        self._hidden: dict[int, Counters] = {}
        # And the peaks that the script has reset and we have not.
        self._missed: dict[int, Counters] = {}
        # For each device, how often it had run out of memory before we began.
        self._earlier_failures: dict[int, int] = {}
        torch._C._cuda_memoryStats = lambda device: _with_peaks(self._read(device), self._hidden.get(device))
        torch._C._cuda_resetPeakMemoryStats = self._reset_for_script
        if hasattr(torch._C, "_accelerator_getDeviceStats"):
            read: Any = torch._C._accelerator_getDeviceStats
            vars(torch._C)["_accelerator_getDeviceStats"] = lambda device: _with_peaks(
                read(device), self._hidden.get(device)
            )
            vars(torch._C)["_accelerator_resetPeakStats"] = self._reset_for_script

    def _reset_for_script(self, device: int) -> None:
        self._missed[device] = _with_peaks(self._read(device), self._missed.get(device))
        self._hidden.pop(device, None)
        self._reset(device)

    def begin(self) -> None:
        """Leaves out what the process has done so far."""
        self._earlier_failures.clear()
        self._earlier_failures.update({gpu: self.take(gpu)["num_ooms"] for gpu in range(torch.cuda.device_count())})

    def read(self, device: int) -> Counters:
        return self._read(device)

    def take(self, device: int) -> Counters:
        """The counters, with the peaks since the last call."""
        stats = self._read(device)
        self._reset(device)
        self._hidden[device] = (
            _with_peaks(self._hidden[device], stats) if device in self._hidden else copy.deepcopy(stats)
        )
        stats["num_ooms"] -= self._earlier_failures.get(device, 0)
        return _with_peaks(stats, self._missed.pop(device, None))


# It stays in place, since only it has the peaks that the script may yet ask for.
allocator_stats = functools.cache(AllocatorStats)


def _with_peaks(stats: Counters, earlier: Counters | None) -> Counters:
    """Raises each peak in `stats` to the earlier one. It runs three times a step, so it makes few calls."""
    if earlier:
        pending = [(stats, earlier)]
        for counters, earlier_counters in pending:
            for key, value in counters.items():
                if type(value) is dict and (old := earlier_counters.get(key)):
                    if "peak" not in value:
                        pending.append((value, old))
                    elif old["peak"] > value["peak"]:
                        value["peak"] = old["peak"]
    return stats


class FreeDispatchKey:
    """A dispatch key that torch does not use, and that comes before autograd and autocast."""

    _NAME = "TESTING_ONLY_GenericMode"
    # These give a tensor a storage, or a larger one, though they return their argument.
    _ADOPTING = ("aten::set_", "aten::resize_", "aten::lift_fresh")

    def __init__(self) -> None:
        self._key = untyped._C._dispatch_key_parse(self._NAME)
        self.excluded = functools.partial(untyped._C._ExcludeDispatchKeyGuard, untyped._C.DispatchKeySet(self._key))
        # A registration lasts as long as its library.
        self._others, self._aten = (untyped._C._dispatch_library("IMPL", space, self._NAME) for space in ("_", "aten"))
        self._others.fallback_fallthrough()

    def register(self, kernel: Callable[..., object]) -> None:
        """For each operator that returns new tensors. The kernel is given the operator, and then its arguments."""
        # A composite operator calls others, which are seen.
        composite = untyped._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
        for full_name in set(untyped._C._dispatch_get_all_op_names()).difference(composite):
            name, _, overload = full_name.partition(".")
            # The names of dimensions do not survive the way through Python.
            if not name.startswith("aten::") or "name" in overload.lower():
                continue
            results = untyped._C._get_schema(name, overload).returns
            if name in self._ADOPTING or any(not item.alias_info and "Tensor" in str(item.type) for item in results):
                operator = untyped._C._get_operation_overload(name, overload)[0]
                self._aten.impl(full_name, self._NAME, functools.partial(kernel, operator), False)

    def switch(self, on: bool) -> None:
        """For this thread."""
        untyped._C._dispatch_tls_set_dispatch_key_included(self._key, on)


def around_compiled_calls(enter: Callable[[], Callable[[], None]]) -> None:
    """`enter` runs before each call of what is compiled from now on, and what it returns runs after."""
    context = untyped._dynamo.eval_frame.OptimizeContext
    original = context.__init__

    @functools.wraps(original)
    def init(self: Any, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        self.enter_exit_hooks.append(enter)

    context.__init__ = init


def oldest_node(nodes: Iterable[torch.autograd.graph.Node]) -> int | None:
    """Autograd numbers a thread's nodes as it makes them. Asking a custom Function's node can crash torch 2.4."""
    custom = torch.autograd.function.BackwardCFunction
    return min((node._sequence_nr() for node in nodes if not isinstance(node, custom)), default=None)


def shows_unpack_hooks() -> bool:
    return hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


@functools.cache
def _saved_names(node_class: type) -> list[tuple[str, str]]:
    raw = [name for name in dir(node_class) if name.startswith("_raw_saved_")]
    return [
        (name, "saved_tensors" if name == "_raw_saved_tensors" and hasattr(node_class, "saved_tensors") else name[4:])
        for name in raw
    ]


def saved_tensors(node: object, hooks_in_use: bool) -> Iterator[torch.Tensor | None]:
    """What an autograd node keeps for its backward pass. Unpacking through a hook is left alone: it could recompute."""
    node_class: type = type(node)
    for raw_name, name in _saved_names(node_class):
        try:
            raw = getattr(node, raw_name)
            if not any(
                getattr(item, "unpack_hook", hooks_in_use) for item in (raw if isinstance(raw, tuple) else [raw])
            ):
                saved = getattr(node, name)
                yield from saved if isinstance(saved, tuple) else [saved]
        except RuntimeError:
            continue
