"""Fixes that can be applied to a script from outside, so that their effect is measured and not assumed."""

from dataclasses import dataclass

TO_CPU, RELEASE, EMPTY_CACHE, LATE = "to-cpu", "release", "empty-cache", "late-placement"
EXPANDABLE, FUSED, FOR_LOOP = "expandable-segments", "fused-optimizer", "for-loop-optimizer"
BUCKET_VIEWS, NO_EMPTY_CACHE = "bucket-views", "no-empty-cache"
EXPANDABLE_SETTING = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True)
class Remedy:
    name: str
    summary: str
    changes: tuple[str, ...]
    needs_cuda: bool = True


# From the smallest edit to the largest.
RESUME_REMEDIES = {
    remedy.name: remedy
    for remedy in [
        Remedy(RELEASE, "the dict released after its last use", (RELEASE,), needs_cuda=False),
        Remedy(TO_CPU, "loaded to the CPU", (TO_CPU,)),
        Remedy(EMPTY_CACHE, "the dict released, then the cache emptied", (RELEASE, EMPTY_CACHE)),
        Remedy(LATE, "loaded to the CPU, the dict released, and optimizer state placed late", (TO_CPU, RELEASE, LATE)),
        Remedy(EXPANDABLE, "the dict released, with expandable segments", (RELEASE, EXPANDABLE)),
    ]
}

# By the code of the finding that suggests them.
TRAINING_REMEDIES = {
    "optimizer-temporaries": [
        Remedy(FUSED, "the optimizer built with fused=True", (FUSED,), needs_cuda=False),
        Remedy(FOR_LOOP, "the optimizer built with foreach=False", (FOR_LOOP,), needs_cuda=False),
    ],
    "ddp-buckets": [Remedy(BUCKET_VIEWS, "DDP built with gradient_as_bucket_view=True", (BUCKET_VIEWS,))],
    "cache-growth": [Remedy(EXPANDABLE, EXPANDABLE_SETTING, (EXPANDABLE,))],
    "empty-cache-in-loop": [Remedy(NO_EMPTY_CACHE, "the empty_cache() calls removed", (NO_EMPTY_CACHE,))],
}
