"""Deciding which section of the file restores which object."""

import torch

from ...base.errors import AmbiguousError, MismatchError
from ...base.text import listing
from ..formats.sections.roles import section_at
from ..index import KeyPath, Section
from ..live.generators import StatefulGenerator
from ..live.loaders.stateful import StatefulLoader
from ..live.targets import Target
from ..live.torch_internals import is_stock
from ..tree import as_mapping, named_children
from .job import Job, Step
from .models.adapters import comes_with_another
from .models.step import ModelStep
from .optimizers.step import OptimizerStep
from .salvage import require_whole
from .stateful import SmallStep, StatefulStep, is_enabled


def named_paths(job: Job, targets: list[Target]) -> set[KeyPath]:
    """The sections that the targets name. No other target may take one because it happens to fit."""
    return {section.path for target in targets if (section := _named(job, target))}


def choose(job: Job, target: Target, taken: set[KeyPath]) -> tuple[Section, Step] | None:
    """The one section that fits. None for a disabled scaler, which has nothing to restore."""
    if target.role == "scaler" and not is_enabled(target.live):
        return None
    candidates = _candidates(job, target, taken)
    if not candidates:
        require_whole(job.index, None)
    for section in candidates:
        require_whole(job.index, section)
    if len(candidates) == 1:
        return candidates[0], _step(job, target, candidates[0])
    how = "as its name in others" if target.from_others else f"as {target.role}_key="
    fitting = [section for section in candidates if _fits(job, target, section)]
    if not fitting and any(section.is_partitioned for section in job.index.with_role("optimizer")):
        raise MismatchError(
            f"Nothing in it fits {target.name}. DeepSpeed wrote it in flat ZeRO partitions, which only DeepSpeed can "
            "load: resume with the engine's load_checkpoint(), or get the weights with its zero_to_fp32.py."
        )
    if not candidates:
        held = listing((f"{section.key!r} ({section.role})" for section in job.index.sections), 10) or "no sections"
        wanted = f"no entry {target.key!r}" if target.key else f"no {target.role} state"
        raise MismatchError(
            f"The checkpoint has {wanted} for {target.name}. It holds {held}. Give the right key {how}, or leave "
            f"{target.name} out."
        )
    if len(fitting) != 1:
        keys = listing((repr(section.key) for section in fitting or candidates), 10)
        verdict = "could each restore" if fitting else "are candidates, but none fits"
        raise AmbiguousError(f"The checkpoint's {keys} {verdict} {target.name}. Give one {how}.")
    return fitting[0], _step(job, target, fitting[0])


def _fits(job: Job, target: Target, section: Section) -> bool:
    try:
        trial = Job(job.index, parameter_names=job.parameter_names, lazy_shapes=dict(job.lazy_shapes))
        trial.matches = dict(job.matches)
        _step(trial, target, section)
    except MismatchError:
        return False
    return True


def _step(job: Job, target: Target, section: Section) -> Step:
    if isinstance(target.live, torch.nn.Module):
        return ModelStep(job, target.name, target.live, section)
    if target.role == "optimizer":
        return OptimizerStep(job, target.name, target.live, section)
    if isinstance(target.live, StatefulGenerator | StatefulLoader):
        return SmallStep(job, target.name, target.live, section)
    return StatefulStep(job, target.name, target.live, section)


def _named(job: Job, target: Target) -> Section | None:
    if target.key is not None:
        return section_at(job.index, target.key, target.role)
    # An extra may be called "scheduler" too, and hold only its settings.
    if target.from_others or target.name in (job.index.declared_roles or ()):
        return section_at(job.index, target.name, target.role)
    return None


def _candidates(job: Job, target: Target, taken: set[KeyPath]) -> list[Section]:
    index = job.index
    if named := _named(job, target):
        return [named]
    # save_checkpoint keeps the names in `others`, so a name that its file lacks is an object that was not saved.
    if target.key is not None or (target.from_others and index.header):
        return []
    free = [section for section in index.with_role(target.role) if section.path not in taken]
    free = [section for section in free if not comes_with_another(index, section)]
    if target.position and len(every := index.with_role(target.role)) == target.position[1]:
        # Order means something only in a saved list. Under separate keys it is whatever the author typed.
        listed = every[target.position[0]]
        if listed.path and isinstance(listed.path[-1], int):
            return [listed]
    if isinstance(target.live, torch.nn.Module) or (free and not _has_own_layout(target)):
        return free
    return [section for section in _with_same_keys(job, target) if section.path not in taken] or free


def _has_own_layout(target: Target) -> bool:
    """An unknown wrapper saves the inner optimizer's state inside a dict of its own."""
    if target.role != "optimizer":
        return target.role == "other"
    return not isinstance(target.live, torch.optim.Optimizer) or not is_stock(
        target.live.load_state_dict, "torch.optim."
    )


def _with_same_keys(job: Job, target: Target) -> list[Section]:
    """The entries that are laid out as the object's own state dict is."""
    try:
        keys = set(target.live.state_dict())
    except (AttributeError, RuntimeError, TypeError):
        return []
    entries = [((), job.index.root), *(((name,), node) for name, node in named_children(job.index.root).items())]
    return [
        Section(target.role, path, node, node) for path, node in entries if keys and set(as_mapping(node) or ()) == keys
    ]
