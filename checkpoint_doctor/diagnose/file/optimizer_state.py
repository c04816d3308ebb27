"""Whether the saved optimizer state can continue the run."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...core.dtypes import is_floating
from ...core.finding import Finding, finding
from ...core.index import Index, SavedTensor, Section, key_text
from ...core.optimizers import COUNTER_KEYS, PARAMETER_SHAPED_KEYS
from ...core.text import counted, format_size, listing
from ...core.tree import as_mapping, named_children, storages, tensors, walk
from ...formats.scalars import step_counters
from ...formats.sections.pairing import distinct_weights, moments, parameter_shape
from .evidence import REPAIR, Check, Evidence

_SCHEDULER_NAME = re.compile(r"sched", re.IGNORECASE)
_RNG_NAME = re.compile(r"rng|random", re.IGNORECASE)


def _named(optimizer: Section) -> str:
    return optimizer.key or "the optimizer"


def no_optimizer_state(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    has_weights = any(next(tensors(section.node), None) for section in index.with_role("model", "ema"))
    if has_weights and not index.with_role("optimizer") and not index.damage:
        yield finding(
            "no-optimizer-state",
            "It holds weights but no optimizer state. Training resumed from it alone starts its optimizer again.",
            "That is fine for inference or fine-tuning. To continue a run exactly, use save_checkpoint(path, "
            "model, optimizer).",
        )


def lacking_for_exact_resume(index: Index) -> list[str]:
    """Roles. Only a damaged checkpoint may have had what it lacks, and one of weights alone is not for resuming."""
    optimizers, roles = index.with_role("optimizer"), {section.role for section in index.sections}
    if not optimizers or index.damage:
        return []
    lacking = [] if roles & {"model", "ema"} or any(item.state.get("partitioned") for item in optimizers) else ["model"]
    # Every scheduler of torch's leaves this in the optimizer's groups.
    was_scheduled = any("initial_lr" in group for item in optimizers for group in item.state["param_groups"])
    if was_scheduled and "scheduler" not in roles and not _has_key(index, _SCHEDULER_NAME):
        lacking.append("scheduler")
    if "rng" not in roles and not _has_key(index, _RNG_NAME):
        lacking.append("rng")
    return lacking


def _has_key(index: Index, name: re.Pattern[str]) -> bool:
    """State in a form that is not recognised still has a telling name."""
    return any(
        isinstance(key, str) and name.search(key) and value
        for _, node in walk(index.root)
        for key, value in (as_mapping(node) or {}).items()
        if not isinstance(value, str | int | float)
    )


def state_of_no_parameter(evidence: Evidence) -> Iterator[Finding]:
    for optimizer in evidence.index.with_role("optimizer"):
        if orphans := unlisted_entries(optimizer):
            nbytes = sum(storage.nbytes for storage in storages(list(orphans.values())))
            yield finding(
                "orphan-state",
                f"{format_size(nbytes)} of state in {_named(optimizer)} belongs to no parameter in its param_groups "
                f"(the entries {listing(map(key_text, orphans), 3)}). load_state_dict keeps it in memory, no step "
                "uses it, and it is saved again.",
                "When you remove or replace a parameter, also delete optimizer.state[parameter]. If these "
                "parameters should still train, put them back in a group. "
                f"{REPAIR} writes a copy without this state.",
                nbytes,
            )


def unlisted_entries(optimizer: Section) -> dict[Any, Any]:
    """Some optimizers keep state of their own under a name, beside their parameters'. That is no orphan."""
    # A pickled optimizer keys its state by the parameters themselves, which only the saved node still shows.
    saved = named_children(optimizer.node)
    if optimizer.state.get("partitioned") or "param_groups" not in saved:
        return {}
    listed = {saved_id for group in saved["param_groups"] for saved_id in group["params"]}
    has_names = any(isinstance(saved_id, str) for saved_id in listed)
    orphans = {}
    for key, entry in (as_mapping(saved.get("state")) or {}).items():
        if key in listed or not moments(entry):
            continue
        is_parameters_key = isinstance(key, SavedTensor) or type(key) is int
        if is_parameters_key or (has_names and parameter_shape(entry) is not None):
            orphans[key] = entry
    return orphans


