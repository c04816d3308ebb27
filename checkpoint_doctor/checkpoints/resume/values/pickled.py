"""Makes what a pickle names: known classes, those that the caller allowed, and those that the live object holds."""

import enum
from collections import OrderedDict, defaultdict
from typing import TYPE_CHECKING, Any

from ....base.errors import MismatchError
from ...index import Global, Placeholder
from ...live.known_objects import REBUILDERS, allowed_globals, known_global
from ...live.rebuilding import blank_instance, enum_member, fill_instance, own_attributes, saved_name
from ...tree import attributes
from .receiver import Receiver, is_same

if TYPE_CHECKING:
    from .walk import Walk

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError, OverflowError)


def make_pickled(walk: "Walk", name: str, node: Placeholder | Global, own: object) -> object:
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


def _inert(walk: "Walk", name: str, node: Placeholder, own: object) -> Placeholder:
    """A placeholder whose contents are real."""
    inert: Placeholder = walk.remember(node, Placeholder(node.name, called=node.called))
    own_args = (own.default_factory,) if isinstance(own, defaultdict) else None
    inert.args = walk.value(name, node.args, own_args)
    return _with_contents(walk, name, node, inert, own)


def _with_contents(walk: "Walk", name: str, node: Placeholder, inert: Placeholder, own: object) -> Placeholder:
    inert.state = walk.value(name, node.state, own_attributes(own))
    inert.elements = walk.value(name, node.elements, own)
    inert.entries = walk.value(name, node.entries, own)
    return inert


def _known_object(walk: "Walk", name: str, node: Placeholder, own: object) -> object:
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


def _allowed_object(walk: "Walk", name: str, node: Placeholder, allowed: Any) -> object:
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


def _held_object(walk: "Walk", name: str, node: Placeholder, own: object, receiver: Receiver) -> object:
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
