"""Writing Python values so that torch.load(weights_only=True) opens them, and reading them back.

A value that it would refuse is saved as {TAG: kind, "value": plain data}. These kinds are part of the file format.
"""

import argparse
import collections
import dataclasses
import datetime
import enum
import pathlib
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...base.dtypes import ITEM_BYTES, SUB_BYTE_QUANTIZED, dtype_text
from ...base.errors import DamagedError, UsageError
from ..formats.pickles.tensor_calls import sizes
from ..formats.weights_only import MOST_INT_BITS
from ..index import CompoundTensor
from ..tree import walk
from .generator_states import get_state, set_state
from .generators import bit_generator_for
from .known_objects import local_path_class, numpy_array, numpy_dtype, torch_version
from .rebuilding import own_attributes, qualified_name, runs_code_when_rebuilt
from .torch_internals import is_dtensor, wraps_tensors

TAG = "__checkpoint_doctor__"
_PLAIN = (type(None), bool, float, str, torch.Size, torch.dtype, torch.device)
_FACTORIES = {cls.__name__: cls for cls in (dict, list, set, int, float)}


def _pack_bytes(raw: bytes | bytearray) -> torch.Tensor:
    return (
        torch.frombuffer(bytearray(raw), dtype=torch.uint8) if raw else torch.empty(0, dtype=torch.uint8, device="cpu")
    )


def _unpack_bytes(packed: torch.Tensor) -> bytes:
    return packed.numpy().tobytes()


def _pack_array(array: Any) -> list[object]:
    return [_pack_bytes(array.tobytes()), numpy_dtype(array.dtype.str).str, list(array.shape)]


def _unpack_array(value: list[Any]) -> Any:
    return numpy_array(_unpack_bytes(value[0]), numpy_dtype(value[1]), value[2])


def _pairs(mapping: Any) -> list[object]:
    return list(mapping.items())


def _pack_default_dict(value: Any) -> list[object]:
    if value.default_factory is not None and value.default_factory not in _FACTORIES.values():
        raise ValueError("its factory is code")
    return [getattr(value.default_factory, "__name__", None), dict(value)]


def _pack_numpy_generator(generator: np.random.Generator | np.random.RandomState) -> object:
    state: Any = get_state(generator)
    # Refuses another library's bit generator, which could not be made again.
    bit_generator_for(state)
    return state


# kind: (exact class, to plain data, from plain data)
_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "namespace": (argparse.Namespace, vars, lambda value: argparse.Namespace(**value)),
    "simple-namespace": (types.SimpleNamespace, vars, lambda value: types.SimpleNamespace(**value)),
    "posix-path": (pathlib.PosixPath, str, local_path_class(windows=False)),
    "windows-path": (pathlib.WindowsPath, str, local_path_class(windows=True)),
    "pure-posix-path": (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "pure-windows-path": (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "numpy-array": (np.ndarray, _pack_array, _unpack_array),
    "numpy-scalar": (np.generic, _pack_array, lambda value: _unpack_array(value)[()]),
    "bytes": (bytes, _pack_bytes, _unpack_bytes),
    "bytearray": (bytearray, _pack_bytes, lambda value: bytearray(_unpack_bytes(value))),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "complex": (complex, lambda value: [value.real, value.imag], lambda value: complex(*value)),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda value: range(*value)),
    "deque": (collections.deque, lambda value: [list(value), value.maxlen], lambda value: collections.deque(*value)),
    "defaultdict": (
        collections.defaultdict,
        _pack_default_dict,
        lambda value: collections.defaultdict(_FACTORIES.get(value[0]), value[1]),
    ),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda value: datetime.timedelta(*value),
    ),
    "long-int": (int, hex, lambda value: int(value, 16)),
    "torch-version": (type(torch.__version__), str, torch_version),
    # These three are encoded only where their keys must be.
    "pairs": (dict, _pairs, dict),
    "ordered-pairs": (collections.OrderedDict, _pairs, collections.OrderedDict),
    "counted-pairs": (collections.Counter, _pairs, lambda value: collections.Counter(dict(value))),
}
_KINDS_OF_VERSION_1 = frozenset(_KINDS)
_KINDS |= {
    "torch-generator": (
        torch.Generator,
        lambda value: [value.device, value.get_state()],
        lambda value: set_state(torch.Generator(value[0]), value[1]),
    ),
    "numpy-generator": (
        np.random.Generator,
        _pack_numpy_generator,
        lambda state: set_state(np.random.Generator(bit_generator_for(state)), state),
    ),
    "numpy-random-state": (
        np.random.RandomState,
        _pack_numpy_generator,
        lambda state: set_state(np.random.RandomState(bit_generator_for(state)), state),
    ),
    "python-random": (random.Random, get_state, lambda state: set_state(random.Random(), state)),
}
_KIND_OF = {cls: kind for kind, (cls, _, _) in _KINDS.items()}
# The value of these kinds is [the class's name, its contents]. Each has a test of whether a class is of that kind.
CLASS_KINDS: dict[str, Callable[[type], bool]] = {
    "enum": lambda cls: issubclass(cls, enum.Enum),
    "dataclass": lambda cls: dataclasses.is_dataclass(cls) and not issubclass(cls, tuple | list | dict | torch.Tensor),
    "named-tuple": lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
}
# These are made from host tensors that must already hold their data.
KINDS_MADE_OF_BYTES = frozenset({"numpy-array", "numpy-scalar", "bytes", "bytearray", "torch-generator"})
_TENSOR_SUBCLASS = "tensor-subclass"


