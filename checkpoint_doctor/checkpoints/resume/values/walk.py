"""Walks a part of an index, and makes each node's value once."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch

from ....base.errors import MismatchError
from ...index import Global, Placeholder, SavedTensor, key_text
from .encoded import make_encoded
from .pickled import make_pickled
from .tensors import Allocate, make_tensor

if TYPE_CHECKING:
    from ..loader import Loader


class Walk:
    def __init__(self, loader: "Loader", allocate: Allocate | None, made: dict[int, Any]) -> None:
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
