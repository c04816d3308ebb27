"""The second stage of a save: the ranks compare their state, and agree on what is saved once and what for each rank.

Rank 0 sends the digest of each of its entries. Every rank answers with where it differs, and rank 0 decides.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ..index import SMALL_BYTES, KeyPath
from ..live.ranks import RankGroup
from ..live.torch_internals import is_dtensor, own_shard
from ..tree import walk
from .collect import RankState, SectionState
from .digests import digest


@dataclass
class Agreement:
    """How each section is saved. One that is named nowhere here is the same on every rank, and is saved once.

    Entries are known by the repr of their path, which is the same on every rank.
    """

    # Sections that each rank writes for itself, into a folder.
    own_files: list[str] = field(default_factory=list)
    # Small sections that each rank sends to rank 0 whole.
    whole_states: list[str] = field(default_factory=list)
    # Sections that are saved once but for these few entries, which each rank sends to rank 0.
    entries: dict[str, list[str]] = field(default_factory=dict)
    # The sections above for which one rank's state cannot stand in for another's.
    needs_same_ranks: list[str] = field(default_factory=list)
    # The sharded sections that are saved once.
    sharded: list[str] = field(default_factory=list)
    # These two are this rank's alone: its shards that a lower rank writes, and its extras that are not rank 0's.
    repeated_shards: dict[str, list[str]] = field(default_factory=dict)
    own_extras: list[str] = field(default_factory=list)


@dataclass
class _Digests:
    """Of one section."""

    # Which entries there are.
    outline: str
    # Those that every rank should have alike. For a DTensor this covers only its dtype and its whole shape.
    entries: dict[str, str]


@dataclass
class _Answer:
    """How one rank's section compares with rank 0's."""

    same_outline: bool
    differing: list[str]
    is_small: bool
    # For each entry that is sharded: where this rank's shard starts, how many values it has, and their digest.
    shards: dict[str, tuple[str, int, str]]


def agree(own: RankState, ranks: RankGroup) -> Agreement:
    if not ranks.together:
        return Agreement(sharded=[name for name, section in own.sections.items() if section.is_sharded])
    digests = {name: _digests(section) for name, section in own.sections.items()}
    shards = {name: _shards(section, ranks.world_size) for name, section in own.sections.items()}
    extras = {key: digest(value) for key, value in own.extras.items()}
    first_digests, first_extras = ranks.broadcast([digests, extras])

    answers = {}
    for name, section in own.sections.items():
        first = _Digests(**first_digests[name]) if name in first_digests else _Digests("", {})
        differing = [key for key, value in digests[name].entries.items() if first.entries.get(key) != value]
        is_small = not section.is_sharded and _tensor_bytes(section.state) <= SMALL_BYTES
        answers[name] = _Answer(digests[name].outline == first.outline, differing, is_small, shards[name])
    gathered = ranks.gather(answers)

    agreement = Agreement(**ranks.scatter(_decide(own, gathered) if ranks.writes else []))
    agreement.own_extras = [key for key, value in extras.items() if first_extras.get(key) != value]
    return agreement


def is_shard(section: SectionState, path: KeyPath, leaf: object) -> bool:
    """Whether each rank has only its own part of this entry, or may lack it."""
    return is_dtensor(leaf) or (section.is_partitioned and path[0] == "state")


def _digests(section: SectionState) -> _Digests:
    entries = {}
    for path, leaf in section.leaves().items():
        if not is_shard(section, path, leaf):
            entries[repr(path)] = digest(leaf)
        elif isinstance(leaf, torch.Tensor) and not section.is_partitioned:
            entries[repr(path)] = f"{leaf.dtype} {list(leaf.shape)}"
    # An optimizer's state is in the order in which gradients first came, which means nothing.
    keys = sorted(entries) if section.role == "optimizer" else list(entries)
    return _Digests(digest([section.role, section.is_sharded, section.parameter_names, keys]), entries)


def _shards(section: SectionState, world_size: int) -> dict[str, tuple[str, int, str]]:
    shards = {}
    for path, leaf in section.leaves().items() if section.is_sharded else ():
        if not is_shard(section, path, leaf):
            continue
        if not is_dtensor(leaf):
            shards[repr(path)] = "", 1, digest(leaf)
        elif found := own_shard(leaf):
            local, offsets = found
            contents = digest(local) if _may_have_replicas(leaf, world_size) else ""
            shards[repr(path)] = str(offsets), local.numel(), contents
    return shards


def _may_have_replicas(tensor: Any, world_size: int) -> bool:
    """Under plain FSDP2 no other rank has the same shard, so its data need not be read."""
    if tensor.device_mesh.size() < world_size:
        return True
    return any(placement.is_replicate() or placement.is_partial() for placement in tensor.placements)


def _tensor_bytes(node: object) -> int:
    found = [inner for _, inner in walk(node) if isinstance(inner, torch.Tensor)]
    return sum(tensor.numel() * tensor.element_size() for tensor in found)


def _decide(first: RankState, gathered: list[dict[str, Any]]) -> list[Agreement]:
    """On rank 0: the agreement as each rank gets it."""
    common = Agreement()
    repeated: list[dict[str, list[str]]] = [{} for _ in gathered]
    for name in dict.fromkeys(name for answers in gathered for name in answers):
        answers = {rank: _Answer(**theirs[name]) for rank, theirs in enumerate(gathered) if name in theirs}
        section = first.sections.get(name)
        if section is not None and _shards_make_one_whole(section, answers):
            _place(common, name, section, answers, len(gathered))
        else:
            common.own_files.append(name)
        if name in common.own_files:
            common.needs_same_ranks.append(name)
        elif section is not None and section.is_sharded:
            common.sharded.append(name)
            for rank, keys in _repeated_shards(answers).items():
                repeated[rank][name] = keys
    return [Agreement(**{**vars(common), "repeated_shards": keys}) for keys in repeated]


def _place(agreement: Agreement, name: str, section: SectionState, answers: dict[int, _Answer], ranks: int) -> None:
    """Choose the plainest way to save a section that loses nothing."""
    same_outline = all(answer.same_outline for answer in answers.values())
    differing = {key for answer in answers.values() for key in answer.differing}
    if same_outline and not differing:
        return
    leaves = {path: leaf for path, leaf in section.leaves().items() if repr(path) in differing}
    can_send_entries = same_outline and not any(map(is_dtensor, leaves.values()))
    unusual = {path: leaf for path, leaf in leaves.items() if not section.is_statistic(path)}
    is_small_object = not section.is_module and section.role != "optimizer"
    is_small_object &= len(answers) == ranks and all(answer.is_small for answer in answers.values())

    if is_small_object:
        agreement.whole_states.append(name)
        # A data loader's position is of no use to another number of ranks, and must not keep the rest from resuming.
        if section.role != "other" and (unusual or not same_outline):
            agreement.needs_same_ranks.append(name)
    elif can_send_entries and not any(map(section.is_trained, unusual)) and _tensor_bytes(unusual) <= SMALL_BYTES:
        agreement.entries[name] = sorted(differing)
        if unusual:
            agreement.needs_same_ranks.append(name)
    else:
        agreement.own_files.append(name)


def _shards_make_one_whole(section: SectionState, answers: dict[int, _Answer]) -> bool:
    """False where two ranks have different data for one place, as pipeline stages may, or where a part is on none."""
    seen: dict[tuple[str, str], tuple[int, str]] = {}
    covered: dict[str, int] = {}
    for answer in answers.values():
        for key, (start, count, contents) in answer.shards.items():
            if (key, start) not in seen:
                seen[key, start] = count, contents
                covered[key] = covered.get(key, 0) + count
            elif seen[key, start] != (count, contents):
                return False
    return all(
        covered.get(repr(path), 0) == math.prod(leaf.shape)
        for path, leaf in section.leaves().items()
        if isinstance(leaf, torch.Tensor) and is_dtensor(leaf)
    )


def _repeated_shards(answers: dict[int, _Answer]) -> dict[int, list[str]]:
    """For each rank, the shards that a lower rank has too."""
    seen: set[tuple[str, str]] = set()
    repeated = {}
    for rank, answer in answers.items():
        places = [(key, start) for key, (start, _, _) in answer.shards.items()]
        repeated[rank] = [key for key, start in places if (key, start) in seen]
        seen.update(places)
    return repeated
