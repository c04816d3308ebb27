"""Refuses checkpoints that each fit their own rank, and that together are no state which the job ever had.

Ranks may rightly read different files, such as one each, or copies on their own disks. So contents are compared,
and never paths.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from torch import nn

from ....base.errors import MismatchError
from ...formats.scalars import Scalars, read_progress
from ...index import CompoundTensor, Index, Section
from ...keys import WORLD_SIZE, unwrapped
from ...live.ranks import RankGroup
from ...live.targets import Target, parameters_of
from ...live.torch_internals import is_dtensor, local_shard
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
    # DTensors that torch.save wrote, each of which is one rank's shard, and where this rank's own shards begin.
    shards: str
    offsets: str


def check_ranks_agree(job: Job, targets: list[Target], ranks: RankGroup) -> None:
    if not ranks.together:
        if ranks.world_size > 1 and _shards_in(_asked(job.index, targets)):
            job.warn(
                "The checkpoint has the DTensor shards of one rank. With collective=False nothing checks that they "
                "are this rank's."
            )
        return
    payloads = ranks.gather(json.dumps(asdict(_given(job.index, targets, ranks))).encode())
    every = [_Given(**json.loads(raw)) for raw in payloads]
    first_with_shards: dict[str, int] = {}
    for rank, given in enumerate(every):
        if difference := _difference(every[0], given):
            raise MismatchError(
                f"The ranks were given different checkpoints: rank 0 has {every[0].path} and rank {rank} has "
                f"{given.path}, and {difference}. Check that every node sees the same files. If the ranks train "
                "separate models, pass collective=False."
            )
        other = first_with_shards.setdefault(given.shards, rank)
        if given.shards and every[other].offsets != given.offsets:
            raise MismatchError(
                f"Ranks {other} and {rank} were both given the DTensor shards of one rank. torch.save writes only its "
                "own rank's part, so give each rank its own file. save_checkpoint, called on every rank, saves all."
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


def _asked(index: Index, targets: list[Target]) -> list[Section]:
    return [section for section in index.sections if is_asked_for(index, section, targets)]


def _shards_in(sections: list[Section]) -> list[CompoundTensor]:
    found = (tensor for _, tensor in tensors([section.state for section in sections]))
    dtensors = (tensor for tensor in found if isinstance(tensor, CompoundTensor) and tensor.kind == "dtensor")
    return [tensor for tensor in dtensors if tensor.parts["local"].shape != tensor.shape]


def _given(index: Index, targets: list[Target], ranks: RankGroup) -> _Given:
    recorded = read_progress(index, Scalars())
    asked = _asked(index, targets)
    shards = _shards_in(asked)
    sharded = [param for target in targets for param in parameters_of(target) if is_dtensor(param)] if shards else []
    # A folder's chunks show no checksum here, but each save has a subfolder of its own name.
    generations = sorted(split(split(source.path)[0])[1] for source in index.sources if source.path.endswith(".distcp"))
    return _Given(
        path=str(index.path),
        contents=_digest([*generations, *_checksums(index.root)]),
        is_of_whole_job=index.header.get(WORLD_SIZE, 1) != 1,
        progress={"epoch": recorded.epoch, "step": recorded.shown_step},
        replicated=_digest(_checksums(_replicated_weights(asked, targets, ranks))),
        shards=_digest(_checksums(shards) or [index.path for _ in shards]),
        offsets=_digest(local_shard(param)[1] for param in sharded) or str(ranks.rank),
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
