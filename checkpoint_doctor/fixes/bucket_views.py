"""Makes DDP's gradients views of its buckets, so that they do not exist twice."""

import functools

from ..base.patches import Function, Layer, Patches
from ..recording.plan import ProbePlan
from .fix import Fix


class BucketViews(Fix):
    name = "bucket-views"
    summary = "DDP built with gradient_as_bucket_view=True"
    advice = (
        "gradient_as_bucket_view=True saves that only where gradients are alive at the peak, so it often changes "
        "nothing"
    )
    suggested_by = ("ddp-buckets",)

    def install(self, plan: ProbePlan) -> None:
        Patches(Layer.FIX).add("torch:nn.parallel.DistributedDataParallel.__init__", _with_views)


def _with_views(original: Function) -> Function:
    @functools.wraps(original)
    def init(*args: object, **kwargs: object) -> None:
        original(*args, **{**kwargs, "gradient_as_bucket_view": True})

    return init