def is_encoded_class(node: object) -> bool:
    return isinstance(node, dict) and node.get(TAG) in (*CLASS_KINDS, _TENSOR_SUBCLASS)


def subclass_node(node: object) -> CompoundTensor | None:
    """An encoded tensor subclass, as the node that a pickled one is read into. None for any other node."""
    if not isinstance(node, dict) or node.get(TAG) != _TENSOR_SUBCLASS:
        return None
    try:
        class_name, dtype, shape, stride, state = node["value"]
        if dtype not in ITEM_BYTES:
            raise ValueError("not a dtype")
        parts = {"class": str(class_name), "stride": sizes(stride), "state": state}
        return CompoundTensor(dtype, sizes(shape), "subclass", parts)
    except (KeyError, TypeError, ValueError):
        raise DamagedError("an encoded tensor is malformed") from None


def version_needed(plain: object) -> int:
    """The oldest format version that has every kind of value in this data."""
    kinds = {node[TAG] for _, node in walk(plain) if isinstance(node, dict) and TAG in node}
    return 1 if kinds <= _KINDS_OF_VERSION_1 else 2


def from_plain(tagged: dict[Any, Any]) -> Any:
    return _KINDS[tagged[TAG]][2](tagged["value"])


def to_plain(value: Any, name: str, for_torch: bool = False) -> Any:
    """`for_torch` keeps a state dict usable by load_state_dict: a learning rate from NumPy becomes the equal float."""
    try:
        return _to_plain(value, name, for_torch)
    except RecursionError:
        raise UsageError(f"{name} contains itself, so it cannot be saved. Nothing was written.") from None


def _to_plain(value: Any, name: str, for_torch: bool) -> Any:
    cls = type(value)
    if _is_plain(value) or is_dtensor(value):
        return value
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return _plain_tensor(value, name)
    if for_torch and cls is np.float64:
        return float(value)
    if cls in (list, tuple):
        return cls(_to_plain(item, f"{name}[{number}]", for_torch) for number, item in enumerate(value))
    if (
        cls in (dict, collections.OrderedDict, collections.Counter)
        and TAG not in value
        and all(map(_is_plain_key, value))
    ):
        plain = cls({key: _to_plain(item, f"{name}[{key!r}]", for_torch) for key, item in value.items()})
        if hasattr(value, "_metadata"):
            vars(plain)["_metadata"] = _to_plain(value._metadata, f"{name}._metadata", for_torch)
        return plain
    try:
        kind, packed = _packed(value)
    except (KeyError, ValueError):
        raise UsageError(
            f"{name} is a {cls.__module__}.{cls.__qualname__}, which could be loaded again only by running code. "
            "Convert it to dicts, lists, numbers, text or tensors. Nothing was written."
        ) from None
    return {TAG: kind, "value": _to_plain(packed, name, for_torch)}


def _packed(value: Any) -> tuple[str, object]:
    """The value's kind and its contents. Raises KeyError or ValueError if it has no kind."""
    cls = type(value)
    name = qualified_name(cls)
    if wraps_tensors(value):
        layout = [dtype_text(value.dtype), list(value.shape), list(value.stride())]
        return _TENSOR_SUBCLASS, [name, *layout, own_attributes(value)]
    if CLASS_KINDS["enum"](cls):
        return "enum", [name, value.value]
    if CLASS_KINDS["named-tuple"](cls):
        return "named-tuple", [name, dict(zip(cls._fields, value, strict=True))]
    if CLASS_KINDS["dataclass"](cls) and not runs_code_when_rebuilt(cls):
        return "dataclass", [name, own_attributes(value)]
    kind = _KIND_OF[np.generic if isinstance(value, np.generic) else cls]
    return kind, _KINDS[kind][1](value)


def _plain_tensor(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.is_nested or tensor.is_mkldnn or dtype_text(tensor.dtype) in SUB_BYTE_QUANTIZED:
        kind = "nested" if tensor.is_nested else "an MKL-DNN tensor" if tensor.is_mkldnn else f"of {tensor.dtype}"
        raise UsageError(
            f"{name} is {kind}, which could not be restored. Convert it to ordinary tensors. Nothing was written."
        )
    if not vars(tensor):
        return tensor
    # torch.save would pickle the Python attributes too, whatever their class.
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is int and value.bit_length() <= MOST_INT_BITS)


def _is_plain_key(key: object) -> bool:
    return _is_plain(key) or (type(key) is tuple and all(map(_is_plain_key, key)))
