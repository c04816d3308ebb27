"""What a recorded run shows about its training steps, and about its ranks together."""

from collections.abc import Iterator

from ...base.findings import Finding, finding
from ...base.results import Rank
from ...base.text import MIB, counted, format_size
from ...fixes.bucket_views import BucketViews
from ...fixes.empty_cache import NoEmptyCache
from ...fixes.table import suggested_by
from ...recording.events import OutOfMemory, Step
from ...recording.memory_events import STARTUP, UnusedGradients
from ...recording.reader import Process
from ..advice import SAVE_FIX, TRY_IT
from ..config_diff import broken_optimizers
from ..memory_diff.subtraction import costly_save
from ..need.crash import crash_sentences, last_crash
from ..processes import checkpoint_loads, is_on_gpu, noticeable_bytes, settings_of, training_peak
from .summary import CATEGORIES, by_category_name

_PHASE_NAMES = {
    "startup": "start-up",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer step",
    "evaluation": "evaluation",
    "save": "a save",
}
_IMBALANCE = 1.1
# Of the peak. Fewer gradients, as of a backbone's norm layers, are ordinary.
_COSTLY_GRADIENTS = 0.05


def phase_name(phase: str | None) -> str:
    return _PHASE_NAMES.get(phase or "", "training")


def out_of_memory(process: Process, rank: Rank) -> Iterator[Finding]:
    if failure := process.last(OutOfMemory):
        survived = rank.steps >= failure.step
        sizes = by_category_name(failure.splits.get(failure.phase, {}))
        largest = [f"{name} {format_size(sizes[name])}" for name in sorted(sizes, key=lambda name: -sizes[name])[:4]]
        crash = last_crash(process)
        when = "" if failure.phase == STARTUP else f" of step {failure.step:,}"
        yield finding(
            "out-of-memory",
            f"Memory ran out in {phase_name(failure.phase)}{when}: {failure.message}."
            + (f" In memory then: {', '.join(largest)}." if largest else "")
            + (f" {crash_sentences(crash)}" if crash else "")
            + (" The script caught the error and went on, perhaps with a smaller batch." if survived else ""),
            "Act on the other findings first. Then lower the batch size, and accumulate gradients to make up for it.",
            failure.peak_allocated_bytes,
            failure.location,
            harmless=survived,
        )


def empty_cache_in_loop(process: Process, rank: Rank) -> Iterator[Finding]:
    steps = process.all(Step)[1:]
    calls = [step for step in steps if step.empty_cache_calls]
    if len(calls) < 2 or 2 * len(calls) < len(steps):
        return
    spent, total = sum(step.empty_cache_seconds or 0 for step in steps), sum(step.seconds for step in steps)
    count = sum(step.covers for step in steps)
    cost = (
        f"The calls themselves take {1000 * spent / count:.2f} ms a step ({100 * spent / (total or 1):.0f}% of the "
        "time, waiting for the GPU included), and the memory must then be allocated again."
        if is_on_gpu(process)
        else "On the CPU it does nothing; on a GPU it costs time."
    )
    yield finding(
        "empty-cache-in-loop",
        "torch.cuda.empty_cache() is called in the training loop. It frees no tensor, so it cannot stop growth. "
        f"{cost}",
        f"{NoEmptyCache.advice}.{TRY_IT}",
        location=next((step.empty_cache_location for step in calls if step.empty_cache_location), None),
        harmless=not is_on_gpu(process),
    )


