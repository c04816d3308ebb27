"""Harmless classes that come back as themselves. Each is rebuilt from checked data, never by the file's own call."""

import argparse
import collections
import datetime
import os
import pathlib
import random
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..index import Placeholder
from .generator_states import set_state

_NUMPY_CODE = re.compile(r"[<>|=]?[biufcSU]\d{1,6}")
_TYPES = {f"builtins.{cls.__name__}": cls for cls in (dict, list, set, tuple, int, float, bool, str)}
_TYPES["collections.OrderedDict"] = collections.OrderedDict


def known_global(name: str) -> Any:
    """The value of a name that is only data, such as torch.float16. None for any other."""
    value = vars(torch).get(name.removeprefix("torch.")) if name.startswith("torch.") else None
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.qscheme):
        return value
    if (
        name.startswith("numpy.")
        and isinstance(scalar := vars(np).get(name[6:]), type)
        and issubclass(scalar, np.number)
    ):
        return scalar
    return np.ndarray if name == "numpy.ndarray" else _TYPES.get(name)


def allowed_globals() -> dict[str, Any]:
    """What the caller passed to torch.serialization.add_safe_globals."""
    allowed = {}
    for entry in torch.serialization.get_safe_globals():
        value, name = entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
        allowed[name] = value
    return allowed


def numpy_dtype(code: str) -> np.dtype[Any]:
    if not _NUMPY_CODE.fullmatch(code):
        raise ValueError("not a plain dtype")
    return np.dtype(code)


def numpy_array(raw: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype):
        raise TypeError("not a plain dtype")
    if dtype.itemsize == 0 and shape in ((), []):
        # An empty string, which frombuffer refuses.
        return np.zeros((), dtype)
    return np.frombuffer(_as_bytes(raw), dtype).reshape(shape, order=order).copy(order="K")


def local_path_class(windows: bool) -> Any:
    """A concrete path from another system cannot be made here, but its pure form can."""
    if windows == (os.name == "nt"):
        return pathlib.Path
    return pathlib.PureWindowsPath if windows else pathlib.PurePosixPath


def torch_version(text: object) -> Any:
    if not isinstance(text, str):
        raise TypeError("not text")
    return type(torch.__version__)(text)


def _as_bytes(raw: Any) -> bytes:
    return raw.encode("utf-8", "surrogateescape") if isinstance(raw, str) else bytes(memoryview(raw))


def _namespace(cls: type) -> Callable[[Placeholder], object]:
    def make(saved: Placeholder) -> object:
        namespace = cls()
        vars(namespace).update(saved.state or {})
        return namespace

    return make


def _called(function: Callable[..., Any]) -> Callable[[Placeholder], object]:
    return lambda saved: function(*saved.args)


def _deque(saved: Placeholder) -> object:
    return collections.deque([*(saved.args[0] if saved.args else ()), *saved.elements], *saved.args[1:2])


def _default_dict(saved: Placeholder) -> object:
    # A factory that is callable by now is a builtin type, one that the caller allowed, or the live object's own.
    factory = saved.args[0] if saved.args and callable(saved.args[0]) else None
    return collections.defaultdict(factory, saved.entries)


def _torch_generator(saved: Placeholder) -> torch.Generator:
    generator = torch.Generator(*saved.args)
    generator.set_state(saved.state[2])
    return generator


def _layout(name: str) -> torch.layout:
    if not isinstance(layout := known_global(name), torch.layout):
        raise ValueError("not a layout")
    return layout


_NUMPY = {
    "multiarray._reconstruct": lambda saved: numpy_array(
        saved.state[4], saved.state[2], saved.state[1], "F" if saved.state[3] else "C"
    ),
    "multiarray.scalar": lambda saved: numpy_array(saved.args[1], saved.args[0], ())[()],
    "numeric._frombuffer": lambda saved: numpy_array(*saved.args[:4]),
}
_PATHS = {
    "PosixPath": local_path_class(windows=False),
    "WindowsPath": local_path_class(windows=True),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
# Each takes a placeholder whose contents are already real.
REBUILDERS: dict[str, Callable[[Placeholder], object]] = {
    "argparse.Namespace": _namespace(argparse.Namespace),
    "types.SimpleNamespace": _namespace(types.SimpleNamespace),
    "collections.Counter": lambda saved: collections.Counter(dict(*saved.args)),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "numpy.dtype": lambda saved: numpy_dtype(saved.state[1] + saved.args[0]),
    "random.Random": lambda saved: set_state(random.Random(), saved.state),
    "torch._C.Generator": _torch_generator,
    "torch.serialization._get_layout": _called(_layout),
    "torch.device": _called(torch.device),
    "torch.Size": _called(torch.Size),
    "torch.torch_version.TorchVersion": _called(torch_version),
    **{f"builtins.{cls.__name__}": _called(cls) for cls in (complex, range, slice)},
    **{f"datetime.{name}": _called(getattr(datetime, name)) for name in ("datetime", "date", "timedelta", "timezone")},
    **{f"numpy.{core}.{name}": make for core in ("core", "_core") for name, make in _NUMPY.items()},
    **{f"{home}.{name}": _called(cls) for home in ("pathlib", "pathlib._local") for name, cls in _PATHS.items()},
}
