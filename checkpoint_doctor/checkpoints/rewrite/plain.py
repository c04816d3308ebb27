"""An index's tree with only what torch.load(weights_only=True) opens: each pickled object in its plain form."""

import contextlib
import datetime
import pathlib
import re
import zlib
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ...base.dtypes import ITEM_BYTES, SUB_BYTE_QUANTIZED
from ...base.errors import UnreadableError
from ...base.results import Change, Dropped
from ..formats.readers.distributed_folder import FlatOptimizer
from ..formats.sections.state_dicts import is_module, module_state, optimizer_state
from ..formats.weights_only import MOST_INT_BITS
from ..index import (
    CompoundTensor,
    DenseTensor,
    Global,
    Index,
    KeyPath,
    Placeholder,
    SavedTensor,
    Storage,
    contiguous_stride,
    dotted,
    key_text,
)
from ..storage.file_bytes import Spool
from ..tree import PLAIN_TYPES, attributes, named_children, pickled_array, rebuilt, tensors
from .trees import ABSENT
from .values import Values

# What weights_only calls, and the names that it takes as values.
_KEPT_CALLS = ("torch.Size", "torch.device", "collections.Counter", "builtins.complex")
_KEPT_NAMES = {f"torch.{dtype}" for dtype in ITEM_BYTES} | {"torch.per_tensor_affine", "torch.per_channel_affine"}
_MOST_RANGE_ITEMS = 2**16
_NUMPY_CODE = re.compile(r"[biufcSU]\d{1,6}|O[48]")
# The last is how NumPy refuses text that is not Unicode.
_MALFORMED = (TypeError, ValueError, IndexError, AttributeError, OverflowError, SystemError)
# Changes that the script will not notice, since the plain form serves wherever the object did.
_UNNOTICED = re.compile(r"numpy\..*\.scalar|torch\.torch_version\.TorchVersion")


