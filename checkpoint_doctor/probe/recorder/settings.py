"""The settings that make two runs of one model differ, and digests of a step's values."""

import warnings
from collections.abc import Callable, Iterable

import torch

from ...base.dtypes import dtype_text
from ...checkpoints.tensors.digests import combined, digest
from ...recording.events import Setting
from ..objects.models import parameters_of, settings_of, state_entries
from ..tensors import tensors_in

_GLOBAL_SETTINGS: dict[str, Callable[[], Setting]] = {
    "float32 matmul precision": torch.get_float32_matmul_precision,
    "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "threads": torch.get_num_threads,
}
_SHOWN_GROUPS = 8


def global_settings() -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for name, read in _GLOBAL_SETTINGS.items():
        # Torch refuses to read a TF32 flag that was set through both its old and its new interface.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                settings[name] = read()
        except RuntimeError:
            settings[name] = None
    return settings


def forward_settings(module: torch.nn.Module, device: torch.device | None) -> dict[str, Setting]:
    kind = device.type if device is not None and device.type == "cuda" else "cpu"
    inside = list(module.modules())
    sensitive = [
        item.training for item in inside if "Dropout" in type(item).__name__ or "BatchNorm" in type(item).__name__
    ] or [module.training]
    wrappers = [
        item
        for item in inside[:3]
        if isinstance(item, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    ]
    settings: dict[str, Setting] = {
        "autocast": dtype_text(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else "off",
        "mode": _mode(sensitive),
        "parallel": type(wrappers[0]).__name__ if wrappers else "none",
    }
    if wrappers and isinstance(wrappers[0], torch.nn.parallel.DistributedDataParallel):
        settings |= {
            "parallel": "DistributedDataParallel",
            "gradient_as_bucket_view": wrappers[0].gradient_as_bucket_view,
        }
    return settings


def _mode(training: list[bool]) -> str:
    if all(training):
        return "train"
    return "partly eval" if any(training) else "eval"


def optimizer_settings(optimizer: torch.optim.Optimizer) -> dict[str, Setting]:
    parameters = list(parameters_of(optimizer))
    settings: dict[str, Setting] = {
        "optimizer": type(optimizer).__name__,
        "parameter count": sum(param.numel() for param in parameters),
        "parameter dtype": ", ".join(sorted({dtype_text(param.dtype) for param in parameters})),
    }
    for number, group in enumerate(optimizer.param_groups[:_SHOWN_GROUPS]):
        for key, value in settings_of(group).items():
            if isinstance(value, bool | int | float | str | tuple | None):
                name = f"optimizer.{key} (group {number})" if number else f"optimizer.{key}"
                settings[name] = list(value) if isinstance(value, tuple) else value
    return settings


def steps_done_before(optimizer: torch.optim.Optimizer) -> int | None:
    """By the optimizer's own count, just after its first step of this run."""
    step = next((entry["step"] for entry in state_entries(optimizer) if "step" in entry), None)
    if isinstance(step, int | float) or (isinstance(step, torch.Tensor) and step.numel() == 1):
        return int(step) - 1
    return None


def checksum(tensors: Iterable[torch.Tensor | None], start: int = 0) -> int:
    """Computed on the host, so that it allocates nothing on the device that is being measured."""
    for tensor in tensors:
        if tensor is not None:
            start = combined(start, digest(tensor, on_host=True))
    return start


def first_shape(inputs: object) -> list[int] | None:
    return next((list(tensor.shape) for tensor in tensors_in(inputs) if not tensor.is_nested and tensor.dim()), None)


def rng_checksum(device: torch.device | None) -> int:
    on_gpu = [torch.cuda.get_rng_state(device)] if device is not None and device.type == "cuda" else []
    return checksum([torch.get_rng_state(), *on_gpu])
