"""Optimizer settings that a load replaced, or that differ between two runs."""

from collections.abc import Iterator
from typing import NamedTuple

from ..base.text import listing
from ..recording.events import Setting
from ..recording.memory_events import OPTIMIZER_STATE, TEMPORARIES, OptimizerLoad, OptimizerMakeup, TrainingConfig
from ..recording.reader import Process
from .config_diff import Change, Pair

_RATES = ("lr", "initial_lr")
Group = dict[str, Setting]


class _Replaced(NamedTuple):
    key: str
    wanted: Setting
    saved: Setting
    is_doubtful: bool


def overwritten_settings(pair: Pair) -> Iterator[Change]:
    """Those that the run's script chose, that its load replaced, and that its steps then used.

    With an empty baseline, this is what the run shows by itself.
    """
    makeup = pair.run.last(TrainingConfig)
    partners = {mine.identity: theirs for mine, theirs in pair.optimizers()}
    for optimizer in makeup.optimizers if makeup else ():
        loads = [load for load in pair.run.all(OptimizerLoad) if load.identity == optimizer.identity]
        replaced = list(_replaced(optimizer, loads, partners.get(optimizer.identity))) if loads else []
        if not replaced:
            continue
        by_key = {item.key: item for item in reversed(replaced)}
        items = sorted(by_key.values(), key=lambda item: (item.is_doubtful, item.key))
        wanted = ", ".join(f"{item.key}={item.wanted!r}" for item in items)
        saved = ", ".join(f"{item.key}={item.saved!r}" for item in items)
        keys = ", ".join(f'"{item.key}"' for item in items)
        yield Change(
            "settings-overwritten",
            f"the load at {loads[-1].location} replaced {optimizer.kind}'s {wanted} with the saved {saved}",
            "To keep the script's values, put them into the saved param_groups before the load, or use "
            f"safe_resume(..., keep=[{keys}]).",
            loads[-1].location,
            (OPTIMIZER_STATE, TEMPORARIES) if any(map(_is_switch, items)) else (),
            is_doubtful=all(item.is_doubtful for item in items),
        )


def _is_switch(item: _Replaced) -> bool:
    """One that selects an implementation or turns state on, as fused, amsgrad and momentum=0 do."""
    return item.key not in (*_RATES, "weight_decay") and bool(item.wanted) != bool(item.saved)


def _replaced(
    optimizer: OptimizerMakeup, loads: list[OptimizerLoad], partner: OptimizerMakeup | None
) -> Iterator[_Replaced]:
    scheduled = {*optimizer.varying, *(partner.varying if partner else ())}
    groups = zip(loads[0].before, loads[-1].after, optimizer.groups, strict=False)
    for number, (before, after, used) in enumerate(groups):
        fresh = partner.groups[number] if partner and number < len(partner.groups) else None
        if fresh and "initial_lr" in fresh and "initial_lr" not in before and fresh["initial_lr"] == before.get("lr"):
            # The scheduler is built after the load, and keeps the saved initial rate.
            before = {**before, "initial_lr": fresh["initial_lr"]}
        for key, wanted in before.items():
            saved = after.get(key)
            # Under a scheduler, the saved rate is where the schedule had got to.
            is_scheduled = key in scheduled or (key == "lr" and "initial_lr" in used)
            if is_scheduled or _same(wanted, saved) or not _same(saved, used.get(key)):
                continue
            is_default = key in loads[0].at_default
            if is_default and fresh is not None and _same(saved, fresh.get(key)):
                # The script leaves it to the checkpoint.
                continue
            is_doubtful = (is_default and fresh is None) or _may_be_a_schedule(key, wanted, saved, fresh)
            yield _Replaced(key, wanted, saved, is_doubtful)


def _may_be_a_schedule(key: str, wanted: Setting, saved: Setting, fresh: Group | None) -> bool:
    """A script may set its rate by hand now and then, and a plateau scheduler leaves no mark in the groups."""
    if key != "lr":
        return False
    is_higher = isinstance(saved, int | float) and isinstance(wanted, int | float) and saved > wanted
    return fresh is None or not is_higher


def _same(a: Setting, b: Setting) -> bool:
    """A switch that is None is as good as off."""
    return a == b or (a in (None, False) and b in (None, False))


def other_settings(pair: Pair) -> Iterator[Change]:
    """Switches that differ between the runs, whatever the reason. They can explain a difference in memory."""
    for mine, theirs in pair.optimizers():
        groups = zip(mine.groups, theirs.groups, strict=False)
        differing = {
            key: (value, other.get(key))
            for group, other in groups
            for key, value in group.items()
            if _is_switch(_Replaced(key, value, other.get(key), True))
        }
        if differing:
            sides = [listing(f"{key}={values[side]!r}" for key, values in differing.items()) for side in (0, 1)]
            yield Change(
                "settings-overwritten",
                f"{mine.kind} has {pair.versus(*sides)}",
                "Give the optimizer the same settings in both runs, and set them again after any load.",
                explains=(OPTIMIZER_STATE, TEMPORARIES),
                is_doubtful=True,
            )


def overwritten_in(process: Process) -> Iterator[Change]:
    return overwritten_settings(Pair(process, Process()))
