"""Compares two runs step by step, and tells rounding noise from a real difference.

A recording knows more or less of a step: its loss, its fingerprint, or all that is followed after a save or a load.
One comparison serves them all, on what both runs know.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..recording.events import Fingerprint, Setup, Step
from ..recording.reader import Process, Recording
from ..recording.state_events import Update
from .processes import by_rank
from .training_state import Key, State, TrackedRun, shadow_keys
from .values import differs

# Kernels that add in no fixed order move a loss and a gradient by at most about this much, even in bfloat16.
LOSS_NOISE, _GRADIENT_NOISE = 1e-3, 2e-2
# A sum in another order moves a float32 loss by less than this.
_SAME_LOSS = 1e-4
# As a share of how far the update moved the state.
_STATE_NOISE = 0.1
# Training then amplifies the noise. Past the limit, two gradients are as unlike as those of two batches.
_GROWTH_PER_UPDATE, _MOST_GRADIENT_NOISE = 4.0, 0.5

# What can differ, in the order in which a step comes to it.
STARTING_WEIGHTS, RNG = "starting weights", "RNG"
INPUTS, LOSS, RATE, GRADIENTS, STATE = "inputs", "loss", "learning rate", "gradients", "state"
ORDER = (STARTING_WEIGHTS, INPUTS, RNG, LOSS, RATE, GRADIENTS, STATE)


@dataclass
class Difference:
    # Counted from 1, within the stretch.
    step: int
    what: str
    is_rounding: bool = False
    # Of the inputs: whether the first differs, which is the batch itself. The others may be state that is passed in.
    in_batch: bool = False
    # Of the state.
    keys: list[Key] = field(default_factory=list)
    # Of the losses: the largest difference, as a share of their size.
    gap: float = 0.0


@dataclass
class _StepValues:
    """Each is None or empty where it was not recorded."""

    number: int
    inputs: list[str]
    losses: list[float]
    rates: list[float]
    gradients: object
    gradient_sample: list[float] = field(default_factory=list)
    starting_weights: int | None = None
    rng: int | None = None
    weights: int | None = None


def _of_update(update: Update) -> _StepValues:
    return _StepValues(
        update.step, update.inputs, update.losses, update.rates, update.gradients, update.gradient_sample
    )


def _of_step(number: int, step: Step) -> _StepValues:
    prints = step.fingerprint or Fingerprint()
    inputs = [] if prints.inputs is None else [str(prints.inputs)]
    losses, rates = ([] if value is None else [value] for value in (step.loss, step.lr))
    return _StepValues(
        number, inputs, losses, rates, prints.gradients, [], prints.weights_before, prints.rng, prints.weights
    )


def compare_steps(a: TrackedRun, b: TrackedRun) -> list[Difference]:
    """In the order in which they arise."""
    found: list[Difference] = []
    setup = a.process.last(Setup)
    shadows = shadow_keys(a)
    noisy_since = None
    for number, (one, other) in enumerate(zip(a.updates, b.updates, strict=False)):
        if one.gradients != other.gradients and noisy_since is None:
            noisy_since = number
        growth = _GROWTH_PER_UPDATE ** min(20, number - (number if noisy_since is None else noisy_since))
        allowance = growth if _can_be_noisy(one, setup) else 0.0
        noisy_before = noisy_since not in (None, number)
        found += _in_step(_of_update(one), _of_update(other), True, allowance, noisy_before)
        if number + 1 in a.after and number + 1 in b.after:
            states = a.after.get(number, {}), a.after[number + 1], b.after[number + 1]
            found += _in_state(one.step, *states, shadows, allowance, same_gradients=noisy_since is None)
    return found


def _can_be_noisy(update: Update, setup: Setup | None) -> bool:
    # With three ranks or more, the order of a sum over ranks changes once DDP has rebuilt its buckets.
    return update.on_gpu or (setup is not None and setup.world_size > 2)


def first_real(differences: list[Difference]) -> Difference | None:
    return next((item for item in differences if not item.is_rounding), None)


def _gradient_gap(a: Update | _StepValues, b: Update | _StepValues) -> float:
    """As a share of the size of the first one's gradients."""
    return _distance(a.gradient_sample, b.gradient_sample) / (_size(a.gradient_sample) or 1)


