"""Makes the values that save_checkpoint encoded, because torch.load(weights_only=True) would refuse them."""

import enum
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from ....base.errors import DamagedError, MismatchError
from ...index import Placeholder
from ...live.known_objects import allowed_globals
from ...live.plain_values import CLASS_KINDS, KINDS_MADE_OF_BYTES, TAG, from_plain, subclass_node
from ...live.rebuilding import blank_instance, enum_member, fill_instance, imported_class
from .pickled import MALFORMED
from .tensors import make_tensor

if TYPE_CHECKING:
    from .walk import Walk


def make_encoded(walk: "Walk", name: str, node: dict[object, Any]) -> object:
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


def _without_gpu(walk: "Walk", name: str, state: torch.Tensor) -> torch.Tensor:
    if walk.receiver:
        raise MismatchError(f"{name} is a CUDA generator, and there is no GPU here to make it on.")
    walk.loader.stand_ins.add(f"{name} is a CUDA generator's state, since there is no GPU here")
    return state


def _encoded_object(walk: "Walk", name: str, kind: str, class_name: str, contents: Any) -> object:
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
