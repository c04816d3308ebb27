"""A tensor that is bound for a GPU, and goes there when it is first used.

It starts as a host tensor with another class. Reading its shape, copying from it and saving it leave it waiting. Any
other use wakes it: its data moves to the device, and the same object becomes a plain torch.Tensor.

The class is on purpose no subclass of torch.Tensor. C++ code asks `isinstance` before it unpacks a tensor, and for a
class outside the hierarchy Python then asks the object for its `__class__`. That is the one place where `p.data = t`,
an extension or a collective can be caught, since none of them calls `__torch_function__`.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .call_sites import is_asking_isinstance, is_reading_class
from .containers import leaves
from .exact_types import ExactTypes

# The kinds of device for which a tensor waits.
DEVICE_TYPES = ("cuda",)

_STORAGE_KEY = "_waiting_storage"
# CU_STREAM_CAPTURE_MODE_RELAXED
_RELAXED_CAPTURE = 2
# These are the same on the host and on the device.
_LAYOUT_PROPERTIES = {"shape", "ndim", "dtype", "layout", "nbytes", "itemsize", "requires_grad", "grad_fn", "is_leaf"}
_LAYOUT_PROPERTIES |= {"is_sparse", "is_quantized", "is_meta", "is_nested"}
_LAYOUT_METHODS = {"size", "dim", "numel", "nelement", "stride", "storage_offset", "element_size", "is_contiguous"}
_LAYOUT_METHODS |= {"is_floating_point", "is_complex"}

_set_class = vars(object)["__class__"].__set__
_set_data = vars(torch._C.TensorBase)["data"].__set__
_lock = threading.RLock()
_all_storages: "weakref.WeakSet[WaitingStorage]" = weakref.WeakSet()


class WaitingStorage:
    """Bytes on the host that nothing else can change, and the device that they belong on."""

    def __init__(self, host: torch.UntypedStorage, device: torch.device) -> None:
        self.host, self.device = host, device
        self.placed: torch.UntypedStorage | None = None
        # Storages that go to the device at the same moment, in this order.
        self.together: list[weakref.ref[WaitingStorage]] = []
        _all_storages.add(self)

    def place(self) -> torch.UntypedStorage:
        if self.placed is None:
            for reference in self.together:
                if (other := reference()) is not None:
                    other._copy_to_device()
        return self._copy_to_device()

    def _copy_to_device(self) -> torch.UntypedStorage:
        if self.placed is None:
            with contextlib.ExitStack() as stack:
                if self.device.type == "cuda":
                    if _is_capturing():
                        stack.enter_context(_beside_capture())
                    # The memory belongs to the stream that allocates it, and the first use may be on any stream.
                    stack.enter_context(torch.cuda.device(self.device))
                    stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(self.device)))
                self.placed = as_bytes(self.host).to(self.device, copy=True).untyped_storage()
        return self.placed


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def _beside_capture() -> Iterator[None]:
    """Lets this thread allocate and copy on another stream while a graph is captured. That stays out of the graph."""
    if torch.version.hip:
        exchange = ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    else:
        exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_of(storage: torch.UntypedStorage, like: torch.Tensor, offset: int | torch.SymInt) -> torch.Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, offset, like.shape, like.stride())


def waiting_device(location: str) -> torch.device | None:
    """The device that torch would load to, if tensors can wait for it. It makes no context there."""
    kind = location.partition(":")[0]
    if kind not in DEVICE_TYPES:
        return None
    if kind != "cuda":
        return torch.device(kind)
    try:
        return torch.device(kind, torch.serialization.validate_cuda_device(location))
    except (RuntimeError, ValueError, AssertionError):
        # Torch raises its own error when it gets to that storage.
        return None


def make_wait(tensor: torch.Tensor, storage: WaitingStorage) -> torch.Tensor:
    """Turns a plain tensor on `storage.host` into one that waits."""
    _exact_types.start()
    vars(tensor)[_STORAGE_KEY] = storage
    _set_class(tensor, WaitingTensor)
    return tensor


def is_waiting(value: object) -> bool:
    return type(value) is WaitingTensor


def storage_of(tensor: torch.Tensor) -> WaitingStorage | None:
    """None for a tensor that does not wait."""
    try:
        storage: WaitingStorage = object.__getattribute__(tensor, _STORAGE_KEY)
    except AttributeError:
        return None
    return storage


def host_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """A waiting tensor's values, to read only.

    None once its storage is on the device, where it may have changed. None too for a graph, which will read it later.
    """
    with _lock:
        storage = storage_of(tensor)
        if storage is None or storage.placed is not None or _is_capturing():
            return None
        with _unobserved():
            return view_of(storage.host, tensor, tensor.storage_offset())


def move_host_bytes(tensor: torch.Tensor, host: torch.UntypedStorage) -> None:
    """Gives a waiting tensor, alone on its storage, another copy of the same bytes."""
    with _lock, _unobserved(), torch.inference_mode(torch._C.TensorBase.is_inference(tensor)):
        if (storage := storage_of(tensor)) is not None:
            storage.host = host
            _set_data(tensor, view_of(host, tensor, tensor.storage_offset()))


def wake(tensor: torch.Tensor) -> None:
    with _lock:
        if (storage := storage_of(tensor)) is None:
            return
        # An evaluation loop may be the first to look, and training cannot use an inference tensor.
        with _unobserved(), torch.inference_mode(torch._C.TensorBase.is_inference(tensor)), torch.no_grad():
            _set_data(tensor, view_of(storage.place(), tensor, tensor.storage_offset()))
        _set_class(tensor, torch.Tensor)
        del vars(tensor)[_STORAGE_KEY]


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The first use may be under a tracer or a fake mode, and the load was not."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableFuncTorch():
        set_tracing_state = vars(torch._C)["_set_tracing_state"]
        tracing = torch._C._get_tracing_state()
        set_tracing_state(None)
        try:
            yield
        finally:
            set_tracing_state(tracing)


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A move that changes nothing leaves it waiting. A move to another device does not pass through its own."""
    storage, host = storage_of(tensor), host_view(tensor)
    if storage is not None and host is not None and _is_plain_move(args, kwargs):
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if dtype in (None, host.dtype) and device in (None, storage.device):
            return tensor
        if dtype in (None, host.dtype) and device.type in ("cpu", "cuda"):
            return host.to(device, copy=True)
    wake(tensor)
    moved: torch.Tensor = tensor.to(*args, **kwargs)
    return moved


