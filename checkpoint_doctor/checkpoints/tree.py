"""Walking an index's tree. Each node is visited once, so cycles and shared nodes cost nothing extra."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from ..base.dtypes import ITEM_BYTES
from ..base.errors import UnreadableError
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


def named_children(node: object) -> dict[Any, Any]:
    """What a key can reach in a node: a list's positions, a dict's entries or an inert object's attributes."""
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return as_mapping(node) or attributes(node)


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


def walk(root: object, into_tensors: bool = False) -> Iterator[tuple[list[Any], Any]]:
    """Every node that is no plain scalar, with its path. The path list is reused: copy it to keep it."""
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
            inside = node.parts.items() if into_tensors and isinstance(node, CompoundTensor) else children(node)
            stack.append(iter(inside))
            break
        else:
            stack.pop()


def tensors(root: object) -> Iterator[tuple[KeyPath, SavedTensor]]:
    return ((tuple(path), node) for path, node in walk(root) if isinstance(node, SavedTensor))


def dense_tensors(root: object) -> Iterator[tuple[KeyPath, DenseTensor]]:
    """Tensors that have bytes, those inside sparse, quantized and sharded tensors included."""
    for path, node in walk(root, into_tensors=True):
        if isinstance(node, DenseTensor) and node.storage is not None:
            yield tuple(path), node


def storages(root: object) -> dict[Storage, DenseTensor]:
    """Each storage once, with the first tensor that views it."""
    found: dict[Storage, DenseTensor] = {}
    for _, node in walk(root, into_tensors=True):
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
