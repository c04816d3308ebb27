"""Refuses checkpoints that each fit their own rank, and that together are no state which the job ever had.

Ranks may rightly read different files, such as one each, or copies on their own disks. So contents are compared,
and never paths.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ....base.errors import MismatchError
from ...formats.scalars import Scalars, read_progress
from ...index import CompoundTensor, Index, Section, dotted
from ...keys import WORLD_SIZE, unwrapped
from ...live.ranks import RankGroup
from ...live.targets import Target, parameters_of
from ...live.torch_internals import is_dtensor, place_in_mesh
from ...storage.paths import split
from ...tree import storages, tensors
from ..job import Job
from .own_state import is_asked_for


@dataclass
class _Given:
    """What one rank was given. Each digest is empty where there is nothing of the kind."""

    path: str
    contents: str
    # save_checkpoint wrote it for all ranks together.
    is_of_whole_job: bool
    progress: dict[str, float | None]
    # The weights that DDP needs alike on every rank.
    replicated: str


def check_ranks_agree(job: Job, targets: list[Target], ranks: RankGroup) -> None:
    if not ranks.together:
        return
    every = [_Given(**given) for given in ranks.gather(_given(job.index, targets, ranks))]
    for rank, given in enumerate(every):
        if difference := _difference(every[0], given):
            raise MismatchError(
                f"The ranks were given different checkpoints: rank 0 has {every[0].path} and rank {rank} has "
                f"{given.path}, and {difference}. Check that every node sees the same files. If the ranks train "
                "separate models, pass collective=False."
            )


def refuse_another_ranks_shards(index: Index, target: Target, section: Section) -> None:
    """They have the right shape on any rank. Each says whose it is, so the other ranks need not be asked."""
    if not any(name.endswith(".DTensor") for name in index.globals):
        return
    buffers = target.live.buffers() if isinstance(target.live, nn.Module) else ()
    own = {place_in_mesh(tensor) for tensor in (*parameters_of(target), *buffers) if is_dtensor(tensor)}
    for path, saved in tensors(section.state):
        if isinstance(saved, CompoundTensor) and saved.is_one_ranks_shard and saved.parts["place"] not in own:
            raise MismatchError(
                f"{section.label} has the DTensor shards of one rank, such as {dotted(path)}, and {target.name} needs "
                f"{'those of another' if own else 'whole tensors'}. torch.save writes only its own rank's part, so "
                "resume at the world size that saved it, with each rank reading its own file. save_checkpoint, "
                "called on every rank, saves all."
            )


def _difference(first: _Given, other: _Given) -> str | None:
    for measure, ours in first.progress.items():
        theirs = other.progress[measure]
        if ours is not None and theirs is not None and ours != theirs:
            return f"they are at {measure} {ours} and {theirs}"
    if first.contents != other.contents and (first.is_of_whole_job or other.is_of_whole_job):
        return "they are not the same save"
    if first.replicated and other.replicated and first.replicated != other.replicated:
        return "their weights differ, which DDP would never notice"
    return None


def _given(index: Index, targets: list[Target], ranks: RankGroup) -> _Given:
    recorded = read_progress(index, Scalars())
    asked = [section for section in index.sections if is_asked_for(index, section, targets)]
    # A folder's chunks show no checksum here, but each save has a subfolder of its own name.
    generations = sorted(split(split(source.path)[0])[1] for source in index.sources if source.path.endswith(".distcp"))
    return _Given(
        path=str(index.path),
        contents=_digest([*generations, *_checksums(index.root)]),
        is_of_whole_job=index.header.get(WORLD_SIZE, 1) != 1,
        progress={"epoch": recorded.epoch, "step": recorded.shown_step},
        replicated=_digest(_checksums(_replicated_weights(asked, targets, ranks))),
    )


def _replicated_weights(asked: list[Section], targets: list[Target], ranks: RankGroup) -> list[object]:
    names = set()
    for target in targets:
        modules = target.live.named_modules() if target.role == "model" else ()
        for prefix, module in modules:
            if _is_replicated_on_all(module, ranks):
                names |= {unwrapped(name) for name, _ in module.named_parameters(prefix)}
    models = [section.state for section in asked if section.role == "model"]
    return [value for state in models for key, value in state.items() if unwrapped(str(key)) in names]


def _is_replicated_on_all(module: nn.Module, ranks: RankGroup) -> bool:
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    return bool(module.process_group.size() == ranks.world_size and not module.parameters_to_ignore)


def _checksums(root: object) -> list[int]:
    return [storage.crc32 for storage in storages(root) if storage.crc32]


def _digest(values: Iterable[object]) -> str:
    listed = list(values)
    return hashlib.sha256(repr(listed).encode()).hexdigest() if listed else ""
