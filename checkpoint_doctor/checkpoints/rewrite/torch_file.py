"""A plain tree as the zip that torch.save writes. The pickle is spelled out here, so that torch need not be loaded."""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ...base.dtypes import ITEM_BYTES, is_floating
from ...base.errors import UnreadableError
from ...base.results import Change
from ...base.text import format_size
from ..formats.pickles.tensor_calls import STORAGE_DTYPES
from ..formats.zip_layout import Record, torch_records
from ..index import CompoundTensor, DenseTensor, Global, Placeholder, SavedTensor, Storage, contiguous_stride, dotted
from ..tree import dense_tensors, view_identity, wasted_bytes
from .values import Values, tie_of, values_of

_STORAGE_CLASSES = {dtype: f"torch.{name}" for name, dtype in STORAGE_DTYPES.items() if name != "UntypedStorage"}
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
# The values of a new storage, and where a tensor starts in it. With no start, they are just the tensor's, in order.
_Place = tuple[Values, int | None]


def records_of(root: object, changed: list[Change]) -> list[Record[Values]]:
    pickler = _Pickler(_places(root, changed))
    try:
        pickler.add(root)
    except RecursionError:
        raise UnreadableError("its objects nest too deep to be copied") from None
    return torch_records(pickle.PROTO + b"\x02" + pickler.pickled + pickle.STOP, "little", pickler.keys)


