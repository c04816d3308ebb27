"""Which saved weight each entry of an optimizer's state belongs to."""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from ....base.dtypes import is_floating
from ...index import Index, SavedTensor, Section
from ...keys import is_running_statistic, unwrapped
from ...optimizer_kinds import COUNTER_KEYS, PARAMETER_SHAPED_KEYS, saved_names
from ...tree import view_identity


def distinct_weights(section: Section) -> dict[str, SavedTensor]:
    first: dict[Hashable, tuple[str, SavedTensor]] = {}
    for key, value in section.state.items():
        if isinstance(value, SavedTensor) and isinstance(key, str):
            first.setdefault(view_identity(value), (key, value))
    return dict(first.values())


def may_train(key: str, weight: SavedTensor) -> bool:
    """Whether an entry of a module's state dict may be a parameter."""
    return not is_running_statistic(key) and (is_floating(weight.dtype) or weight.dtype.startswith("complex"))


def moments(entry: object) -> dict[Any, SavedTensor]:
    items = entry.items() if isinstance(entry, dict) else ()
    return {key: value for key, value in items if isinstance(value, SavedTensor) and key not in COUNTER_KEYS}


def parameter_shape(entry: object) -> tuple[int, ...] | None:
    """The shape of the parameter that an entry of an optimizer's state is for, where the entry shows it."""
    return next((moment.shape for key, moment in moments(entry).items() if key in PARAMETER_SHAPED_KEYS), None)


def pair_state(index: Index, optimizer: Section, weights: dict[str, SavedTensor]) -> dict[Any, str]:
    """Saved id to weight's key: by name where names were saved, and otherwise the next weight of the same shape."""
    by_name = {unwrapped(key): key for key in weights}
    by_shape: dict[tuple[int, ...], deque[str]] = defaultdict(deque)
    for key, weight in weights.items():
        if may_train(key, weight):
            by_shape[weight.shape].append(key)
    recorded = index.parameter_names(optimizer)
    pairs = {}
    for number, group in enumerate(optimizer.state["param_groups"]):
        for saved_id, name in zip(group["params"], saved_names(group, number, recorded), strict=True):
            state = moments(optimizer.state["state"].get(saved_id))
            if isinstance(name, str) and unwrapped(name) in by_name:
                pairs[saved_id] = by_name[unwrapped(name)]
            elif state and (same_shape := by_shape[max(state.values(), key=lambda value: value.numel).shape]):
                pairs[saved_id] = same_shape.popleft()
    return pairs
