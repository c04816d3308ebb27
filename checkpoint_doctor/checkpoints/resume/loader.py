"""Makes real values from the nodes of an index: containers, tensors, pickled objects and encoded values."""

import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...base.dtypes import SUB_BYTE_QUANTIZED
from ...base.errors import DamagedError, MismatchError, UnreadableError
from ..index import CompoundTensor, DenseTensor, Global, Placeholder, SavedTensor, key_text
from ..live.known_objects import REBUILDERS, allowed_globals, known_global
from ..live.plain_values import CLASS_KINDS, KINDS_MADE_OF_BYTES, TAG, from_plain, is_encoded_class, subclass_node
from ..live.rebuilding import blank_instance, enum_member, fill_instance, imported_class, own_attributes, saved_name
from ..live.torch_internals import quantized_from, wrapper_subclass
from ..tensors.pieces import Copy, copies_into, is_streamable
from ..tensors.transfer import torch_dtype, transfer
from ..tree import attributes, walk
from .allocation import Allocate, Place, Views, moved
from .receiver import Receiver, is_same

_CPU = torch.device("cpu")
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError, OverflowError)


class Loader:
    """Tensors are allocated as they are met, and filled together by `finish`, so that many share one transfer.

    With a `receiver` no placeholder comes out: each is rebuilt, or the load is refused.
    """

    def __init__(self, verify: bool, tagged: bool = False, receiver: Receiver | None = None) -> None:
        self.verify, self.tagged, self.receiver = verify, tagged, receiver
        self.views = Views()
        # What came back in place of encoded values that cannot be made here, and why.
        self.stand_ins: set[str] = set()
        # The names of the tensors to scan, and of those that were not finite, with whether they had NaN.
        self.scanned: set[str] = set()
        self.non_finite: dict[str, bool] = {}
        self._copies: list[Copy] = []

    def is_encoded(self, node: dict[object, object]) -> bool:
        """Whether this dict is how save_checkpoint wrote some other kind of value."""
        return self.tagged and TAG in node

    def fill(self, name: str, saved: SavedTensor, target: torch.Tensor) -> None:
        if not target.is_meta:
            self._copies += copies_into(name, saved, target)

    def finish(self) -> None:
        copies, self._copies = self._copies, []
        for copy in copies:
            copy.is_scanned = copy.name in self.scanned
        if copies:
            self.non_finite |= transfer(copies, self.verify)

    def begin(
        self,
        name: str,
        node: object,
        allocate: Allocate | None = None,
        own: object = None,
        made: dict[int, Any] | None = None,
    ) -> Any:
        """The node's value. Its tensors hold their data only after `finish`.

        `own` is what the receiver has in this value's place. Calls that share `made` give one object for one node.
        """
        try:
            return Walk(self, allocate, {} if made is None else made).value(name, node, own)
        except RecursionError:
            raise UnreadableError(f"{name} nests too deeply to be rebuilt.") from None

    def load(self, name: str, node: object, allocate: Allocate | None = None, own: object = None) -> Any:
        value = self.begin(name, node, allocate, own)
        self.finish()
        return value


def names_a_class(root: object) -> bool:
    """Whether loading this part of an index may need a class or a function."""
    return any(
        isinstance(node, Placeholder | Global)
        or (isinstance(node, CompoundTensor) and node.kind == "subclass")
        or (isinstance(node, DenseTensor) and node.subclass is not None)
        or is_encoded_class(node)
        for _, node in walk(root)
    )


