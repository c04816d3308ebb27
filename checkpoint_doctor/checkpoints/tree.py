"""Walking an index's tree, or a state dict. Either may have cycles and shared nodes."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from ..base.dtypes import ITEM_BYTES
from ..base.errors import UnreadableError
from .formats.limits import past_limit
from .index import CompoundTensor, DenseTensor, KeyPath, Placeholder, SavedTensor, Storage

MAX_DEPTH = 400
# The types that hold no other value.
PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})
_LEAST_WASTE_BYTES = 4096


def as_mapping(node: object) -> dict[Any, Any] | None:
    """A dict, or the contents of an inert subclass of dict."""
    if isinstance(node, dict):
        return node
    if isinstance(node, Placeholder) and node.entries:
        return node.entries
    return None


def attributes(node: object) -> dict[Any, Any]:
    """An inert object's `__dict__` and slots."""
    state = node.state if isinstance(node, Placeholder) else None
    if isinstance(state, tuple) and len(state) == 2 and all(part is None or isinstance(part, dict) for part in state):
        return {**(state[0] or {}), **(state[1] or {})}
    return state if isinstance(state, dict) else {}


class PickledArray(NamedTuple):
    # As NumPy spells them, such as "f4" and "<".
    code: str
    byte_order: str
    # These three are as the file has them, and unchecked.
    raw: Any
    shape: Any
    is_fortran: Any


def pickled_array(node: object) -> PickledArray | None:
    """The parts of a NumPy array or scalar, in any of the three ways that NumPy pickles one."""
    if not isinstance(node, Placeholder) or not node.name.startswith("numpy."):
        return None
    match node.name.rpartition(".")[2], node.args, node.state:
        case "scalar", (dtype, raw), _:
            shape, is_fortran = (), False
        case "_reconstruct", _, (_, shape, dtype, is_fortran, raw):
            pass
        case "_frombuffer", (raw, dtype, shape, order), _:
            is_fortran = order == "F"
        case _:
            return None
    match dtype:
        case Placeholder(args=(str() as code, *_), state=(_, str() as byte_order, *_)):
            return PickledArray(code, byte_order, raw, shape, is_fortran)
    return None


def named_children(node: object) -> dict[Any, Any]:
    """What a key can reach in a node: a list's positions, a dict's entries or an inert object's attributes."""
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return as_mapping(node) or attributes(node)


def siblings(root: object, path: KeyPath) -> dict[Any, Any]:
    """The named children of the node that holds the one at `path`."""
    for key in path[:-1]:
        root = named_children(root).get(key)
    return named_children(root)


def rebuilt(like: object, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict of the same kind, with the versions that a state dict keeps in an attribute."""
    if not isinstance(like, OrderedDict):
        return dict(items)
    mapping = OrderedDict(items)
    vars(mapping).update(vars(like))
    return mapping


def children(node: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        # A pickled optimizer keys its state by the parameters themselves.
        keys = [("<key>", key) for key in node if type(key) not in PLAIN_TYPES]
        return [*node.items(), *keys] if keys else node.items()
    if isinstance(node, list | tuple | set | frozenset):
        return enumerate(node)
    if isinstance(node, Placeholder):
        state = children(node.state) if isinstance(node.state, dict) else [("state", node.state)]
        return [*state, *children(node.entries), *enumerate(node.elements), ("args", node.args)]
    return ()


def children_and_parts(node: object) -> Iterable[tuple[Any, Any]]:
    """For a walk that goes into sparse, quantized and sharded tensors too."""
    return node.parts.items() if isinstance(node, CompoundTensor) else children(node)


def walk(
    root: object, inside: Callable[[object], Iterable[tuple[Any, Any]]] = children
) -> Iterator[tuple[list[Any], Any]]:
    """Every node that is no plain scalar, once, with its path. The path list is reused: copy it to keep it."""
    seen: dict[int, Any] = {}
    path: list[Any] = []
    stack: list[Iterator[tuple[Any, Any]]] = [iter([(None, root)])]
    while stack:
        for key, node in stack[-1]:
            if type(node) in PLAIN_TYPES or id(node) in seen:
                continue
            seen[id(node)] = node
            if len(stack) > 1:
                path[len(stack) - 2 :] = [key]
            yield path, node
            if type(node) is DenseTensor:
                continue
            if len(stack) > MAX_DEPTH:
                raise UnreadableError(f"its objects nest more than {MAX_DEPTH} deep, which is past the reader's limit")
            stack.append(iter(inside(node)))
            break
        else:
            stack.pop()


def leaves_by_path(
    root: object, goes_into: Callable[[Any], bool], path: KeyPath = (), most: float = math.inf
) -> Iterator[tuple[KeyPath, Any]]:
    """The parts that `goes_into` leaves in one piece, plain values too. A shared one comes under each of its paths."""
    pending: list[tuple[KeyPath, object, tuple[int, ...]]] = [(path, root, ())]
    visits = 0
    while pending:
        if (visits := visits + 1) > most:
            raise past_limit("named values", int(most))
        path, node, parents = pending.pop()
        named = named_children(node)
        if not named or not goes_into(node):
            yield path, node
        elif id(node) not in parents:
            parents = (*parents, id(node))
            pending += [((*path, key), value, parents) for key, value in reversed(named.items())]


def tensors(root: object) -> Iterator[tuple[KeyPath, SavedTensor]]:
    return ((tuple(path), node) for path, node in walk(root) if isinstance(node, SavedTensor))


def dense_tensors(root: object) -> Iterator[tuple[KeyPath, DenseTensor]]:
    """Tensors that have bytes, those inside sparse, quantized and sharded tensors included."""
    for path, node in walk(root, children_and_parts):
        if isinstance(node, DenseTensor) and node.storage is not None:
            yield tuple(path), node


def storages(root: object) -> dict[Storage, DenseTensor]:
    """Each storage once, with the first tensor that views it."""
    found: dict[Storage, DenseTensor] = {}
    for _, node in walk(root, children_and_parts):
        if isinstance(node, DenseTensor) and node.storage is not None:
            found.setdefault(node.storage, node)
    return found


def storage_bytes(root: object) -> int:
    return sum(storage.nbytes for storage in storages(root))


def wasted_bytes(storage: Storage, views: list[DenseTensor]) -> int:
    """What no view uses of a storage. Zero where that is too little to matter."""
    waste = storage.nbytes - _used_bytes(views)
    return waste if waste >= _LEAST_WASTE_BYTES and 10 * waste >= storage.nbytes else 0


def _used_bytes(views: list[DenseTensor]) -> int:
    """An upper bound, so that waste is never overstated."""
    if len(views) == 1:
        return views[0].nbytes
    spanned = end = 0
    for start, length in sorted((view.offset * ITEM_BYTES[view.dtype], view.span_bytes) for view in views):
        spanned += max(0, start + length - max(start, end))
        end = max(end, start + length)
    return min(spanned, sum({view_identity(view): view.nbytes for view in views}.values()))


def view_identity(tensor: SavedTensor) -> Hashable:
    """Equal for tied weights."""
    if isinstance(tensor, DenseTensor) and tensor.storage is not None:
        return tensor.storage, tensor.offset, tensor.shape, tensor.stride
    return tensor
