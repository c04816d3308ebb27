"""What a folder that torch.distributed.checkpoint wrote leaves to its reader: whose copy, whose stage, which groups."""

import torch

from ....base.errors import MismatchError
from ....base.text import counted, listing
from ...formats.readers.distributed_folder import (
    FlatOptimizer,
    is_flat_optimizer,
    paths_that_differ_by_rank,
    ranks_with_metadata,
    read_distributed,
    same_settings,
)
from ...formats.sections.roles import find_sections
from ...index import Section, dotted
from ...keys import is_running_statistic, unwrapped
from ...live.parallel_internals import fsdp1_units
from ...live.ranks import RankGroup
from ...live.targets import Target
from ...live.torch_internals import is_stock
from ..job import Job
from .own_state import is_asked_for


def use_own_copies(job: Job, targets: list[Target], ranks: RankGroup) -> None:
    """With `use_collectives=False` every rank saved its own copy of what is not sharded."""
    saved_ranks = ranks_with_metadata(job.index)
    if saved_ranks < 2:
        return
    if saved_ranks == ranks.world_size:
        job.index = read_distributed(job.index.path, ranks.rank)
        job.index.sections = find_sections(job.index)
        return
    paths = paths_that_differ_by_rank(job.index.path)
    for section in job.index.with_role("model", "ema", "optimizer"):
        inside = [path for path in paths if _holds(section, path) and not is_running_statistic(path[-1])]
        if inside and is_asked_for(job.index, section, targets):
            raise MismatchError(
                f"{section.label} differs by rank ({listing(map(dotted, inside), 3)}). It was saved by "
                f"{counted(saved_ranks, 'rank')}, and the world size is now {ranks.world_size}. Resume with "
                f"{counted(saved_ranks, 'rank')}, or leave it out."
            )
    if paths:
        job.warn(
            f"{listing(map(dotted, paths), 3)} differed among the {saved_ranks} ranks that saved them. Each of these "
            f"{ranks.world_size} gets rank 0's."
        )


def _holds(section: Section, path: tuple[object, ...]) -> bool:
    if not section.path and section.role != "optimizer":
        return path[0] in section.state
    return path[: len(section.path)] == section.path


def drop_other_stages(job: Job, targets: list[Target], ranks: RankGroup) -> set[str]:
    """A pipeline's folder has the weights of every stage. Gives the names of those that only other ranks have."""
    index = job.index
    own: set[str] = set()
    if index.format == "dcp" and not index.header and ranks.together:
        for target in targets:
            if target.role == "model" and not fsdp1_units(target.live):
                own.update(map(unwrapped, target.live.state_dict()))
    everywhere = {name for names in ranks.gather(list(own)) for name in names}
    elsewhere = set(ranks.broadcast(list(everywhere))) - own
    for section in index.with_role("model") if own else ():
        for key in [key for key in section.state if unwrapped(key) in elsewhere]:
            del section.state[key]
            if not section.path:
                index.root.pop(key, None)
    return elsewhere


def regroup_flat_optimizers(job: Job, targets: list[Target], elsewhere: set[str]) -> None:
    """A flattened state dict has settings for each parameter, so its groups are made to be the live optimizer's."""
    for section in job.index.with_role("optimizer"):
        saved = section.node
        if not isinstance(saved, FlatOptimizer):
            continue
        names = {unwrapped(name): name for name in saved.settings if unwrapped(name) not in elsewhere}
        for target in targets:
            if not is_asked_for(job.index, section, [target]):
                continue
            if _takes_flat_state(target):
                section.node = section.state = saved.flat
            elif groups := _groups_by_name(job, target, names):
                section.state = _regrouped(section, saved, groups)


def _takes_flat_state(target: Target) -> bool:
    """A container of optimizers, such as torchtitan's, unflattens its state itself."""
    if is_stock(target.live.load_state_dict, "torch."):
        return False
    return is_flat_optimizer(target.live.state_dict())


def _groups_by_name(job: Job, target: Target, saved_names: dict[str, str]) -> list[list[str]] | None:
    """The live groups in the file's names. None unless they are exactly the file's parameters."""
    groups = []
    for group in getattr(target.live, "param_groups", ()):
        params: list[torch.Tensor] = group["params"]
        names = group.get("param_names") or [job.parameter_names.get(param, "") for param in params]
        groups.append([unwrapped(name) for name in names])
    if not all(groups) or {name for group in groups for name in group} != set(saved_names):
        return None
    return [[saved_names[name] for name in group] for group in groups]


def _regrouped(section: Section, saved: FlatOptimizer, groups: list[list[str]]) -> dict[str, object]:
    for first, *rest in groups:
        for name in rest:
            if not same_settings(saved.settings[first], saved.settings[name]):
                raise MismatchError(
                    f"{section.label} has different settings for {first} and {name}, which are in one group here. "
                    "Build the optimizer as it was when saved."
                )
    return {
        "state": {name: saved["state"][name] for group in groups for name in group if name in saved["state"]},
        "param_groups": [{**saved.settings[group[0]], "params": group} for group in groups],
    }
