"""Settings that the file replaces: telling them from a run's progress, reporting them, and keeping the live ones."""

import enum
import inspect
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...base.errors import ReplacedSettingWarning
from ...base.text import clip, listing
from .job import Job

# Each setting's name, with the live object's value and the file's.
Replaced = dict[str, tuple[object, object]]

# Keeping one of these without the others would not last, or would not work.
_KEPT_TOGETHER = {
    "lr": {"initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs", "base_values", "last_lr"},
    "fused": {"foreach"},
    "foreach": {"fused"},
}
# A constructor may take these, but they say how far the run has come.
_PROGRESS = re.compile(r"(last|current|cur|global|start)_.*|step|epoch|iter|iteration|count|num_updates")
_NOT_SETTINGS = frozenset({"self", "params", "optimizer", "schedulers", "verbose", "lr_lambda"})


def kept_settings(job: Job, live: Mapping[Any, object]) -> dict[str, object]:
    """Those of a parameter group's or a state dict's entries that `keep` covers."""
    kept = {}
    for name in job.keep:
        covered = {name, *_KEPT_TOGETHER.get(name, ())}
        found = {key: value for key, value in live.items() if isinstance(key, str) and key.lstrip("_") in covered}
        found.pop("params", None)
        if found:
            job.kept.add(name)
            kept.update(found)
    return kept


def keep_in_group(group: dict[str, Any], kept: dict[str, object]) -> None:
    group.update(kept)
    if "lr" in kept and "initial_lr" in group and "initial_lr" not in kept:
        # A scheduler that is built later starts from this.
        group["initial_lr"] = kept["lr"]


def replaced_in_groups(
    job: Job, optimizer: object, before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]]
) -> Replaced:
    names = constructor_arguments(type(optimizer)) | {"lr"}
    replaced: Replaced = {}
    for old, new in zip(before, after, strict=False):
        for name in old:
            if name not in names or name not in new:
                continue
            ours, theirs = old[name], new[name]
            if f"initial_{name}" in new:
                # A scheduler moves this setting, and has recorded where it began.
                ours, theirs = old.get(f"initial_{name}", ours), new[f"initial_{name}"]
            elif _is_scheduled(job, name, ours, new):
                continue
            if name == "fused":
                ours, theirs = bool(ours), bool(theirs)
            if _differs(ours, theirs):
                replaced.setdefault(name, (ours, theirs))
    return replaced


def _is_scheduled(job: Job, name: str, ours: Any, group: dict[str, Any]) -> bool:
    """Whether a scheduler that records no starting value explains the saved one."""
    if name in ("betas", "momentum"):
        return "max_momentum" in group
    if name != "lr" or not _differs(ours, group["lr"]):
        return False
    return any(_could_lead_to(section.state, ours, group["lr"]) for section in job.index.with_role("scheduler"))


def _could_lead_to(scheduler: object, start: Any, saved: Any) -> bool:
    """ReduceLROnPlateau only multiplies by its factor, down to a floor. Any other scheduler might do anything."""
    if not isinstance(scheduler, dict) or "patience" not in scheduler:
        return True
    try:
        if float(saved) in scheduler["min_lrs"]:
            return True
        reductions = math.log(float(saved) / float(start), scheduler["factor"])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return True
    return reductions > 0 and math.isclose(reductions, round(reductions), abs_tol=1e-4)


def replaced_in_state(target: object, live: object, saved: object) -> Replaced:
    """For a scheduler or a scaler, and the schedulers inside it."""
    if not isinstance(live, dict) or not isinstance(saved, dict):
        return {}
    names = constructor_arguments(type(target))
    replaced: Replaced = {}
    for key in live:
        name = str(key).lstrip("_")
        # A value for each group is kept under the plural, as min_lr is under min_lrs.
        is_setting = name in names or name.removesuffix("s") in names
        if is_setting and key in saved and _differs(live[key], saved[key]):
            replaced[name] = live[key], saved[key]
    inner = getattr(target, "_schedulers", ()), live.get("_schedulers", ()), saved.get("_schedulers", ())
    for scheduler, ours, theirs in zip(*inner, strict=False):
        replaced |= replaced_in_state(scheduler, ours, theirs)
    return replaced


def replaced_base_rates(live: dict[str, object], saved: dict[str, object]) -> Replaced:
    ours, theirs = live.get("base_lrs"), saved.get("base_lrs")
    return {"lr": (ours, theirs)} if ours and theirs and _differs(ours, theirs) else {}


def keep_in_state(job: Job, live: object, saved: object) -> None:
    if not isinstance(live, dict) or not isinstance(saved, dict):
        return
    saved.update(kept_settings(job, live))
    for ours, theirs in zip(live.get("_schedulers", ()), saved.get("_schedulers", ()), strict=False):
        keep_in_state(job, ours, theirs)


def report_replaced(job: Job, name: str, replaced: Replaced) -> None:
    if not replaced:
        return
    changes = [f"{key} ({_text(ours)} here, {_text(theirs)} saved)" for key, (ours, theirs) in replaced.items()]
    job.warn(
        f"The checkpoint replaced {listing(changes, 10)} in {name}, so training goes on with what was saved. "
        f"To keep yours, pass keep={list(replaced)!r}.",
        ReplacedSettingWarning,
    )


def constructor_arguments(cls: type) -> frozenset[str]:
    """A setting is what the caller could have passed. Anything else that an object saves is its progress."""
    constructors = [vars(base).get("__init__") for base in cls.__mro__]
    names = {name for init in constructors if inspect.isfunction(init) for name in inspect.signature(init).parameters}
    return frozenset(name for name in names - _NOT_SETTINGS if not _PROGRESS.fullmatch(name))


def _comparable(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        return value.item()
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return value


def _differs(ours: object, theirs: object) -> bool:
    """False for values that cannot be compared, such as two objects."""
    ours, theirs = _comparable(ours), _comparable(theirs)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) != len(theirs) or any(map(_differs, ours, theirs))
    if isinstance(ours, numbers.Real) and isinstance(theirs, numbers.Real):
        # A rate that is a float32 tensor on one side has been rounded.
        return not math.isclose(ours, theirs, rel_tol=2e-7)
    simple = (type(None), str, list, numbers.Real, enum.Enum, torch.dtype)
    return isinstance(ours, simple) and isinstance(theirs, simple) and bool(ours != theirs)


def _text(value: object) -> str:
    return clip(repr(_comparable(value) if isinstance(value, torch.Tensor) else value), 60)