def optimizer_temporaries(process: Process, rank: Rank) -> Iterator[Finding]:
    split = rank.phase_categories.get("optimizer", {})
    weights, temporaries = split.get("parameters", 0), split.get("temporaries", 0)
    runner_up = max((peak for phase, peak in rank.phases.items() if phase != "optimizer"), default=0)
    saving = min(temporaries, rank.phases.get("optimizer", 0) - runner_up)
    if (
        not process.all(Step)
        or rank.peak_phase != "optimizer"
        or not weights
        or 10 * temporaries < weights
        or saving < max(MIB, noticeable_bytes(process))
    ):
        return
    parts = {
        "parameters": weights,
        "gradients": split.get("gradients", 0),
        **rank.state_bytes,
        "temporaries": temporaries,
        "the rest": sum(split.get(name, 0) for name in ("other_tensors", "other_models", "retained_checkpoint")),
    }
    multiples = ", ".join(f"{name} {nbytes / weights:.2f}x" for name, nbytes in parts.items())
    fixes = suggested_by("optimizer-temporaries")
    options = [fix.advice for fix in fixes if fix.applies_to(settings_of(process), is_on_gpu(process))]
    yield finding(
        "optimizer-temporaries",
        f"The optimizer step sets the peak. As multiples of the weights ({format_size(weights)}), it holds: "
        f"{multiples}.",
        f"{'; '.join(options) or 'An optimizer that updates in place avoids them'}. Forecast: up to "
        f"{format_size(saving)} less.{TRY_IT}",
        temporaries,
        process.setup.step_location,
    )


def save_peak(process: Process, rank: Rank) -> Iterator[Finding]:
    if found := costly_save(process):
        save, excess = found
        made = f", made at {save.made_at}" if save.made_at not in (None, save.location) else ""
        yield finding(
            "save-peak",
            f"The save at {save.location} peaks {format_size(excess)} above training, with "
            f"{format_size(save.copied_bytes)} of copies of the state{made}.",
            SAVE_FIX,
            excess,
            save.made_at or save.location,
        )


def unused_gradients(process: Process, rank: Rank) -> Iterator[Finding]:
    if checkpoint_loads(process) and any(change.code == "state-detached" for change in broken_optimizers(process)):
        return
    for unused in {event.first: event for event in process.all(UnusedGradients)}.values():
        if unused.bytes >= max(MIB, noticeable_bytes(process)):
            evidence = "and are not cleared" if unused.changes else f"which had not changed by step {unused.step:,}"
            yield finding(
                "unused-gradients",
                f"`{unused.holder}` gets {format_size(unused.bytes)} of gradients that no optimizer uses. They are on "
                f"{counted(unused.parameters, 'parameter')}, such as `{unused.first}`, {evidence}."
                + (f" The module runs at {unused.location}." if unused.location else ""),
                "If they should not train, call requires_grad_(False) on them: eval() does not freeze. If they should, "
                "give them to the optimizer.",
                unused.bytes,
                unused.location,
                unused.holder,
                harmless=unused.bytes < _COSTLY_GRADIENTS * training_peak(process),
            )


def ddp_buckets(process: Process, rank: Rank) -> Iterator[Finding]:
    if not rank.bucket_bytes:
        return
    fix = f"{BucketViews.advice}.{TRY_IT}"
    if settings_of(process).get("gradient_as_bucket_view"):
        fix = "Nothing: the gradients are already views of them."
    elif rank.bucket_bytes < MIB:
        fix = "Nothing: that is too little to be worth a change."
    size = format_size(rank.bucket_bytes)
    message = f"DDP keeps gradient buckets on each rank, the size of the trained parameters: {size}."
    yield finding("ddp-buckets", message, fix, rank.bucket_bytes)


def rank_imbalance(ranks: list[Rank]) -> Iterator[Finding]:
    measured = sorted(
        (rank for rank in ranks if rank.peak_allocated_bytes), key=lambda rank: rank.peak_allocated_bytes or 0
    )
    if len({rank.rank for rank in measured}) < 2:
        return
    low, high = measured[0], measured[-1]
    extra = (high.peak_allocated_bytes or 0) - (low.peak_allocated_bytes or 0)
    if (high.peak_allocated_bytes or 0) > _IMBALANCE * (low.peak_allocated_bytes or 0):
        mostly = max(
            high.categories,
            key=lambda name: (high.categories[name] or 0) - (low.categories.get(name) or 0),
            default=None,
        )
        cause = f", mostly in {CATEGORIES[mostly]}" if mostly else ""
        yield finding(
            "rank-imbalance",
            f"Rank {high.rank} peaks {format_size(extra)} above rank {low.rank}{cause}.",
            "The fullest rank limits the batch. Even out the batches, and look at what only that rank keeps.",
            extra,
        )


CHECKS = [out_of_memory, empty_cache_in_loop, optimizer_temporaries, save_peak, unused_gradients, ddp_buckets]