def _in_step(
    a: _StepValues, b: _StepValues, has_idle_passes: bool, allowance: float = 0.0, noisy_before: bool = False
) -> Iterator[Difference]:
    """An idle pass is a warm-up, an evaluation or the end of the step before. Equal gradients show that it was one."""
    step, gap = a.number, _gradient_gap(a, b)
    gradients_near = gap < allowance * _GRADIENT_NOISE
    if _differ(a.starting_weights, b.starting_weights):
        yield Difference(step, STARTING_WEIGHTS)
    if a.gradients != b.gradients or not has_idle_passes:
        inputs = list(zip(reversed(a.inputs), reversed(b.inputs), strict=False))
        if any(one != other for one, other in inputs):
            # Inputs that another model made carry its noise.
            is_rounding = noisy_before and gradients_near and gap < _MOST_GRADIENT_NOISE
            in_batch = any(one.partition(":")[0] != other.partition(":")[0] for one, other in inputs)
            yield Difference(step, INPUTS, is_rounding, in_batch)
        losses = list(zip(reversed(a.losses), reversed(b.losses), strict=False))
        if any(_differ(one, other) for one, other in losses):
            tolerance = allowance * LOSS_NOISE
            near = all(math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100) for one, other in losses)
            # Generators that differ matter only once they change a result.
            what = RNG if _differ(a.rng, b.rng) else LOSS
            yield Difference(step, what, near, gap=max(_relative_gap(*pair) for pair in losses))
    if a.rates and b.rates and a.rates != b.rates:
        near = allowance > 0 and noisy_before and _distance(a.rates, b.rates) < LOSS_NOISE * _size(a.rates) / 100
        yield Difference(step, RATE, near)
    if _differ(a.gradients, b.gradients):
        yield Difference(step, GRADIENTS, gradients_near)
    if _differ(a.weights, b.weights):
        yield Difference(step, STATE)


def _in_state(
    step: int, before: State, a: State, b: State, shadows: set[Key], allowance: float, same_gradients: bool
) -> Iterator[Difference]:
    by_holder: dict[str, list[Key]] = {}
    for key, entry in a.items():
        is_tensor_state = entry.value.kind in ("weights", "buffers", "optimizer-state") and not entry.value.incidental
        # What was unlike from the start, and never changes, is not the steps' doing.
        moved = key not in before or differs(before[key].value, entry.value)
        if (is_tensor_state or key in shadows) and moved and key in b and differs(entry.value, b[key].value):
            by_holder.setdefault(key[0], []).append(key)
    for keys in by_holder.values():
        # Adam turns the noise in a gradient that is nearly zero into a full step, so the gradients decide.
        is_stepped = any(a[key].value.stepped or a[key].value.kind == "optimizer-state" for key in keys)
        gap = math.hypot(*(_distance(a[key].value.sample, b[key].value.sample) for key in keys))
        move = math.hypot(*(_distance(a[key].value.sample, before[key].value.sample) for key in keys if key in before))
        near = gap <= allowance * _STATE_NOISE * move or (is_stepped and not same_gradients)
        yield Difference(step, STATE, allowance > 0 and near, keys=keys)


def differ_only_in_last_digits(a: Update, b: Update) -> bool:
    # A backward pass may start from a tensor that is no scalar, and then there is no loss to go by.
    same_losses = all(math.isclose(x, y, rel_tol=_SAME_LOSS) for x, y in zip(a.losses, b.losses, strict=False))
    return same_losses and _gradient_gap(a, b) < _GRADIENT_NOISE


def compare_fingerprints(shared: Iterable[tuple[Step, Step]], after_resume: bool = False) -> Iterator[Difference]:
    """For recorded steps that are lined up. Checksums cannot tell rounding from a real difference."""
    for number, (a, b) in enumerate(shared, 1):
        yield from _in_step(_of_step(number, a), _of_step(number, b), after_resume and number == 1)


def loss_gap(a: Recording, b: Recording) -> float | None:
    """The largest relative difference between their losses. None where they have none to compare."""
    theirs = by_rank(b)
    shared = [
        (one, other)
        for rank, process in by_rank(a).items()
        for one, other in zip(process.all(Step), theirs.get(rank, Process()).all(Step), strict=False)
        if one.loss is not None and other.loss is not None
    ]
    return max((item.gap for item in compare_fingerprints(shared)), default=0.0) if shared else None


def _relative_gap(a: float, b: float) -> float:
    if a == b or not _differ(a, b):
        return 0
    return abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a) and math.isfinite(b) else math.inf


def _differ(a: object, b: object) -> bool:
    # As text, so that NaN equals NaN.
    return a is not None and b is not None and repr(a) != repr(b)


def _distance(a: list[float] | None, b: list[float] | None) -> float:
    gaps = (one - other for one, other in zip(a or (), b or (), strict=False))
    return _size(list(gaps))


def _size(numbers: list[float]) -> float:
    return math.hypot(*filter(math.isfinite, numbers))