def _is_plain_move(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    known = (str, int, torch.device, torch.dtype, type(None))
    is_known = all(type(value) in known for value in args) and set(kwargs) <= {"device", "dtype", "non_blocking"}
    return is_known and len(args) <= 2


def _cuda(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = args[0] if args else kwargs.get("device")
    if len(args) <= 1 and set(kwargs) <= {"device", "non_blocking"}:
        if device is None:
            return _to(tensor, "cuda")
        if type(device) is int or str(device).startswith("cuda"):
            return _to(tensor, device)
    wake(tensor)
    return tensor.cuda(*args, **kwargs)


def _cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return _to(tensor, "cpu", **kwargs)


def _item(tensor: torch.Tensor) -> object:
    """Scripts print the step that they resume from, which would otherwise place the state of its whole group."""
    host = host_view(tensor)
    if host is not None:
        return host.item()
    wake(tensor)
    return tensor.item()


def _reduce_ex(tensor: torch.Tensor, protocol: int) -> object:
    """Some scripts save before their first step. torch.save can write the host bytes, under the device's name."""
    storage, host = storage_of(tensor), host_view(tensor)
    if storage is None or host is None or sys._getframe(1).f_globals is not vars(torch.serialization):
        wake(tensor)
        return tensor.__reduce_ex__(protocol)
    vars(storage.host)["_waits_for"] = str(storage.device)
    return host.__reduce_ex__(protocol)


def _location_tag(storage: object) -> str | None:
    return getattr(storage, "_waits_for", None)


def _layout_method(tensor: torch.Tensor, name: str, *args: object, **kwargs: object) -> object:
    with torch._C.DisableTorchFunction():
        return getattr(torch.Tensor, name)(tensor, *args, **kwargs)


_METHODS: dict[str, Callable[..., object]] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "item": _item,
    "__reduce_ex__": _reduce_ex,
}


class _OutsideHierarchy(type(torch.Tensor)):  # type: ignore[misc]
    """Takes torch.Tensor out of a class's bases, once torch has checked that it is there."""

    def __init__(cls, *args: object) -> None:
        super().__init__(*args)
        cls._is_made = True
        # This has Python call mro() again.
        cls.__bases__ = (torch.Tensor,)

    def mro(cls) -> list[type]:
        order: list[type] = type.mro(cls)
        if cls.__dict__ is not None and "_is_made" in cls.__dict__:
            return [base for base in order if base is not torch.Tensor]
        return order

    def __getattr__(cls, name: str) -> object:
        return getattr(torch.Tensor, name)

    # So that `type(t) == torch.Tensor` holds, and tables keyed by type find the tensor's entry.
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is torch.Tensor

    def __hash__(cls) -> int:
        return hash(torch.Tensor)


class _AnyTensor(torch.Tensor):
    """The answer to `isinstance`. It cannot be torch.Tensor: Python ignores an answer that is the object's type."""


def _class_of(tensor: torch.Tensor, asker: FrameType | None) -> type:
    if asker is None or not is_asking_isinstance(asker):
        wake(tensor)
    return torch.Tensor if asker is not None and is_reading_class(asker) else _AnyTensor


def _is_probe(asker: FrameType | None) -> bool:
    """Our own probe counts every tensor's storage. It must find none here, and must not cause one."""
    module = "" if asker is None else str(asker.f_globals.get("__name__"))
    return module.startswith(("_ckpt_doctor_probe.probe.", "checkpoint_doctor.probe."))


class WaitingTensor(torch.Tensor, metaclass=_OutsideHierarchy):
    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return _class_of(self, sys._getframe().f_back)
        storage = storage_of(self)
        if storage is None or name == "__torch_function__":
            return object.__getattribute__(self, name)
        if name in _LAYOUT_PROPERTIES:
            with torch._C.DisableTorchFunction():
                return object.__getattribute__(self, name)
        if name in _LAYOUT_METHODS:
            return functools.partial(_layout_method, self, name)
        if name in _METHODS:
            return functools.partial(_METHODS[name], self)
        if name == "untyped_storage" and _is_probe(sys._getframe().f_back):
            return functools.partial(torch.UntypedStorage, 0, device="cpu")
        if name == "device":
            return storage.device
        if name in ("is_cuda", "is_cpu"):
            return name == f"is_{storage.device.type}"
        if not hasattr(torch.Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        wake(self)
        return getattr(self, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.copy_ and len(args) > 1 and _is_plain(args[0]) and is_waiting(args[1]):
            host = host_view(args[1])
            if host is not None:
                return func(args[0], host, *args[2:], **kwargs)
        for value in leaves([args, kwargs], subclasses=True):
            if is_waiting(value):
                wake(value)
        return func(*args, **kwargs)

    def __hash__(self) -> int:
        return id(self)


def _is_plain(value: Any) -> bool:
    return (type(value) is torch.Tensor or type(value) is torch.nn.Parameter) and value.layout == torch.strided


def _waking(name: str) -> Callable[..., object]:
    def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        wake(tensor)
        return getattr(tensor, name)(*args, **kwargs)

    return method


def _add_operators() -> None:
    """Python looks these up on the class, where __getattribute__ does not see it."""
    names = {*vars(torch.Tensor), *vars(torch._C.TensorBase), "__setattr__", "__delattr__", "__str__"}
    names -= {"__new__", "__init__", "__getattribute__", "__hash__", "__torch_function__", "__torch_dispatch__"}
    # These reach __torch_function__. Defined here, they would make it a sequence, which a tensor is not.
    names -= {"__getitem__", "__setitem__", "__delitem__"}
    for name in names:
        if name.startswith("__") and callable(getattr(torch.Tensor, name, None)):
            setattr(WaitingTensor, name, _waking(name))
    WaitingTensor.__name__ = WaitingTensor.__qualname__ = "Tensor"
    WaitingTensor.__module__ = "torch"


def stop_unless_needed() -> None:
    """Tensors that still wait must go on passing for plain ones."""
    if not _all_storages:
        _exact_types.stop()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_add_operators()
_exact_types = ExactTypes(WaitingTensor, torch.Tensor)
# Lower numbers are asked first. Two entries must not share one, and two copies of this package may be loaded.
torch.serialization.register_package(-id(_location_tag), _location_tag, lambda storage, location: None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