def state_of_a_replaced_parameter(evidence: Evidence) -> Iterator[Finding]:
    """A layer that was resized after the optimizer was made.

    State with no weight of its shape is ordinary: a loss has parameters too, and part of a model may be left out. So
    most of the state must fit the model, and the rest must pair off with the rest of the weights.
    """
    models, optimizers = evidence.index.with_role("model"), evidence.index.with_role("optimizer")
    if len(models) != 1 or len(optimizers) != 1:
        return
    entries = [entry for entry in optimizers[0].state["state"].values() if parameter_shape(entry) is not None]
    # An optimizer with keys of its own may keep its moments in a smaller space, as GaLore does.
    if not all(set(entry) <= PARAMETER_SHAPED_KEYS | COUNTER_KEYS for entry in entries):
        return
    weights = {
        key: weight.shape
        for key, weight in distinct_weights(models[0]).items()
        if is_floating(weight.dtype) and not key.endswith(("running_mean", "running_var"))
    }
    state_shapes = Counter(parameter_shape(entry) or () for entry in entries)
    spare_state = list((state_shapes - Counter(weights.values())).elements())
    spare_weights = list((Counter(weights.values()) - state_shapes).elements())
    if not spare_state or len(spare_state) != len(spare_weights) or 2 * len(spare_state) > len(entries):
        return
    if all(map(_differ_in_one_size, spare_state, spare_weights)):
        key = next(key for key, shape in reversed(weights.items()) if shape == spare_weights[0])
        yield finding(
            "orphan-state",
            f"There is state in {_named(optimizers[0])} for a parameter of shape {list(spare_state[0])}, which the "
            f"saved model does not have. It has {key} of shape {list(spare_weights[0])} instead. If that layer was "
            "replaced after the optimizer was made, the new one is not being trained, and the state does not fit it.",
            "Make the optimizer after the last change to the model's layers. To use this file, restore the weights "
            "only.",
        )


def _differ_in_one_size(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(one) == len(other) and sum(a != b for a, b in zip(one, other, strict=True)) == 1


def state_underflow(evidence: Evidence) -> Iterator[Finding]:
    if found := sorted(evidence.underflow, key=lambda item: -item.lost_values):
        lost = sum(item.lost_values for item in found)
        yield finding(
            "state-underflow",
            f"float16 rounded {counted(lost, 'second moment')} to zero, in "
            f"{listing((item.name for item in found), 3)}. The optimizer divides by their roots, so the first steps "
            "after a resume can be far too large.",
            "Keep and save optimizer state in float32 or bfloat16. Casting this file back cannot repair it: resume "
            "its weights with a new optimizer, and warm the learning rate up.",
        )


def saved_in_mid_step(evidence: Evidence) -> Iterator[Finding]:
    """A step goes through the parameters in order, so a save inside it leaves the first ones exactly one ahead.

    Any other pattern is ordinary: layers that were unfrozen later, or experts that some batches do not reach.
    """
    for optimizer in evidence.index.with_role("optimizer"):
        counters = step_counters(optimizer)
        counts = [evidence.scalars.number(counter) for _, counter in counters]
        if not counts or counts[0] is None:
            continue
        high, ahead = counts[0], counts.count(counts[0])
        behind = len(counts) - ahead
        if not behind or counts[ahead:] != [high - 1] * behind:
            continue
        finished = _scheduler_steps(evidence)
        state = optimizer.state["state"]
        splits_a_layer = _are_weight_and_bias(state[counters[ahead - 1][0]], state[counters[ahead][0]])
        is_certain = splits_a_layer or high - 1 in finished
        if not splits_a_layer and high in (*finished, evidence.progress.run_step, evidence.progress.step):
            continue
        seen = (
            f"In {_named(optimizer)}, the first {counted(ahead, 'parameter')} had taken step {high:,.0f} and the "
            f"other {behind:,} had not."
        )
        if is_certain:
            cause = "It was saved in the middle of optimizer.step(), so it is a state that the run was never in."
        else:
            cause = "Either it was saved in the middle of optimizer.step(), or those had no gradient on just one step."
        yield finding(
            "inconsistent-state",
            f"{seen} {cause}",
            "Save between steps: let a signal handler or another thread only set a flag, and save from the training "
            "loop. For an exact resume, use an earlier checkpoint.",
            harmless=not is_certain,
        )


def _scheduler_steps(evidence: Evidence) -> list[object]:
    """A scheduler that steps after the optimizer has counted only the steps that finished."""
    schedulers = evidence.index.with_role("scheduler")
    return [evidence.scalars.number(named_children(section.state).get("last_epoch")) for section in schedulers]


def _are_weight_and_bias(first_entry: object, second_entry: object) -> bool:
    """The two get their gradients together, so nothing but an unfinished step parts their counts."""
    weight, bias = parameter_shape(first_entry), parameter_shape(second_entry)
    return weight is not None and len(weight) > 1 and bias == weight[:1]


CHECKS: list[Check] = [
    no_optimizer_state,
    state_of_no_parameter,
    state_of_a_replaced_parameter,
    state_underflow,
    saved_in_mid_step,
]
