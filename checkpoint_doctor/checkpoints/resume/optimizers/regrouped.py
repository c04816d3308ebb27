"""The settings and the schedule of each live group, also where it is not one of the saved groups."""

from numbers import Real
from typing import Any

from ..settings import constructor_arguments
from .pairing import Pairing, StateMatch

# Where the schedulers of torch and timm keep one value for each group.
_PER_GROUP = {"base_lrs", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums", "base_values"}


def merged_groups(
    optimizer: Any, saved: list[dict[str, Any]], pairing: Pairing, origins: list[int | None]
) -> list[dict[str, Any]]:
    """The groups to load, with `params` and `param_names` in the live order."""
    sources = {ours.group: theirs.group for ours, theirs in reversed(pairing.pairs.items())}
    saved_names = [name for group in saved for name in group.get("param_names") or [None] * len(group["params"])]
    groups, start = [], 0
    for number, (live, origin) in enumerate(zip(optimizer.param_groups, origins, strict=True)):
        if origin is not None:
            group = dict(saved[origin])
        else:
            group = _new_group(optimizer, live, saved[sources.get(number, 0)], has_state=number in sources)
        slots = pairing.live[start : start + len(live["params"])]
        start += len(slots)
        group["params"] = [slot.position for slot in slots]
        group.pop("param_names", None)
        positions = [pairing.pairs[slot].position for slot in slots if slot in pairing.pairs]
        names = [name for position in positions for name in saved_names[position : position + 1] if name]
        if "param_names" in live:
            group["param_names"] = live["param_names"]
        elif names and len(names) == len(slots) and (pairing.is_unchanged or not pairing.gained):
            group["param_names"] = names
        groups.append(group)
    return groups


def _new_group(optimizer: Any, live: dict[str, Any], source: dict[str, Any], has_state: bool) -> dict[str, Any]:
    """It keeps its own settings, but is as far into the run as `source`, the saved group that it is nearest to."""
    group = dict(live)
    if has_state:
        # Some optimizers count steps in the group. What no constructor takes is such progress.
        counters = set(getattr(optimizer, "defaults", ())) - constructor_arguments(type(optimizer)) - {"lr"}
        group |= {key: value for key, value in source.items() if key in counters or (key == "step" and key not in live)}
    rates: list[Any] = [live.get("initial_lr"), source.get("initial_lr"), source.get("lr")]
    if all(isinstance(rate, Real) for rate in rates) and rates[1]:
        # Many schedulers only multiply the last rate, and would never catch up.
        start, saved_start, saved_now = rates
        group["lr"] = saved_now if start == saved_start else start * saved_now / saved_start
    return group


def regrouped_scheduler(live: dict[str, Any], saved: dict[str, Any], match: StateMatch) -> dict[str, Any]:
    """A scheduler's saved state, with a value for each of the groups that its optimizer has now."""
    state = dict(saved)
    for key in _PER_GROUP & set(saved) & set(live):
        ours, theirs = live[key], saved[key]
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(match.origins):
            state[key] = [
                own if origin is None or origin >= len(theirs) else theirs[origin]
                for own, origin in zip(ours, match.origins, strict=True)
            ]
    if "_last_lr" in saved:
        state["_last_lr"] = [group["lr"] for group in match.groups]
    if "_schedulers" in saved and "_schedulers" in live:
        inner = zip(live["_schedulers"], saved["_schedulers"], strict=False)
        state["_schedulers"] = [regrouped_scheduler(ours, theirs, match) for ours, theirs in inner]
    return state