class Walk:
    def __init__(self, loader: Loader, allocate: Allocate | None, made: dict[int, Any]) -> None:
        self.loader, self.receiver, self.allocate = loader, loader.receiver, allocate
        # By each node's id: the node, which keeps that id taken, and its value.
        self.made = made

    def value(self, name: str, node: Any, own: object = None) -> Any:
        if id(node) in self.made:
            made = self.made[id(node)][1]
            if self.receiver and isinstance(made, Placeholder):
                raise MismatchError(f"{name} is a {made.name} that contains itself, which cannot be rebuilt as data.")
            return made
        if isinstance(node, SavedTensor | torch.Tensor):
            return self.remember(node, make_tensor(self, name, node))
        if isinstance(node, dict):
            return self.remember(node, self._mapping(name, node, own))
        if isinstance(node, list):
            made = self.remember(node, [])
            made += self._items(name, node, own)
            return made
        if type(node) in (tuple, set, frozenset):
            return self.remember(node, type(node)(self._items(name, node, own)))
        if isinstance(node, Placeholder | Global):
            return self.remember(node, make_pickled(self, name, node, own))
        return node

    def remember(self, node: object, made: Any) -> Any:
        """An object is known before its contents are made, since they may refer back to it."""
        self.made[id(node)] = node, made
        return made

    def _items(self, name: str, node: Any, own: object) -> list[Any]:
        owns = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        return [self.value(f"{name}.{number}", item, owns.get(number)) for number, item in enumerate(node)]

    def _mapping(self, name: str, node: dict[object, object], own: object) -> Any:
        if self.loader.is_encoded(node):
            return make_encoded(self, name, node)
        owns = own if isinstance(own, dict) else {}
        made = self.remember(node, OrderedDict() if isinstance(node, OrderedDict) else {})
        for key, item in node.items():
            made[self.value(name, key)] = self.value(f"{name}.{key_text(key)}".lstrip("."), item, owns.get(key))
        if hasattr(node, "_metadata"):
            vars(made)["_metadata"] = self.value(name, node._metadata)
        return made

    def held_class(self, class_name: str) -> type | None:
        return self.receiver.classes.get(class_name) if self.receiver else None

    def placing(self, allocate: Allocate) -> "Walk":
        """A walk that puts tensors elsewhere."""
        return Walk(self.loader, allocate, {})


def make_tensor(walk: Walk, name: str, node: SavedTensor | torch.Tensor) -> object:
    if isinstance(node, CompoundTensor) and node.kind == "subclass":
        return _tensor_subclass(walk, name, node)
    target = walk.allocate(node) if walk.allocate else None
    if isinstance(node, torch.Tensor):
        return moved(node, target)
    if not is_streamable(node):
        return moved(_assembled(walk, name, node), target)
    if isinstance(target, torch.Tensor):
        walk.loader.fill(name, node, target)
        return _of_saved_class(walk, name, _with_autograd_flags(target, node), node)
    if isinstance(node, CompoundTensor) and node.kind == "dtensor":
        if node.is_one_ranks_shard:
            walk.loader.stand_ins.add(f"{name} is only one rank's shard of a DTensor")
        return make_tensor(walk, name, node.parts["local"])
    place = target or Place(_CPU)
    dtype = place.dtype or torch_dtype(node.dtype)
    if not isinstance(node, DenseTensor):
        whole = torch.empty(node.shape, dtype=dtype, device=place.device)
        walk.loader.fill(name, node, whole)
        return whole
    tensor, to_read = walk.loader.views.allocate(node, dtype, place.device)
    if to_read:
        walk.loader.fill(name, *to_read)
    return _of_saved_class(walk, name, _with_autograd_flags(tensor, node), node)


def _assembled(walk: Walk, name: str, node: SavedTensor) -> torch.Tensor:
    if not isinstance(node, CompoundTensor):
        return torch.empty(node.shape, dtype=torch_dtype(node.dtype), device="meta")
    if node.dtype in SUB_BYTE_QUANTIZED:
        raise MismatchError(f"{name} is quantized to {node.dtype}, which only torch.load can restore.")
    parts = walk.loader.load(name, node.parts)
    try:
        if node.kind == "quantized":
            return quantized_from(parts["values"].view(node.shape), parts["quantizer"])
        arrays: Any = (*parts["indices"], parts["values"], node.shape)
        if parts["layout"] == "sparse_coo":
            return torch.sparse_coo_tensor(
                *arrays, check_invariants=True, is_coalesced=parts["coalesced"], device="cpu"
            )
        return torch.sparse_compressed_tensor(
            *arrays, layout=known_global(f"torch.{parts['layout']}"), check_invariants=True, device="cpu"
        )
    except (RuntimeError, TypeError, ValueError) as error:
        raise MismatchError(f"The {node.kind} tensor {name} cannot be rebuilt: {error}") from None


def _tensor_subclass(walk: Walk, name: str, node: CompoundTensor) -> object:
    """A tensor that only wraps others, as torchao's do. Those go straight to its device, in their own dtypes."""
    contents = Placeholder(node.parts["class"], state=node.parts["state"])
    cls = _tensor_class(walk, contents.name)
    if cls is None:
        if walk.receiver:
            raise walk.receiver.refusal(name, contents.name, None)
        return Placeholder(contents.name, state=walk.value(name, contents.state))
    place = walk.allocate(node) if walk.allocate else None
    device = place.device if place is not None else _CPU
    layout = node.shape, node.parts.get("stride"), torch_dtype(node.dtype), device
    return _with_attributes(
        walk.placing(lambda _: Place(device)), name, contents, lambda: wrapper_subclass(cls, *layout)
    )


