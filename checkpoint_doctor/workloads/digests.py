"""Digests of a model's and an optimizer's state, to tell whether a resume was exact."""

from typing import Any

import torch

from ..checkpoints.tensors.digests import digest
from ..probe.tensors import tensors_in


def state_digests(model: dict[str, object] | None, optimizer: dict[str, Any] | None) -> dict[str, object]:
    """Optimizer state goes by position, since loading renumbers it."""
    ids = [saved_id for group in optimizer["param_groups"] for saved_id in group["params"]] if optimizer else []
    entries = [optimizer["state"].get(saved_id) or {} for saved_id in ids] if optimizer else []
    return {
        "model": [digest(value) for _, value in sorted((model or {}).items()) if isinstance(value, torch.Tensor)],
        "optimizer": [{str(key): _summary(value) for key, value in entry.items()} for entry in entries],
    }


def _summary(value: object) -> str | list[int]:
    if isinstance(value, int | float) or (
        isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    ):
        return repr(float(value))
    return [digest(tensor) for tensor in tensors_in(value)]