class Plain:
    """`of(tree)` gives the plain tree, and notes what was changed and dropped. Shared nodes stay shared."""

    def __init__(self, index: Index) -> None:
        self.changed: list[Change] = []
        self.dropped: list[Dropped] = []
        # By id. Each node is kept too, so that its id stays its own.
        self._made: dict[int, tuple[object, Any]] = {}
        self._arrays = Spool(index.path)
        self._lost = {id(node) for node in index.incomplete}
        self._has_optimizer = bool(index.with_role("optimizer"))
        self._schedulers = [section.path for section in index.with_role("scheduler")]

    def of(self, root: object) -> Any:
        try:
            return self._value((), root)
        except RecursionError:
            raise UnreadableError("its objects nest too deep to be copied") from None

    def _value(self, path: KeyPath, node: Any) -> Any:
        if type(node) is int and node.bit_length() > MOST_INT_BITS:
            self._change(path, "An integer that is too long for weights_only is now hexadecimal text.")
            return hex(node)
        if type(node) in PLAIN_TYPES or isinstance(node, bytearray | Values):
            return node
        if isinstance(node, Global):
            return self._name(path, node)
        if isinstance(node, Placeholder) and self._is_second_optimizer(path, node):
            return self._drop(path, "It is a second copy of the optimizer. The scheduler keeps its own when it loads.")
        if id(node) not in self._made:
            self._made[id(node)] = node, self._new(path, node)
        return self._made[id(node)][1]

    def _is_in_scheduler(self, path: KeyPath) -> bool:
        return any(path[: len(inside)] == inside for inside in self._schedulers)

    def _is_second_optimizer(self, path: KeyPath, node: Placeholder) -> bool:
        return self._has_optimizer and self._is_in_scheduler(path) and not node.entries and bool(optimizer_state(node))

    def _name(self, path: KeyPath, node: Global) -> Any:
        if node.name in _KEPT_NAMES:
            return node
        if self._is_in_scheduler(path):
            # A scheduler takes whatever its state dict has, and could not call text.
            return self._drop(path, f"It is the code {node.name}. The scheduler keeps its own when it loads.")
        self._change(path, "A class or a function is now its name, as text.")
        return node.name

    def _new(self, path: KeyPath, node: Any) -> Any:
        if isinstance(node, SavedTensor):
            return self.tensor(path, node)
        if isinstance(node, Placeholder):
            return self._object(path, node)
        if isinstance(node, frozenset):
            self._change(path, "A frozenset is now a set.")
        if isinstance(node, set | frozenset):
            return {self._key(path, item) for item in node}
        return self._container(path, node.flat if isinstance(node, FlatOptimizer) else node, node)

    def _container(self, path: KeyPath, contents: Any, node: object) -> Any:
        """A dict or a list is known before it is filled, since it may hold itself."""
        if isinstance(contents, dict):
            mapping = rebuilt(contents, ())
            self._made[id(node)] = node, mapping
            for key, value in contents.items():
                if (item := self._value((*path, key), value)) is not ABSENT:
                    mapping[self._key(path, key)] = item
            if hasattr(contents, "_metadata"):
                metadata = self._value((*path, "_metadata"), contents._metadata)
                vars(mapping)["_metadata"] = None if metadata is ABSENT else metadata
            return mapping
        items: list[Any] = []
        if isinstance(contents, list):
            self._made[id(node)] = node, items
        is_numpys_generator = len(contents) == 5 and contents[0] == "MT19937"
        for number, value in enumerate(contents):
            if is_numpys_generator and (array := _array(value)) is not None:
                self._change((*path, number), "NumPy's random state is now a list, which set_state takes too.", False)
                value = array.tolist()
            item = self._value((*path, number), value)
            items.append(None if item is ABSENT else item)
        return items if isinstance(contents, list) else tuple(items)

    def _key(self, path: KeyPath, key: object) -> object:
        if type(key) is str:
            return key
        plain = self._value((*path, key), key)
        with contextlib.suppress(TypeError):
            hash(plain)
            if plain is not ABSENT:
                return plain
        raise UnreadableError(f"{dotted(path) or 'it'} has a {key_text(key)} as a key, which has no plain form")

    def _object(self, path: KeyPath, node: Placeholder) -> Any:
        if id(node) in self._lost:
            return self._drop(path, "It is not in the files.")
        if node.name in _KEPT_CALLS:
            return Placeholder(node.name, self._value(path, node.args))
        form, kind = ABSENT, ""
        with contextlib.suppress(*_MALFORMED):
            form, kind = self._plain_form(node)
        if form is ABSENT:
            return self.opaque(path, node)
        name = node.name if (array := _array(node)) is None else f"NumPy {'array' if array.shape else 'scalar'}"
        self._change(path, f"A pickled {name} is now {kind}.", not _UNNOTICED.fullmatch(node.name))
        return self._container(path, form, node) if isinstance(form, dict | list) else self._value(path, form)

    def _plain_form(self, node: Placeholder) -> tuple[Any, str]:
        """What stands for the object, with its contents as they were, and that in words."""
        fields, kind = attributes(node), node.name.rpartition(".")[2]
        if is_module(node):
            return module_state(node), "its state dict, without its code"
        if node.entries or node.name == "collections.defaultdict":
            return node.entries, "a dict"
        if state := optimizer_state(node):
            return {key: state[key] for key in ("state", "param_groups")}, "its state dict"
        if (array := _array(node)) is not None:
            if not array.shape:
                return _python_value(array.item()), "a Python value"
            if array.dtype.name in ITEM_BYTES:
                return self._as_tensor(array), "a tensor"
            return array.tolist(), "a list"
        if node.name.startswith("omegaconf."):
            return fields.get("_content", fields.get("_val", ABSENT)), "plain values"
        if node.name.startswith("pathlib."):
            return str((pathlib.PureWindowsPath if "Windows" in kind else pathlib.PurePosixPath)(*node.args)), "text"
        if node.name in ("datetime.datetime", "datetime.date") and len(node.args) == 1:
            return getattr(datetime, kind)(*node.args).isoformat(), "text"
        if node.name == "datetime.timedelta":
            return datetime.timedelta(*node.args).total_seconds(), "a number of seconds"
        if node.name == "builtins.range" and len(range(*node.args)) <= _MOST_RANGE_ITEMS:
            return list(range(*node.args)), "a list"
        if node.elements or node.name == "collections.deque":
            return [*(node.args[0] if node.args else ()), *node.elements], "a list"
        if node.name == "random.Random":
            return node.state, "what its getstate() gives"
        if len(node.args) == 1 and type(node.args[0]) in PLAIN_TYPES and node.state is None:
            # An enum's member, a Decimal, or a subclass of str.
            return node.args[0], "its value"
        if node.args and not node.called and node.state is None:
            return node.args, "a tuple"
        if not node.args and (fields or not (node.called or node.state)):
            return fields, "a dict of its attributes"
        if next(tensors(node), None):
            return {"args": node.args, "state": node.state}, "a dict of its arguments and its state"
        return ABSENT, ""

    def _as_tensor(self, array: Any) -> DenseTensor:
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        place = self._arrays.append([data])
        storage = Storage(place.source, "", place.size, offset=place.start, crc32=zlib.crc32(data))
        return DenseTensor(array.dtype.name, array.shape, storage, contiguous_stride(array.shape))

    def tensor(self, path: KeyPath, node: Any) -> Any:
        if isinstance(node, DenseTensor):
            if node.subclass:
                self._change(path, f"A {node.subclass.name} is now an ordinary tensor, without its attributes.")
            return node
        assert isinstance(node, CompoundTensor)
        if node.kind == "chunked" and not node.parts.get("one_ranks_part"):
            return Values(node.dtype, node.shape, dotted(path), node.parts["chunks"])
        if node.kind == "sparse" or (node.kind == "quantized" and node.dtype not in SUB_BYTE_QUANTIZED):
            return replace(node, parts=self._value(path, node.parts))
        self._refuse(path, node)

    def _refuse(self, path: KeyPath, node: CompoundTensor) -> NoReturn:
        name = dotted(path) or "it"
        if node.kind in ("dtensor", "chunked"):
            raise UnreadableError(
                f"{name} is one rank's part of a sharded tensor, and the checkpoint does not say how the parts join. "
                "Save it with torch.distributed.checkpoint, or choose other sections with convert --only"
            )
        raise UnreadableError(
            f"{name} is a {node.parts.get('class', f'tensor of {node.dtype}')}, which only its own code can turn into "
            "an ordinary tensor. safe_resume restores it as it is, and convert --only chooses other sections"
        )

    def opaque(self, path: KeyPath, node: Placeholder) -> Any:
        return self._drop(path, f"It is a pickled {node.name}, which has no plain form.")

    def _drop(self, path: KeyPath, reason: str) -> Any:
        self.dropped.append(Dropped(dotted(path), reason))
        return ABSENT

    def _change(self, path: KeyPath, change: str, noticed: bool = True) -> None:
        self.changed.append(Change(dotted(path), change, noticed))


def _python_value(value: object) -> object:
    return Placeholder("builtins.complex", (value.real, value.imag)) if isinstance(value, complex) else value


def _array(node: object) -> Any:
    """A pickled NumPy array or scalar, made from its bytes. None for anything else."""
    saved = pickled_array(node)
    if saved is None or not _NUMPY_CODE.fullmatch(saved.code):
        return None
    with contextlib.suppress(*_MALFORMED, KeyError):
        if saved.code.startswith("O"):
            return np.fromiter(named_children(saved.raw).values(), object).reshape(saved.shape)
        # Python 2 had one type for text and bytes.
        data = saved.raw.encode("utf-8", "surrogateescape") if isinstance(saved.raw, str) else saved.raw
        flat = np.frombuffer(data, saved.byte_order + saved.code)
        array = flat.reshape(saved.shape, order="F" if saved.is_fortran else "C")
        return None if array.dtype.kind in "fc" and array.dtype.name not in ITEM_BYTES else array
    return None
