"""Whether the saved optimizer state can continue the run, and whether it is there more than once."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...base.findings import Finding, finding
from ...base.text import counted, format_size, listing
from ...checkpoints.formats.scalars import step_counters
from ...checkpoints.formats.sections.pairing import distinct_weights, may_train, moments, parameter_shape
from ...checkpoints.formats.sections.state_dicts import optimizer_state
from ...checkpoints.index import Index, Placeholder, SavedTensor, Section, dotted, key_text
from ...checkpoints.optimizer_kinds import COUNTER_KEYS, PARAMETER_SHAPED_KEYS
from ...checkpoints.tree import as_mapping, named_children, storages, tensors, walk
from .contents import Check, Evidence

_PAST = re.compile(r"(?<![a-z])(history|old|older|prev|previous|past|stale|backups?|snapshots)(?![a-z])")
_SCHEDULER_NAME = re.compile(r"sched", re.IGNORECASE)
_RNG_NAME = re.compile(r"rng|random", re.IGNORECASE)


def optimizer_in_scheduler(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    for section in index.with_role("scheduler"):
        dragged = [node for _, node in walk(section.node) if isinstance(node, Placeholder) and optimizer_state(node)]
        if dragged and index.with_role("optimizer"):
            nbytes = sum(storage.nbytes for storage in storages(dragged))
            yield finding(
                "duplicate-state",
                f"{section.key} holds a whole pickled {dragged[0].name}, with {format_size(nbytes)} of parameters "
                "and state. Loading it gives the scheduler a second optimizer, which keeps those tensors alive.",
                "Leave the optimizer out of the scheduler's state_dict(). safe_resume() keeps the scheduler's own. "
                f"{evidence.repair_command} writes a copy without it.",
                nbytes,
            )


def stale_optimizers(index: Index) -> Iterator[tuple[list[Section], list[Section]]]:
    """For each optimizer that has them: its stale states, and those in use.

    Optimizers that look alike are ordinary: twin networks, two losses, one for each rank. A history is not.
    """
    alike: dict[object, list[Section]] = {}
    for optimizer in _every_optimizer(index):
        alike.setdefault(_layout(optimizer), []).append(optimizer)
    for copies in alike.values():
        stale = _stale_among(copies, index) if len(copies) > 1 else []
        in_use = [copy for copy in copies if copy not in stale]
        if _wasted_bytes(stale, in_use):
            yield stale, in_use


def _wasted_bytes(stale: list[Section], in_use: list[Section]) -> int:
    wasted = storages([copy.node for copy in stale]).keys() - storages([copy.node for copy in in_use]).keys()
    return sum(storage.nbytes for storage in wasted)


def stale_copies(evidence: Evidence) -> Iterator[Finding]:
    for stale, in_use in stale_optimizers(evidence.index):
        nbytes = _wasted_bytes(stale, in_use)
        yield finding(
            "duplicate-state",
            f"Beside {in_use[-1].key}, it holds {counted(len(stale), 'stale state')} of the same optimizer, "
            f"{format_size(nbytes)} in all: {listing((copy.key for copy in stale), 3)}. torch.load loads every "
            "one, and a resume needs only the latest.",
            "Save only the latest optimizer state. Do not carry the loaded one into the next checkpoint. "
            f"{evidence.repair_command} writes a copy without the rest.",
            nbytes,
        )


def _every_optimizer(index: Index) -> Iterator[Section]:
    """Also those in save_checkpoint's extras, which are not searched for sections."""
    yield from index.with_role("optimizer")
    for section in index.with_role("other") if index.header else []:
        for path, node in walk(section.node):
            if isinstance(node, dict) and (state := optimizer_state(node)):
                yield Section("optimizer", (*section.path, *path), node, state)


def _layout(optimizer: Section) -> object:
    return tuple(
        frozenset((key_text(key), moment.shape) for key, moment in moments(entry).items())
        for entry in optimizer.state["state"].values()
    )


def _stale_among(copies: list[Section], index: Index) -> list[Section]:
    named_as_past = [copy for copy in copies if _PAST.search(copy.key.lower())]
    if len(named_as_past) == len(copies):
        return copies[:-1]
    if named_as_past:
        return named_as_past
    if _are_records_of_one_list(copies) and _fit_one_model_only(copies[0], index):
        return copies[:-1]
    return []


def _are_records_of_one_list(copies: list[Section]) -> bool:
    """As in log[0]["optimizer"] and log[1]["optimizer"]. A bare list of optimizers is how several are saved."""
    patterns = {dotted(tuple("#" if type(key) is int else key for key in copy.path)) for copy in copies}
    pattern = patterns.pop()
    return not patterns and "#." in pattern and not re.search(r"rank|shard|worker|client|optimizers", pattern.lower())


def _fit_one_model_only(optimizer: Section, index: Index) -> bool:
    """The saved weights account for one such optimizer, and not for two."""
    weights = Counter(weight.shape for model in index.with_role("model") for weight in distinct_weights(model).values())
    shapes = (parameter_shape(entry) for entry in optimizer.state["state"].values())
    needed = Counter(shape for shape in shapes if shape is not None)
    return needed <= weights and not needed + needed <= weights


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
    lacking = [] if roles & {"model", "ema"} or any(item.is_partitioned for item in optimizers) else ["model"]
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
                f"{evidence.repair_command} writes a copy without this state.",
                nbytes,
            )


def unlisted_entries(optimizer: Section) -> dict[Any, Any]:
    """Some optimizers keep state of their own under a name, beside their parameters'. That is no orphan."""
    # A pickled optimizer keys its state by the parameters themselves, which only the saved node still shows.
    saved = named_children(optimizer.node)
    if optimizer.is_partitioned or "param_groups" not in saved:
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
    weights = {key: weight.shape for key, weight in distinct_weights(models[0]).items() if may_train(key, weight)}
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
    optimizer_in_scheduler,
    stale_copies,
]
