"""The calls by which torch pickles tensors, each read as a reference to file bytes."""

from collections.abc import Callable
from typing import Any

from ....base.dtypes import ITEM_BYTES
from ....base.errors import DamagedError, UnreadableError
from ...index import CompoundTensor, DenseTensor, Placeholder, SavedTensor
from ...tree import attributes
from .. import limits

STORAGE_DTYPES = {
    "UntypedStorage": "uint8",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "BoolStorage": "bool",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QUInt8Storage": "quint8",
    "QInt8Storage": "qint8",
    "QInt32Storage": "qint32",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
}
_QUANTIZED_AS = {"quint8": "uint8", "qint8": "int8", "qint32": "int32"}
_INT64_END = 2**63


def integer(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _INT64_END:
        raise ValueError("not a size")
    return value


def sizes(value: Any) -> tuple[int, ...]:
    if type(value) is Placeholder and value.name == "torch.Size":
        value = value.args[0]
    if len(value) > limits.DIMENSIONS:
        raise limits.past_limit("dimensions in one tensor", limits.DIMENSIONS)
    product = 1
    for size in value:
        product *= integer(size) or 1
    if product >= _INT64_END**2:
        raise ValueError("too many elements")
    return tuple(value)


def dtype_name(named: Any) -> str:
    name = str(named.name).removeprefix("torch.")
    if name not in ITEM_BYTES:
        raise UnreadableError(f"it holds a tensor of the unknown dtype {name!r}. A newer checkpoint-doctor may read it")
    return name


def dense(base: DenseTensor, offset: Any, shape: Any, stride: Any, dtype: str = "", bits: Any = None) -> DenseTensor:
    if type(base) is not DenseTensor or base.storage is None or len(stride) > limits.DIMENSIONS:
        raise TypeError("not a view of a storage")
    view = DenseTensor(
        dtype or base.dtype, sizes(shape), base.storage, tuple(map(integer, stride)), base.offset + integer(offset)
    )
    if bits:
        view.conj, view.neg = bool(bits.get("conj")), bool(bits.get("neg"))
    if len(view.shape) != len(view.stride):
        raise ValueError("shape and stride differ in length")
    span = view.span_bytes
    if span and view.offset * ITEM_BYTES[view.dtype] + span > base.storage.nbytes:
        raise DamagedError(f"a tensor of shape {list(view.shape)} reaches past the end of its storage")
    return view


def _v2(base: Any, offset: Any, shape: Any, stride: Any, grad: Any = None, hooks: Any = None, bits: Any = None) -> Any:
    tensor = dense(base, offset, shape, stride, "", bits)
    tensor.requires_grad = grad is True
    return tensor


def _v3(base: Any, offset: Any, shape: Any, stride: Any, grad: Any, hooks: Any, dtype: Any, bits: Any = None) -> Any:
    tensor = dense(base, offset, shape, stride, dtype_name(dtype), bits)
    tensor.requires_grad = grad is True
    return tensor


def _parameter(tensor: object = None, requires_grad: object = True, *_: object) -> object:
    # The tensor is the parameter's `.data`, which nothing else in the pickle refers to.
    if type(tensor) is DenseTensor:
        tensor.is_parameter, tensor.requires_grad = True, requires_grad is True
    return tensor


def _itself(tensor: Any = None, *_: Any) -> Any:
    return tensor


def _meta(dtype: Any, shape: Any, stride: Any, *_: Any) -> DenseTensor:
    return DenseTensor(dtype_name(dtype), sizes(shape), None, (0,) * len(sizes(shape)))


def _sparse(layout: Any, data: tuple[Any, ...]) -> CompoundTensor:
    name = layout.args[0] if isinstance(layout, Placeholder) else layout.name
    name = name.removeprefix("torch.")
    count = 1 if name == "sparse_coo" else 2
    values, shape, *coalesced = data[count : count + 3]
    if not all(isinstance(part, DenseTensor) for part in data[: count + 1]):
        raise TypeError("not tensors")
    parts = {"layout": name, "indices": list(data[:count]), "values": values, "coalesced": coalesced == [True]}
    return CompoundTensor(values.dtype, sizes(shape), "sparse", parts)


def _quantized(base: DenseTensor, offset: Any, shape: Any, stride: Any, quantizer: Any, *_: Any) -> CompoundTensor:
    # Types of under a byte pack several values in each, so strides do not describe their bytes.
    plain = _QUANTIZED_AS.get(base.dtype)
    values = dense(base, offset, shape, stride, plain) if plain else base
    return CompoundTensor(base.dtype, sizes(shape), "quantized", {"values": values, "quantizer": quantizer[1:4]})


def _wrapper_subclass(cls: Any, dtype: Any, shape: Any, stride: Any, *_: Any, state: Any = None) -> CompoundTensor:
    for part in state[:2] if isinstance(state, tuple) else [state]:
        if isinstance(part, dict) and isinstance(part.get("_local_tensor"), SavedTensor):
            shard = {"local": part["_local_tensor"], "place": _place_in_mesh(attributes(part.get("_spec")))}
            return CompoundTensor(dtype_name(dtype), sizes(shape), "dtensor", shard)
    parts = {"class": str(cls.name), "stride": sizes(stride), "state": state}
    return CompoundTensor(dtype_name(dtype), sizes(shape), "subclass", parts)


def _place_in_mesh(spec: dict[Any, Any]) -> tuple[int, ...] | None:
    """The saving rank's coordinates on the dimensions of its mesh that do not replicate. None if it does not say."""
    coordinates = attributes(spec.get("mesh")).get("_coordinate_on_dim")
    if coordinates is None:
        return None
    placed = zip(sizes(coordinates), spec["placements"], strict=True)
    return tuple(at for at, placement in placed if not placement.name.endswith(".Replicate"))


TENSOR_CALLS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _v2,
    "torch._utils._rebuild_tensor_v2": _v2,
    "torch._utils._rebuild_tensor_v3": _v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _itself,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
}
