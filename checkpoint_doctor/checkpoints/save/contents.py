"""What each rank writes, once the ranks have agreed. Rank 0 gets the small parts that differ, and adds the header."""

import io
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import keys as rank_layout
from ..index import HEADER_KEY, KeyPath
from ..live.plain_values import version_needed
from ..live.ranks import RankGroup
from ..live.targets import OUTSIDE_PARAMETERS_KEY
from .agree import Agreement, is_shard
from .collect import RankState, holds_dtensor, holds_tensor, refuse_repeats, split

# The first format version whose readers know of `own_files` and `needs_same_ranks`.
_VERSION_WITH_OWN_STATE = 2
# Earlier readers would pass over these values without a word.
_VERSION_WITH_OUTSIDE_PARAMETERS = 3


@dataclass
class Contents:
    # All that goes into an ordinary file. Empty on every rank but the one that writes it.
    unsharded: dict[str, object] = field(default_factory=dict)
    # This rank's items in a folder, by their path.
    items: dict[KeyPath, object] = field(default_factory=dict)


def assemble(own: RankState, agreement: Agreement, ranks: RankGroup, more_header: dict[str, object]) -> Contents:
    if agreement.own_files:
        refuse_repeats([rank_layout.STORED_RANKS_KEY, rank_layout.OTHER_RANKS_KEY, *own.sections, *own.extras])
    contents = Contents(items=_shared_items(own, agreement, ranks) | _own_items(own, agreement, ranks.rank))
    every = _gathered(_small_parts(own, agreement), ranks)
    if ranks.writes:
        elsewhere = {*agreement.sharded, *agreement.own_files}
        states = {name: section.state for name, section in own.sections.items() if name not in elsewhere}
        rng = [parts["rng"] for parts in every]
        header = _header(own, agreement, every) | more_header
        contents.unsharded = {**states, **own.extras, "rng": rng, HEADER_KEY: header}
    return contents


def _small_parts(own: RankState, agreement: Agreement) -> dict[str, Any]:
    entries = {}
    for name, keys in agreement.entries.items():
        if name in own.sections:
            wanted = set(keys)
            entries[name] = [(path, leaf) for path, leaf in own.sections[name].leaves().items() if repr(path) in wanted]
    version = version_needed([[section.state for section in own.sections.values()], own.extras, own.rng])
    if OUTSIDE_PARAMETERS_KEY in own.sections:
        version = max(version, _VERSION_WITH_OUTSIDE_PARAMETERS)
    return {
        "version": version,
        "rng": own.rng,
        "states": {name: own.sections[name].state for name in agreement.whole_states},
        "entries": entries,
        "extras": {key: own.extras[key] for key in agreement.own_extras},
    }


def _gathered(parts: dict[str, Any], ranks: RankGroup) -> list[dict[str, Any]]:
    buffer = io.BytesIO()
    if not ranks.writes:
        torch.save(parts, buffer)
    payloads = ranks.gather_bytes(buffer.getvalue())
    return [parts, *(torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True) for raw in payloads[1:])]


def _header(own: RankState, agreement: Agreement, every: list[dict[str, Any]]) -> dict[str, object]:
    version = max(parts["version"] for parts in every)
    if set(agreement.needs_same_ranks) - set(agreement.whole_states):
        version = max(version, _VERSION_WITH_OWN_STATE)
    described = _described(own, list(own.sections))
    header = {
        "format_version": version,
        "torch_version": str(torch.__version__),
        "sections": {**described["sections"], "rng": "rng"},
        "parameter_names": described["parameter_names"],
        rank_layout.WORLD_SIZE: len(every),
        rank_layout.WHOLE_STATES: {name: [parts["states"][name] for parts in every] for name in agreement.whole_states},
    }
    if agreement.entries:
        header[rank_layout.ENTRIES] = {
            name: [parts["entries"].get(name, []) for parts in every] for name in agreement.entries
        }
    if any(parts["extras"] for parts in every):
        header[rank_layout.EXTRAS] = [parts["extras"] for parts in every]
    if agreement.needs_same_ranks:
        header[rank_layout.NEEDS_SAME_RANKS] = agreement.needs_same_ranks
    return header


def _described(own: RankState, names: list[str]) -> dict[str, dict[str, object]]:
    sections = {name: own.sections[name] for name in names}
    return {
        "sections": {name: section.role for name, section in sections.items()},
        "parameter_names": {name: item.parameter_names for name, item in sections.items() if item.parameter_names},
    }


def _shared_items(own: RankState, agreement: Agreement, ranks: RankGroup) -> dict[KeyPath, object]:
    """This rank's part of the sharded sections, split up as torch.distributed.checkpoint's own loader expects."""
    items: dict[KeyPath, object] = {}
    for name, section in own.sections.items():
        if name not in agreement.sharded:
            continue
        repeated = set(agreement.repeated_shards.get(name, ()))
        for path, leaf in section.leaves().items():
            if ranks.writes or (is_shard(section, path, leaf) and repr(path) not in repeated):
                items.update(split(leaf, _torch_flattens, (name, *path)))
    return items


def _torch_flattens(node: object) -> bool:
    if isinstance(node, dict):
        return bool(node) and all(isinstance(key, str) for key in node)
    return holds_tensor(node) or (isinstance(node, list) and any(isinstance(item, dict) for item in node))


def _own_items(own: RankState, agreement: Agreement, rank: int) -> dict[KeyPath, object]:
    if not agreement.own_files:
        return {}
    names = [name for name in own.sections if name in agreement.own_files]
    tree = {HEADER_KEY: _described(own, names), **{name: own.sections[name].state for name in names}}
    items: dict[KeyPath, object] = {}
    for name, state in tree.items():
        items.update(split(state, holds_dtensor, (rank_layout.STORED_RANKS_KEY, str(rank), name)))
    return items