def _places(root: object, changed: list[Change]) -> dict[SavedTensor, _Place]:
    """Tensors go on sharing their storages, with their strides."""
    users: dict[Storage, dict[DenseTensor, str]] = {}
    for path, tensor in dense_tensors(root):
        assert tensor.storage is not None
        users.setdefault(tensor.storage, {})[tensor] = dotted(path)
    places: dict[SavedTensor, _Place] = {}
    for storage, names in users.items():
        if waste := wasted_bytes(storage, list(names)):
            change = f"Its storage no longer has the {format_size(waste)} that no tensor used."
            changed.append(Change(next(iter(names.values())), change, noticed=False))
        for dtype in {tensor.dtype for tensor in names}:
            views = [tensor for tensor in names if tensor.dtype == dtype and tensor.numel]
            runs = _used_runs(views) if waste else [(0, storage.nbytes // ITEM_BYTES[dtype], views)]
            for start, end, inside in runs:
                if inside:
                    run = values_of(DenseTensor(dtype, (end - start,), storage, (1,), start), names[inside[0]])
                    places.update({tensor: (run, tensor.offset - start) for tensor in inside})
        alone: dict[Hashable, Values] = {}
        for tensor in [tensor for tensor in names if tensor not in places]:
            places[tensor] = alone.setdefault(tie_of(tensor), values_of(tensor, names[tensor])), None
    return places


def _used_runs(views: list[DenseTensor]) -> Iterator[tuple[int, int, list[DenseTensor]]]:
    """The start and the end of each run of elements that overlapping views fill, with those views."""
    runs: list[tuple[int, int, list[DenseTensor]]] = []
    for view in sorted(views, key=lambda view: view.offset):
        start, end, inside = runs.pop() if runs and view.offset < runs[-1][1] else (view.offset, 0, [])
        inside.append(view)
        runs.append((start, max(end, view.offset + view.span_bytes // ITEM_BYTES[view.dtype]), inside))
    for start, end, inside in runs:
        if sum({view_identity(view): view.numel for view in inside}.values()) >= end - start:
            yield start, end, inside


@dataclass(frozen=True)
class _StorageId:
    fields: tuple[object, ...]


class _Pickler:
    """Writes only the opcodes that weights_only reads. A Placeholder is a call of its name."""

    def __init__(self, places: dict[SavedTensor, _Place]) -> None:
        self.pickled = bytearray()
        self.keys: dict[Values, str] = {}
        self._places = places
        # By id. Each node is kept too, so that its id stays its own.
        self._memo: dict[int, tuple[object, int]] = {}

    def add(self, node: Any) -> None:
        out = self.pickled
        if node is None or type(node) is bool:
            out += _CONSTANTS[node]
        elif type(node) is int and -(2**31) <= node < 2**31:
            out += pickle.BININT + struct.pack("<i", node)
        elif type(node) is int:
            raw = node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True)
            out += pickle.LONG1 + bytes([len(raw)]) + raw
        elif type(node) is float:
            out += pickle.BINFLOAT + struct.pack(">d", node)
        elif type(node) is str:
            raw = node.encode("utf-8", "surrogatepass")
            out += pickle.BINUNICODE + struct.pack("<I", len(raw)) + raw
        elif type(node) is Global:
            module, _, name = node.name.rpartition(".")
            out += pickle.GLOBAL + f"{module}\n{name}\n".encode()
        elif id(node) in self._memo:
            out += pickle.LONG_BINGET + struct.pack("<I", self._memo[id(node)][1])
        elif isinstance(node, dict | list):
            self._add_container(node)
        else:
            self._add_immutable(node)
            self._remember(node)

    def _remember(self, node: object) -> None:
        number = self._memo.setdefault(id(node), (node, len(self._memo)))[1]
        self.pickled += pickle.LONG_BINPUT + struct.pack("<I", number)

    def _add_all(self, items: Any, opcode: bytes) -> None:
        self.pickled += pickle.MARK
        for item in items:
            self.add(item)
        self.pickled += opcode

    def _add_call(self, name: str, *args: object) -> None:
        self.add(Global(name))
        self._add_all(args, pickle.TUPLE + pickle.REDUCE)

    def _add_container(self, node: dict[Any, Any] | list[Any]) -> None:
        if isinstance(node, OrderedDict):
            self._add_call("collections.OrderedDict")
        else:
            self.pickled += pickle.EMPTY_LIST if isinstance(node, list) else pickle.EMPTY_DICT
        self._remember(node)
        if node and isinstance(node, list):
            self._add_all(node, pickle.APPENDS)
        elif node and isinstance(node, dict):
            self._add_all([part for item in node.items() for part in item], pickle.SETITEMS)
        if isinstance(node, OrderedDict) and vars(node):
            self.add(vars(node))
            self.pickled += pickle.BUILD

    def _add_immutable(self, node: Any) -> None:
        if isinstance(node, tuple):
            self._add_all(node, pickle.TUPLE)
        elif isinstance(node, _StorageId):
            self._add_all(node.fields, pickle.TUPLE + pickle.BINPERSID)
        elif isinstance(node, set):
            self._add_call("builtins.set", list(node))
        elif isinstance(node, bytes):
            self._add_call("_codecs.encode", node.decode("latin1"), "latin1")
        elif isinstance(node, bytearray):
            self._add_call("builtins.bytearray", bytes(node))
        else:
            call = self._tensor_call(node) if isinstance(node, SavedTensor) else node
            self._add_call(call.name, *call.args)

    def _tensor_call(self, tensor: Any) -> Placeholder:
        if isinstance(tensor, CompoundTensor):
            return self._quantized_call(tensor) if tensor.kind == "quantized" else _sparse_call(tensor)
        dtype, is_dense = Global(f"torch.{tensor.dtype}"), isinstance(tensor, DenseTensor)
        needs_grad = is_dense and tensor.requires_grad
        if is_dense and tensor.storage is None:
            stride = contiguous_stride(tensor.shape)
            call = _rebuild("meta_tensor_no_storage", dtype, tensor.shape, stride, False)
        else:
            view, flags = self._view(tensor, tensor.dtype)
            arguments = (*view, needs_grad and not tensor.is_parameter, OrderedDict())
            if tensor.dtype in _STORAGE_CLASSES:
                call = _rebuild("tensor_v2", *arguments, *flags)
            else:
                call = _rebuild("tensor_v3", *arguments, dtype, *flags)
        return _rebuild("parameter", call, needs_grad, OrderedDict()) if is_dense and tensor.is_parameter else call

    def _quantized_call(self, tensor: CompoundTensor) -> Placeholder:
        quantizer, scheme = tensor.parts["quantizer"], "per_tensor_affine"
        if len(quantizer) == 3:
            has_floats = is_floating(getattr(quantizer[1], "dtype", ""))
            scheme = "per_channel_affine_float_qparams" if has_floats else "per_channel_affine"
        view, _ = self._view(tensor.parts["values"], tensor.dtype)
        return _rebuild("qtensor", *view, (Global(f"torch.{scheme}"), *quantizer), False, OrderedDict())

    def _view(self, tensor: Values | DenseTensor, dtype: str) -> tuple[tuple[object, ...], list[object]]:
        """Its storage, offset, shape and stride, and the lazy flags that it keeps, if any."""
        values, offset = self._places.get(tensor) or (values_of(tensor, ""), None)
        stride, flags = contiguous_stride(tensor.shape), {}
        if isinstance(tensor, DenseTensor) and offset is not None:
            stride, flags = tensor.stride, {flag: True for flag in ("conj", "neg") if getattr(tensor, flag)}
        key = self.keys.setdefault(values, str(len(self.keys)))
        kind = _STORAGE_CLASSES.get(dtype)
        fields = "storage", Global(kind or "torch.storage.UntypedStorage"), key, "cpu"
        storage = _StorageId((*fields, values.numel if kind else values.nbytes))
        return (storage, offset or 0, tensor.shape, stride), [flags] if flags else []


def _rebuild(what: str, *args: object) -> Placeholder:
    return Placeholder(f"torch._utils._rebuild_{what}", args)


def _sparse_call(tensor: CompoundTensor) -> Placeholder:
    parts = tensor.parts
    layout = Placeholder("torch.serialization._get_layout", (f"torch.{parts['layout']}",))
    coalesced = [parts["coalesced"]] if parts["layout"] == "sparse_coo" else []
    size = Placeholder("torch.Size", (tensor.shape,))
    return _rebuild("sparse_tensor", layout, (*parts["indices"], parts["values"], size, *coalesced))
