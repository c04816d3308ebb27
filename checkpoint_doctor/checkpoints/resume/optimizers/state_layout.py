"""The dtype, device and strides that an optimizer would give each piece of its state."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ....base.dtypes import dtype_text, is_floating
from ...index import CompoundTensor, DenseTensor, Index, SavedTensor, Section, is_dense
from ...live.torch_internals import is_dtensor, is_plain_strided, optimized_parameters, wraps_tensors
from ...optimizer_kinds import COUNTER_KEYS, OptimizerKind
from ...tensors.pieces import is_streamable
from ...tensors.transfer import torch_dtype
from ...tree import storages
from ..allocation import Place
from ..loader import Loader

_CPU = torch.device("cpu")


@dataclass(eq=False, repr=False)
class ParameterState:
    """One parameter's saved state, and what the parameter was like when it was restored."""

    name: str
    group: dict[str, Any]
    entry: Any
    dtype: torch.dtype
    device: torch.device
    # Tensors of the live state that the saved ones are written into, by key.
    buffers: dict[object, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class StateLayout:
    kind: OptimizerKind | None
    # "param" or "saved".
    dtype_from: str
    # The run trained on a GPU, so the state that the file has on the CPU was kept there on purpose.
    saved_on_gpu: bool
    # The keys of that state, for tensors that no longer show where they were saved.
    host_keys: frozenset[object] = frozenset()

    def dtype(self, param_dtype: torch.dtype, key: object, saved: SavedTensor | torch.Tensor) -> torch.dtype:
        name = dtype_text(saved.dtype)
        follows = (
            self.dtype_from == "param"
            and key not in COUNTER_KEYS
            and is_floating(name)
            and param_dtype.is_floating_point
        )
        return param_dtype if follows else torch_dtype(name)

    def on_host(self, group: dict[str, Any], key: object, saved: SavedTensor | torch.Tensor) -> bool:
        if key in COUNTER_KEYS and (group.get("fused") or group.get("capturable")):
            return False
        if self.kind is not None:
            return key in COUNTER_KEYS and self.kind.name != "ASGD"
        if not self.saved_on_gpu:
            return key == "step"
        if isinstance(saved, DenseTensor) and saved.storage is not None:
            return saved.storage.device == "cpu"
        return key in self.host_keys

    def place(
        self,
        loader: Loader,
        param: torch.Tensor,
        state: ParameterState,
        host: bool = False,
        made: dict[int, object] | None = None,
    ) -> Any:
        """Allocate one parameter's state in its saved order, which is the order that a fresh run made it in."""
        # State follows a model that was moved to a GPU after the call, but not one that is parked on the CPU.
        device = state.device if param.is_cpu or param.is_meta else param.device

        def begin(name: str, key: object, value: object) -> object:
            def allocate(saved: SavedTensor | torch.Tensor) -> torch.Tensor | Place | None:
                where = _CPU if host or self.on_host(state.group, key, saved) else device
                place = Place(where, self.dtype(state.dtype, key, saved))
                buffer = state.buffers.get(key) if saved is value else None
                if buffer is not None and _can_take(buffer, saved, place):
                    return buffer
                if not self._is_laid_out_as(param, state.group, key, saved):
                    return place
                if isinstance(saved, torch.Tensor) and _is_like(saved, param, place):
                    return None
                return torch.empty_like(param, dtype=place.dtype, device=place.device)

            return loader.begin(name, value, allocate, made=made)

        if not isinstance(state.entry, dict) or loader.is_encoded(state.entry):
            return begin(state.name, None, state.entry)
        placed = {}
        for key, value in state.entry.items():
            if key == "step" and self.kind and self.kind.name != "SparseAdam" and isinstance(value, int | float):
                value = torch.tensor(float(value), dtype=torch.float32, device="cpu")
            placed[loader.begin(state.name, key)] = begin(f"{state.name}.{key}", key, value)
        return placed

    def _is_laid_out_as(
        self, param: torch.Tensor, group: dict[str, Any], key: object, saved: SavedTensor | torch.Tensor
    ) -> bool:
        """Otherwise it keeps its saved strides, on which the rounding of a matrix product depends."""
        if torch.nn.parameter.is_lazy(param) or param.layout != torch.strided:
            return False
        if tuple(saved.shape) != tuple(param.shape) or key in COUNTER_KEYS:
            return False
        if isinstance(saved, CompoundTensor):
            # Shards have no strides as a whole.
            return is_streamable(saved)
        if wraps_tensors(saved) and not is_dtensor(saved):
            return False
        # A fused kernel walks the parameter and its state with one index, so the strides must agree.
        return self.kind is not None or bool(group.get("fused")) or is_dtensor(param)

    def casts(self, entries: dict[torch.Tensor, Any]) -> Counter[tuple[str, str]]:
        return Counter(
            (dtype_text(value.dtype), dtype_text(self.dtype(param.dtype, key, value)))
            for param, entry in entries.items()
            for key, value in (entry.items() if isinstance(entry, dict) else ())
            if isinstance(value, SavedTensor | torch.Tensor)
        )


def _can_take(buffer: torch.Tensor, saved: SavedTensor | torch.Tensor, place: Place) -> bool:
    if isinstance(saved, DenseTensor):
        stride = saved.stride
    elif type(saved) is torch.Tensor and saved.layout == torch.strided:
        stride = saved.stride()
    else:
        return False
    return (tuple(buffer.shape), buffer.stride(), buffer.dtype) == (tuple(saved.shape), stride, place.dtype)


def _is_like(tensor: torch.Tensor, param: torch.Tensor, place: Place) -> bool:
    same_strides = tensor.layout != torch.strided or tensor.stride() == param.stride()
    return (tensor.dtype, tensor.device) == (place.dtype, place.device) and same_strides


def trained_on_gpu(index: Index, section: Section) -> bool:
    """The weights tell even where all of the optimizer's state was on the CPU."""
    parts = [section, *index.with_role("model")]
    return any(storage.device != "cpu" for part in parts for storage in storages(part.state))


def keys_saved_on_host(entries: Iterable[object]) -> frozenset[object]:
    """The keys of the per-parameter state whose tensors are all on the CPU in the file."""
    on_host, elsewhere = set(), set()
    for entry in entries:
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if isinstance(value, DenseTensor) and value.storage is not None:
                devices = {value.storage.device}
            else:
                devices = {storage.device for storage in storages(value)}
            if devices == {"cpu"}:
                on_host.add(key)
            elif devices:
                elsewhere.add(key)
    return frozenset(on_host - elsewhere)


def offloaded_buffers(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, dict[object, torch.Tensor]]:
    """Live state that is on the host beside a GPU's parameter, or in shared or mapped memory.

    A new tensor would be neither pinned nor mapped, so the saved values are written into these.
    """
    params = optimized_parameters(optimizer)
    on_host = [
        (param, key, value)
        for param in params
        # Through dict itself, so that pending state stays pending.
        if isinstance(optimizer.state, dict) and isinstance(entry := dict.get(optimizer.state, param), dict)
        for key, value in entry.items()
        if _is_plain_host_tensor(value)
    ]
    # Memory that a parameter or another piece of state uses too would be written twice.
    users = Counter(value.data_ptr() for _, _, value in on_host)
    users.update(param.data_ptr() for param in params if _is_plain_host_tensor(param))
    buffers: dict[torch.Tensor, dict[object, torch.Tensor]] = {}
    for param, key, value in on_host:
        is_offloaded = not param.is_cpu or value.is_shared()
        if is_offloaded and users[value.data_ptr()] == 1 and is_dense(tuple(value.shape), value.stride()):
            buffers.setdefault(param, {})[key] = value
    return buffers


def _is_plain_host_tensor(value: object) -> bool:
    return is_plain_strided(value) and value.is_cpu
