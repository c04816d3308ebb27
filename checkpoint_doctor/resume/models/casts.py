"""Saved values that the live tensor's dtype cannot hold, such as 0.65 for an integer buffer."""

import torch

from ...core.index import CompoundTensor, SavedTensor
from ...stream.shards import is_streamable
from ...stream.transfer import torch_dtype
from ..job import Job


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
