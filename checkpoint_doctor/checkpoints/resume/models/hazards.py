"""Model state that a load would leave wrong: values that a dtype cannot hold, and tensors that nothing fills."""

import torch
from torch import nn

from ...index import CompoundTensor, SavedTensor
from ...live.torch_internals import is_plain_strided, local_part, was_never_written
from ...tensors.pieces import is_streamable
from ...tensors.transfer import torch_dtype
from ..job import Job

# Their constructors write their weights in place. So a weight that was never written was allocated anew since.
_INITIALISED_IN_PLACE = (nn.Linear, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SAMPLE = 4096


def may_truncate(saved: object, live: object) -> bool:
    """Rounding to a smaller float is a cast that people ask for. Losing a fraction or the high bits never is."""
    if not isinstance(saved, SavedTensor) or not is_streamable(saved) or not isinstance(live, torch.Tensor):
        return False
    dtype = torch_dtype(saved.dtype)
    if dtype in (live.dtype, torch.bool) or live.is_quantized or torch.nn.parameter.is_lazy(live):
        return False
    return not live.is_complex() and (dtype.is_complex or not live.is_floating_point())


def survives_cast(job: Job, name: str, saved: SavedTensor, dtype: torch.dtype) -> bool:
    """Older versions of a model often kept a mask of zeros and ones in another dtype."""
    if isinstance(saved, CompoundTensor) and saved.kind == "dtensor":
        saved = saved.parts["local"]
    values = torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device="cpu")
    loader = job.loader()
    loader.fill(name, saved, values)
    loader.finish()
    cast = (values.real if values.is_complex() else values).to(dtype)
    # Between signed and unsigned integers of one size, a value that wrapped would wrap back.
    return torch.equal(cast.to(values.dtype), values) and torch.equal(cast.double(), values.real.double())


def unfilled_tensors(model: nn.Module, live: dict[str, object], left_out: list[str]) -> list[str]:
    """`live` is the model's state dict, and `left_out` its keys that the checkpoint does not restore."""
    in_state_dict = {id(value) for value in live.values()}
    tensors: dict[str, object] = {key: live.get(key) for key in left_out}
    for name, buffer in model.named_buffers():
        if id(buffer) not in in_state_dict and name not in live:
            tensors[name] = buffer
    unwritten = {
        name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor) and _is_new(tensor)
    }
    if unwritten and _was_emptied(model):
        return list(unwritten)
    return [name for name, tensor in unwritten.items() if _holds_garbage(tensor)]


def _is_new(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.numel() > 0 and was_never_written(tensor)


def _was_emptied(model: nn.Module) -> bool:
    weights = [module.weight for module in model.modules() if type(module) in _INITIALISED_IN_PLACE]
    plain = [weight for weight in weights if isinstance(weight, nn.Parameter)]
    # Weights that were assigned from a file, as from_pretrained does, were never written either. But they hold values.
    return all(map(_is_new, plain)) and any(_is_blank(weight) or _holds_garbage(weight) for weight in plain)


def _is_blank(tensor: torch.Tensor) -> bool:
    values = _first_values(tensor)
    return values is not None and not values.any()


def _holds_garbage(tensor: torch.Tensor) -> bool:
    """NaN and subnormal numbers are what stale pointers and counters look like as floats."""
    if tensor.dtype not in (torch.float32, torch.float64) or (values := _first_values(tensor)) is None:
        return False
    is_subnormal = (values != 0) & (values.abs() < torch.finfo(tensor.dtype).tiny)
    return bool(is_subnormal.any() or values.isnan().any())


def _first_values(tensor: torch.Tensor) -> torch.Tensor | None:
    tensor = local_part(tensor)
    if not is_plain_strided(tensor) or tensor.is_meta or not tensor.is_contiguous() or tensor.numel() == 0:
        return None
    # A contiguous slice reaches the host with no temporary on the device.
    return tensor.detach().view(-1)[:_SAMPLE].cpu()