def _of_saved_class(walk: Walk, name: str, tensor: torch.Tensor, saved: SavedTensor) -> torch.Tensor:
    """For a subclass that holds its own data, as torchvision's and MONAI's do."""
    if not isinstance(saved, DenseTensor) or saved.subclass is None:
        return tensor
    class_name = saved.subclass.name
    if cls := _tensor_class(walk, class_name):
        return _with_attributes(walk.placing(lambda _: None), name, saved.subclass, lambda: tensor.as_subclass(cls))
    if walk.receiver:
        raise walk.receiver.refusal(name, class_name, None)
    walk.loader.stand_ins.add(f"a {class_name} is a plain tensor, since add_safe_globals has not allowed that class")
    return tensor


def _tensor_class(walk: Walk, class_name: str) -> type[torch.Tensor] | None:
    cls = allowed_globals().get(class_name) or walk.held_class(class_name)
    return cls if isinstance(cls, type) and issubclass(cls, torch.Tensor) else None


def _with_attributes(walk: Walk, name: str, saved: Placeholder, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    state = walk.value(name, saved.state)
    try:
        tensor = make()
        if saved.name in allowed_globals() and type(tensor).__setstate__ is not torch.Tensor.__setstate__:
            walk.loader.finish()
            tensor.__setstate__(state)
        else:
            fill_instance(tensor, Placeholder(saved.name, state=state))
    except (TypeError, RuntimeError) as error:
        raise MismatchError(f"{name}, a {saved.name}, cannot be rebuilt: {error}.") from None
    return tensor


def _with_autograd_flags(tensor: torch.Tensor, saved: SavedTensor) -> torch.Tensor:
    if not isinstance(saved, DenseTensor):
        return tensor
    requires_grad = saved.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    if saved.is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def make_pickled(walk: Walk, name: str, node: Placeholder | Global, own: object) -> object:
    """A class, a function or a pickled object."""
    if isinstance(node, Global) and (known := known_global(node.name)):
        return known
    if isinstance(node, Placeholder) and node.name in REBUILDERS:
        return _known_object(walk, name, node, own)
    if (allowed := allowed_globals().get(node.name)) is not None:
        return allowed if isinstance(node, Global) else _allowed_object(walk, name, node, allowed)
    if walk.receiver is None:
        return node if isinstance(node, Global) else _inert(walk, name, node, None)
    if walk.receiver.keeps_own(name, node, own):
        return own
    if isinstance(node, Global) or saved_name(node):
        return _held_by_name(name, saved_name(node) or node.name, walk.receiver)
    finished = len(walk.made)
    try:
        return _held_object(walk, name, node, own, walk.receiver)
    except MismatchError:
        # Nothing else may be given the parts that were left half made.
        while len(walk.made) > finished:
            walk.made.popitem()
        # An object that only its own code can rebuild need not be, if the live one is the same.
        if is_same(node, own):
            return own
        raise


def _inert(walk: Walk, name: str, node: Placeholder, own: object) -> Placeholder:
    """A placeholder whose contents are real."""
    inert: Placeholder = walk.remember(node, Placeholder(node.name, called=node.called))
    own_args = (own.default_factory,) if isinstance(own, defaultdict) else None
    inert.args = walk.value(name, node.args, own_args)
    return _with_contents(walk, name, node, inert, own)


def _with_contents(walk: Walk, name: str, node: Placeholder, inert: Placeholder, own: object) -> Placeholder:
    inert.state = walk.value(name, node.state, own_attributes(own))
    inert.elements = walk.value(name, node.elements, own)
    inert.entries = walk.value(name, node.entries, own)
    return inert


def _known_object(walk: Walk, name: str, node: Placeholder, own: object) -> object:
    if node.name == "torch._C.Generator":
        # Its state is a host tensor, which must hold its data first.
        inert = Placeholder(node.name, walk.value(name, node.args), state=walk.loader.load(name, node.state))
    else:
        inert = _inert(walk, name, node, own)
    try:
        return REBUILDERS[node.name](inert)
    except MALFORMED as error:
        if walk.receiver:
            raise MismatchError(f"{name} holds a {node.name} that cannot be rebuilt as data ({error}).") from None
        return inert


def _allowed_object(walk: Walk, name: str, node: Placeholder, allowed: Any) -> object:
    """What unpickling does, for a class or a function that the caller allowed."""
    args = walk.value(name, node.args)
    walk.loader.finish()
    instance = walk.remember(node, allowed(*args) if node.called else allowed.__new__(allowed, *args))
    contents = _with_contents(walk, name, node, Placeholder(node.name), None)
    walk.loader.finish()
    if contents.elements:
        instance.extend(contents.elements)
    for key, value in contents.entries.items():
        instance[key] = value
    if contents.state is not None and hasattr(instance, "__setstate__"):
        instance.__setstate__(contents.state)
    elif contents.state is not None:
        for attribute, value in attributes(contents).items():
            object.__setattr__(instance, attribute, value)
    return instance


def _held_object(walk: Walk, name: str, node: Placeholder, own: object, receiver: Receiver) -> object:
    """An object of a class that the receiver already holds, rebuilt as data."""
    class_name, args = node.name, node.args
    if args and class_name == "<computed class>":
        class_name, args = saved_name(args[0]) or class_name, args[1:]
    cls = receiver.classes.get(class_name)
    if cls is None:
        raise receiver.refusal(name, class_name, None)
    args = walk.value(name, args, own)
    try:
        if issubclass(cls, enum.Enum) and len(args) == 1:
            return enum_member(cls, args[0])
        # Pickle writes every OrderedDict as a call with no arguments.
        if node.called and not issubclass(cls, OrderedDict):
            raise TypeError("the file makes it by a call")
        instance = walk.remember(node, blank_instance(cls, args))
        fill_instance(instance, _with_contents(walk, name, node, Placeholder(class_name), own))
    except (TypeError, ValueError) as error:
        raise receiver.refusal(name, class_name, str(error)) from None
    return instance


def _held_by_name(path: str, name: str, receiver: Receiver) -> object:
    """A class that the receiver holds, or an enum's member, which some versions of Python pickle by its name."""
    if name in receiver.classes:
        return receiver.classes[name]
    owner, _, member = name.rpartition(".")
    cls = receiver.classes.get(owner)
    if cls is not None and issubclass(cls, enum.Enum) and member in cls.__members__:
        return cls[member]
    raise receiver.refusal(path, name, None)


def make_encoded(walk: Walk, name: str, node: dict[object, Any]) -> object:
    try:
        if subclass := subclass_node(node):
            return make_tensor(walk, name, subclass)
        if node[TAG] in CLASS_KINDS:
            return _encoded_object(walk, name, node[TAG], *node["value"])
        if node[TAG] in KINDS_MADE_OF_BYTES:
            contents = walk.loader.load(name, node.get("value"))
        else:
            contents = walk.value(name, node.get("value"))
        if node[TAG] == "torch-generator" and contents[0].type == "cuda" and not torch.cuda.is_available():
            return _without_gpu(walk, name, contents[1])
        return from_plain({**node, "value": contents})
    except (RecursionError, torch.cuda.OutOfMemoryError):
        raise
    except MALFORMED:
        raise DamagedError(f"the encoded value {name} is malformed") from None


def _without_gpu(walk: Walk, name: str, state: torch.Tensor) -> torch.Tensor:
    if walk.receiver:
        raise MismatchError(f"{name} is a CUDA generator, and there is no GPU here to make it on.")
    walk.loader.stand_ins.add(f"{name} is a CUDA generator's state, since there is no GPU here")
    return state


def _encoded_object(walk: Walk, name: str, kind: str, class_name: str, contents: Any) -> object:
    contents = walk.value(name, contents)
    cls = walk.held_class(class_name) or allowed_globals().get(class_name) or imported_class(class_name)
    why = None
    if isinstance(cls, type) and CLASS_KINDS[kind](cls):
        try:
            if issubclass(cls, enum.Enum):
                return enum_member(cls, contents)
            if issubclass(cls, tuple):
                fields = getattr(cls, "_fields", ())
                if set(fields) != set(contents):
                    raise TypeError("its fields differ from the saved ones")
                return blank_instance(cls, tuple(contents[field] for field in fields))
            instance = blank_instance(cls, ())
            fill_instance(instance, Placeholder(class_name, state=contents))
            return instance
        except (TypeError, ValueError) as error:
            why = str(error)
    if walk.receiver:
        raise walk.receiver.refusal(name, class_name, why)
    reason = why or "this program has not imported that class"
    if kind == "enum":
        walk.loader.stand_ins.add(f"a {class_name} is only its value, since {reason}")
        return contents
    walk.loader.stand_ins.add(f"a {class_name} is a SimpleNamespace of its fields, since {reason}")
    return SimpleNamespace(**contents)
