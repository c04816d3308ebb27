"""Makes tensors: dense ones, which are filled later, and those that are assembled from parts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ....base.dtypes import ITEM_BYTES, SUB_BYTE_QUANTIZED
from ....base.errors import MismatchError
from ...index import SMALL_BYTES, CompoundTensor, DenseTensor, Placeholder, SavedTensor, Storage
from ...live.known_objects import allowed_globals, known_global
from ...live.rebuilding import fill_instance
from ...live.torch_internals import quantized_from, wrapper_subclass
from ...tensors.pieces import is_streamable
from ...tensors.transfer import torch_dtype
from ...tree import dense_tensors

if TYPE_CHECKING:
    from .walk import Walk

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Place:
    """Where a tensor goes. It keeps its saved strides, and its saved dtype unless one is given."""

    device: torch.device
    dtype: torch.dtype | None = None


# Gives the empty tensor to fill, or its place, for a saved tensor or one on the host. None leaves it on the host.
Allocate = Callable[[Any], torch.Tensor | Place | None]


def make_tensor(walk: "Walk", name: str, node: SavedTensor | torch.Tensor) -> object:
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


def _assembled(walk: "Walk", name: str, node: SavedTensor) -> torch.Tensor:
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


def _tensor_subclass(walk: "Walk", name: str, node: CompoundTensor) -> object:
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


def _of_saved_class(walk: "Walk", name: str, tensor: torch.Tensor, saved: SavedTensor) -> torch.Tensor:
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


def _tensor_class(walk: "Walk", class_name: str) -> type[torch.Tensor] | None:
    cls = allowed_globals().get(class_name) or walk.held_class(class_name)
    return cls if isinstance(cls, type) and issubclass(cls, torch.Tensor) else None


def _with_attributes(walk: "Walk", name: str, saved: Placeholder, make: Callable[[], torch.Tensor]) -> torch.Tensor:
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


def moved(value: torch.Tensor, target: torch.Tensor | Place | None) -> torch.Tensor:
    if target is None:
        return value
    if value.is_meta:
        raise MismatchError("The checkpoint holds a meta tensor, which has no data, where data is needed.")
    with torch.no_grad():
        if isinstance(target, Place) or value.layout != torch.strided or value.is_quantized:
            result = value.to(target.device, None if value.is_quantized else target.dtype)
        else:
            result = target.copy_(value)
    if result is value:
        return value
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(result, value.requires_grad)
    return result.requires_grad_() if value.requires_grad else result


def is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Whether the elements fill one run of memory, in any order, with no gap and no overlap."""
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def _covering(views: list[DenseTensor]) -> DenseTensor:
    """The flat tensor from the first element of any of the views to the last."""
    first = views[0]
    start = min(view.offset for view in views)
    end = max(view.offset + view.span_bytes // ITEM_BYTES[view.dtype] for view in views)
    return DenseTensor(first.dtype, (end - start,), first.storage, (1,), start)


class Views:
    def __init__(self, root: object = None) -> None:
        """Tensors under `root` that share a storage in the file will share one when they are loaded."""
        by_storage: dict[tuple[Storage | None, str], list[DenseTensor]] = defaultdict(list)
        for _, tensor in dense_tensors(root):
            if tensor.numel and not tensor.conj and not tensor.neg:
                by_storage[tensor.storage, tensor.dtype].append(tensor)
        self._bases: dict[DenseTensor, DenseTensor] = {}
        for views in by_storage.values():
            if len(views) == 1:
                continue
            base = _covering(views)
            # Two small slices at the ends of a huge storage are not worth all that lies between them.
            if base.nbytes <= sum(view.span_bytes for view in views) + SMALL_BYTES:
                self._bases.update(dict.fromkeys(views, base))
        self._memory: dict[tuple[DenseTensor, torch.dtype, torch.device], torch.Tensor] = {}

    @property
    def has_shared(self) -> bool:
        return bool(self._bases)

    def allocate(
        self, saved: DenseTensor, dtype: torch.dtype, device: torch.device
    ) -> tuple[torch.Tensor, tuple[DenseTensor, torch.Tensor] | None]:
        """The tensor, and what is still to be read into which memory to fill it."""
        is_expanded = saved.span_bytes < saved.nbytes and not saved.conj and not saved.neg
        if saved not in self._bases and not is_expanded:
            if is_dense(saved.shape, saved.stride):
                tensor = torch.empty_strided(saved.shape, saved.stride, dtype=dtype, device=device)
            else:
                order = torch.empty_strided(saved.shape, saved.stride, dtype=dtype, device="meta")
                tensor = torch.empty_like(order, device=device)
            return tensor, (saved, tensor)
        # An expanded tensor stays a view too: written out it could be any size.
        base = self._bases.get(saved) or _covering([saved])
        memory, to_read = self._memory.get((base, dtype, device)), None
        if memory is None:
            memory = torch.empty(base.shape, dtype=dtype, device=device)
            to_read = base, memory
            if saved in self._bases:
                self._memory[base, dtype, device] = memory
        return memory.as_strided(saved.shape, saved.stride, saved.offset - base.offset).detach(), to_read
