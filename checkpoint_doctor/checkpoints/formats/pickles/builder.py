"""What the pickle machine makes of names, calls and persistent ids: plain values, tensor references, placeholders."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ....base.dtypes import ITEM_BYTES
from ....base.errors import DamagedError
from ...index import DenseTensor, Global, Placeholder, Source, Storage
from .. import limits
from .tensor_calls import STORAGE_DTYPES, TENSOR_CALLS, dense, integer

_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON2_NAMES = {
    "builtins.long": "builtins.int",
    "builtins.unicode": "builtins.str",
    "builtins.xrange": "builtins.range",
}
_MAX_NAME = 1000


class Builder:
    """One for each pickle stream of a checkpoint. It collects the storages and names that the stream mentions."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.storages: dict[str, Storage] = {}
        self.element_bytes: dict[str, int] = {}
        self.globals: set[str] = set()
        self.protocol: int | None = None
        self._containers = 0
        self._tensors = 0
        # One shared argument can be copied or hashed by many calls, so that work has a budget of its own.
        self._work_left = limits.INSTRUCTIONS

    def name(self, module: str, name: str) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)) or len(module) + len(name) > _MAX_NAME:
            raise TypeError("not a name")
        self.count_container()
        full = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
        full = _PYTHON2_NAMES.get(full, full)
        self.globals.add(full)
        return Global(full)

    def call(self, function: object, args: object) -> Any:
        if type(args) is not tuple:
            raise TypeError("arguments are not a tuple")
        name = function.name if type(function) is Global else ""
        if name == "torch._tensor._rebuild_from_type_v2" or name == "torch._tensor._rebuild_from_type":
            return self._tensor_subclass(*args)
        if name in TENSOR_CALLS:
            return TENSOR_CALLS[name](*args)
        if name in _PLAIN_CALLS:
            self.count_container()
            return _PLAIN_CALLS[name](self, *args)
        return self.placeholder(function, args, called=True)

    def _tensor_subclass(self, function: Global, cls: Global, args: tuple[Any, ...], state: object) -> Any:
        if function.name not in TENSOR_CALLS:
            return self.placeholder(cls, (args, state), called=False)
        if function.name == "torch._utils._rebuild_wrapper_subclass":
            return TENSOR_CALLS[function.name](*args, state=state)
        tensor = TENSOR_CALLS[function.name](*args)
        if type(tensor) is DenseTensor and cls.name != "torch.Tensor":
            tensor.subclass = self.placeholder(cls, (), called=False)
            tensor.subclass.state = state
        return tensor

    def placeholder(self, function: object, args: object, called: bool) -> Placeholder:
        self.count_container(4)
        if type(args) is not tuple:
            raise TypeError("arguments are not a tuple")
        self.spend(len(args))
        if isinstance(function, Global):
            return Placeholder(function.name, args, called)
        return Placeholder("<computed class>", (function, *args), called)

    def persistent(self, saved_id: Any) -> Any:
        """A storage becomes a flat tensor over all of it, which also serves where a bare storage was saved."""
        if saved_id[0] == "module":
            return saved_id[1]
        kind, storage_type, key, device, numel = saved_id[:5]
        if kind != "storage" or not isinstance(device, str) or not isinstance(key, str | int):
            raise TypeError("not a storage")
        self._tensors += 1
        if self._tensors > limits.TENSORS:
            raise limits.past_limit("tensors", limits.TENSORS)
        dtype = STORAGE_DTYPES[storage_type.name.rpartition(".")[2]]
        key = str(key)
        storage = self.storages.get(key)
        if storage is None:
            storage = self.storages[key] = Storage(self.source, key, integer(numel) * ITEM_BYTES[dtype], device[:40])
            self.element_bytes[key] = ITEM_BYTES[dtype]
        whole = DenseTensor(dtype, (storage.nbytes // ITEM_BYTES[dtype],), storage, (1,))
        view = saved_id[5] if len(saved_id) > 5 else None
        return whole if view is None else dense(whole, view[1], (view[2],), (1,))

    def count_container(self, weight: int = 1) -> None:
        self._containers += weight
        if self._containers > limits.CONTAINERS:
            raise limits.past_limit("objects", limits.CONTAINERS)

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise limits.past_limit("copied values", limits.INSTRUCTIONS)

    def key(self, key: object) -> Any:
        """Refuse a key whose hash would overflow the stack, take exponential time or collide by design."""
        if type(key) is str:
            return key
        pending, parts = [key], 0
        while pending:
            part = pending.pop()
            parts += 1
            if isinstance(part, tuple | frozenset):
                pending.extend(part)
            elif isinstance(part, int) and part.bit_length() > 60:
                self.spend(max(250, part.bit_length() // 64))
            if parts + len(pending) > limits.KEY_PARTS:
                raise limits.past_limit("parts in one dict key", limits.KEY_PARTS)
        self.spend(parts)
        return key

    def set_items(self, target: object, flat: list[Any]) -> None:
        entries = target.entries if isinstance(target, Placeholder) else target
        if not isinstance(entries, dict):
            raise TypeError("not a dict")
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            entries[self.key(key)] = value

    def add_items(self, target: object, items: list[Any]) -> None:
        if isinstance(target, set):
            target.update(map(self.key, items))
        elif isinstance(target, list):
            target.extend(items)
        elif isinstance(target, Placeholder):
            target.elements.extend(items)
        else:
            raise TypeError("not a list or a set")

    def set_state(self, target: object, state: object) -> None:
        if isinstance(target, Placeholder):
            target.state = state
        elif isinstance(target, OrderedDict):
            if isinstance(state, dict) and "_metadata" in state:
                vars(target)["_metadata"] = state["_metadata"]
        elif not isinstance(target, DenseTensor):
            raise DamagedError(f"its index sets attributes on a {type(target).__name__}")

    def sequence(self, items: object) -> Any:
        if not isinstance(items, list | tuple):
            raise TypeError("not a sequence")
        self.spend(len(items))
        return items


def _ordered_dict(builder: Builder, pairs: object = ()) -> OrderedDict[Any, Any]:
    if pairs == ():
        return OrderedDict()
    return OrderedDict((builder.key(key), value) for key, value in builder.sequence(pairs))


def _encode(builder: Builder, text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise ValueError("pickle spells bytes only in latin1")
    builder.spend(len(text) // 16)
    return text.encode("latin1")


def _bytearray(builder: Builder, raw: Any = b"", encoding: str | None = None) -> bytearray:
    raw = raw.encode("latin1") if encoding else raw
    builder.spend(len(raw) // 16)
    return bytearray(memoryview(raw))


_PLAIN_CALLS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered_dict,
    "_codecs.encode": _encode,
    "builtins.bytes": lambda builder: b"",
    "builtins.bytearray": _bytearray,
    "builtins.set": lambda builder, items=(): set(map(builder.key, builder.sequence(items))),
    "builtins.frozenset": lambda builder, items=(): frozenset(map(builder.key, builder.sequence(items))),
}
