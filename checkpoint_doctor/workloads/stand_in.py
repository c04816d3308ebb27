"""A workload from a checkpoint alone: parameters of its shapes and an optimizer of its kind, with no activations."""

import inspect
from typing import Any

import torch
from torch import nn

from ..base.errors import UsageError
from ..base.strategies import Workload
from ..checkpoints.formats.sections.pairing import distinct_weights, moments, pair_state
from ..checkpoints.index import Index, SavedTensor, Section
from ..checkpoints.optimizer_kinds import saved_kind
from ..checkpoints.tensors.transfer import torch_dtype
from ..checkpoints.tree import storage_bytes, view_identity


def main_sections(index: Index) -> tuple[Section | None, Section | None]:
    """The largest model and the largest optimizer."""
    models = [section for section in index.with_role("model") or index.with_role("ema") if distinct_weights(section)]
    optimizers = [section for section in index.with_role("optimizer") if not section.state.get("partitioned")]
    model, optimizer = (
        max(found, key=lambda section: storage_bytes(section.node), default=None) for found in (models, optimizers)
    )
    if model is None and optimizer is None:
        raise UsageError(
            f"{index.path} holds neither a model's nor an optimizer's state. ckpt-doctor inspect shows what it holds."
        )
    return model, optimizer


class _SameState(torch.optim.Optimizer):
    """For an optimizer that is not torch's: it makes state like the saved one at its first step."""

    def __init__(self, groups: list[dict[str, Any]], layouts: dict[torch.Tensor, dict[object, SavedTensor]]) -> None:
        super().__init__(groups, {})
        self.layouts = layouts

    @torch.no_grad()
    def step(self, closure: object = None) -> Any:
        for param, layout in self.layouts.items():
            param.sub_(1e-3)
            for key, saved in layout.items():
                if key not in self.state[param]:
                    self.state[param][key] = param.new_zeros(saved.shape, dtype=torch_dtype(saved.dtype))


def stand_in(index: Index, device: torch.device) -> Workload:
    model_section, optimizer_section = main_sections(index)
    weights = distinct_weights(model_section) if model_section else {}
    pairs = pair_state(index, optimizer_section, weights) if optimizer_section else {}
    paired_keys = set(pairs.values())
    has_state = optimizer_section is not None and bool(optimizer_section.state["state"])
    tensors: dict[object, torch.Tensor] = {}
    for key, weight in weights.items():
        tensor = torch.zeros(weight.shape, dtype=_dense_dtype(weight), device=device)
        trained = key in paired_keys if has_state else tensor.is_floating_point() and tensor.itemsize > 1
        tensors[view_identity(weight)] = nn.Parameter(tensor) if trained else tensor
    model = nn.Module()
    for key, value in model_section.state.items() if model_section else ():
        if isinstance(value, SavedTensor):
            _attach(model, key, tensors[view_identity(value)])
    trained_params = list(model.parameters())
    if optimizer_section is None:
        optimizer: torch.optim.Optimizer = torch.optim.SGD(
            trained_params or [nn.Parameter(torch.zeros(1, device=device))], lr=1e-3
        )
    else:
        paired = {saved_id: tensors[view_identity(weights[key])] for saved_id, key in pairs.items()}
        optimizer = _optimizer(optimizer_section.state, paired, device)
    params = {param: None for group in optimizer.param_groups for param in group["params"]} | dict.fromkeys(
        trained_params
    )
    model.forward = lambda: torch.stack(
        [param.sum().real.float() for param in params if param.numel()] or [torch.zeros((), requires_grad=True)]
    ).sum()
    return Workload(model, optimizer, model)


def _dense_dtype(saved: SavedTensor) -> torch.dtype:
    if saved.dtype.startswith(("qint", "quint")):
        raise UsageError(
            "The checkpoint is quantized, so it cannot be trained. Give a training checkpoint, or use --workload."
        )
    return torch_dtype(saved.dtype)


def _attach(model: nn.Module, key: str, tensor: torch.Tensor) -> None:
    *path, name = key.split(".")
    for part in path:
        # Not add_module, which refuses names such as `type` that a checkpoint may have.
        model = model._modules.setdefault(part, nn.Module()) or model
    table: Any = model._parameters if isinstance(tensor, nn.Parameter) else model._buffers
    table[name] = tensor


def _optimizer(
    saved: dict[str, Any], paired: dict[object, torch.Tensor], device: torch.device
) -> torch.optim.Optimizer:
    groups = []
    layouts: dict[torch.Tensor, dict[object, SavedTensor]] = {}
    for group in saved["param_groups"]:
        params = []
        for saved_id in group["params"]:
            state = moments(saved["state"].get(saved_id))
            param = paired.get(saved_id)
            if not isinstance(param, nn.Parameter) or param in layouts:
                largest = max(state.values(), key=lambda value: value.numel, default=None)
                dtype = torch_dtype(largest.dtype) if largest and "float" in largest.dtype else None
                param = nn.Parameter(torch.zeros(largest.shape if largest else (0,), dtype=dtype, device=device))
            params.append(param)
            layouts[param] = state
        settings = {key: value for key, value in group.items() if key != "params" and _is_plain(value)}
        groups.append({**settings, "params": params})
    keys = next((entry for entry in saved["state"].values() if isinstance(entry, dict) and entry), {})
    kind = saved_kind(saved["param_groups"][0], keys)
    if kind is None or kind.name in ("LBFGS", "SparseAdam") or not hasattr(torch.optim, kind.name):
        return _SameState(groups, layouts)
    cls = getattr(torch.optim, kind.name)
    accepted = inspect.signature(cls).parameters
    optimizer: torch.optim.Optimizer = cls(
        groups, **{key: groups[0][key] for key in ("fused", "capturable") if key in accepted and key in groups[0]}
    )
    return optimizer


def _is_plain(value: object) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return all(part is None or isinstance(part, int | float) for part in parts) or isinstance(value, str)
