"""Each rank's own state, out of a checkpoint that save_checkpoint wrote."""

from typing import Any

from ....base.errors import DamagedError, MismatchError
from ....base.text import counted, listing
from ... import keys as rank_layout
from ...formats.sections.roles import find_sections
from ...formats.sections.state_dicts import optimizer_state
from ...index import HEADER_KEY, Index, Section
from ...live.ranks import RankGroup
from ...live.targets import OUTSIDE_PARAMETERS_KEY, Target
from ...tree import dense_tensors
from ..job import Job


def use_saved_rank_state(job: Job, targets: list[Target], ranks: RankGroup) -> None:
    index = job.index
    if index.declared_roles is None:
        return
    try:
        by_rank = _take_other_ranks(index)
        named = _sections_named_by_rank(index, by_rank, targets)
        saved_ranks = _saved_world_size(index)
        if saved_ranks == ranks.world_size and ranks.rank > 0:
            _put_own_state(index, by_rank.get(str(ranks.rank)), ranks.rank)
            index.sections = find_sections(index)
        if saved_ranks != ranks.world_size:
            _check_other_world_size(job, targets, saved_ranks, ranks.world_size)
        index.sections += named
    except (KeyError, TypeError, ValueError, AttributeError, IndexError):
        raise DamagedError("its record of each rank's state is malformed") from None


def _saved_world_size(index: Index) -> int:
    """Every version of the format has one RNG state for each rank."""
    generators = index.root.get("rng")
    return len(generators) if isinstance(generators, list) else 1


def is_asked_for(index: Index, section: Section, targets: list[Target]) -> bool:
    """Whether any target may be restored from this section."""
    if section.key == OUTSIDE_PARAMETERS_KEY:
        return any(target.role == "optimizer" for target in targets)
    keys = {item.key for item in index.sections}
    for target in targets:
        key = target.key or (target.name if target.name in keys else None)
        if key is None and target.role == section.role and not (target.from_others and index.header):
            return True
        if key is not None and f"{key}.".startswith(f"{section.key}.".lstrip(".")):
            return True
    return False


def _take_other_ranks(index: Index) -> dict[str, Any]:
    """They are no section to restore, or to list as skipped."""
    if index.format != "dcp" or not index.header.get(rank_layout.NEEDS_SAME_RANKS):
        return {}
    if index.header["sections"].pop(rank_layout.OTHER_RANKS_KEY, None) is None:
        return {}
    index.sections = [section for section in index.sections if section.key != rank_layout.OTHER_RANKS_KEY]
    by_rank: dict[str, Any] = index.root.pop(rank_layout.OTHER_RANKS_KEY)
    return by_rank


def _sections_named_by_rank(index: Index, by_rank: dict[str, Any], targets: list[Target]) -> list[Section]:
    """A key such as `rank1.model` names what one rank wrote for itself. That can be read at any world size."""
    trees = {f"rank{rank}": tree for rank, tree in {"0": index.root, **by_rank}.items()} if by_rank else {}
    sections = []
    for target in targets:
        rank, _, name = (target.key or "").partition(".")
        if name in trees.get(rank, ()):
            node = trees[rank][name]
            sections.append(Section(target.role, (rank, name), node, optimizer_state(node) or node))
    return sections


def _put_own_state(index: Index, own_files: dict[str, Any] | None, rank: int) -> None:
    """Replace rank 0's state in the tree by this rank's."""
    root, header = index.root, index.header
    whole_states = header.get(rank_layout.WHOLE_STATES, {})
    entries = header.get(rank_layout.ENTRIES, {})
    for name, states in whole_states.items():
        root[name] = _on_same_devices(root.get(name), states[rank])
    for name, by_rank in entries.items():
        for path, value in by_rank[rank]:
            holder, key = root, name
            for following in path:
                holder, key = holder[key], following
            holder[key] = _on_same_devices(holder[key], value)
    if extras := header.get(rank_layout.EXTRAS):
        root.update(extras[rank])
    if own_files is not None:
        for name in set(header[rank_layout.NEEDS_SAME_RANKS]) - set(whole_states) - set(entries):
            for table in (root, header["sections"], header["parameter_names"]):
                table.pop(name, None)
        described = own_files.pop(HEADER_KEY)
        root.update(own_files)
        header["sections"].update(described["sections"])
        header["parameter_names"].update(described["parameter_names"])


def _on_same_devices(first: object, own: object) -> object:
    """A rank's tensors reached rank 0 in host memory. Only rank 0's copy still says which of them were on a GPU."""
    devices = {path: tensor.storage.device for path, tensor in dense_tensors(first) if tensor.storage}
    for path, tensor in dense_tensors(own):
        if tensor.storage and path in devices:
            tensor.storage.device = devices[path]
    return own


def _check_other_world_size(job: Job, targets: list[Target], saved: int, now: int) -> None:
    index, header = job.index, job.index.header
    whole_states = header.get(rank_layout.WHOLE_STATES, {})
    entries = header.get(rank_layout.ENTRIES, {})
    for section in index.sections:
        if not is_asked_for(index, section, targets):
            continue
        key = section.key
        is_small = key in whole_states or key in entries
        needs_same_ranks = key in header.get(rank_layout.NEEDS_SAME_RANKS, ())
        if needs_same_ranks and (job.strict or not is_small):
            way_out = f"read one rank's part by a key such as 'rank0.{key}'"
            if is_small:
                way_out = "pass strict=False to give every rank the state of rank 0"
            raise MismatchError(
                f"{section.label} differs by rank. It was saved by {counted(saved, 'rank')}, and the world size is now "
                f"{now}. Resume with {counted(saved, 'rank')}, leave it out, or {way_out}."
            )
        if needs_same_ranks or key in whole_states:
            job.warn(f"{key} was saved by {saved} ranks. Each of these {now} gets rank 0's.")
        elif key in entries:
            job.result.notes.append(
                f"The running statistics of {key} were saved by {saved} ranks. Each of these {now} gets rank 0's."
            )
    if keys := {key for extras in header.get(rank_layout.EXTRAS, ()) for key in extras}:
        job.result.notes.append(
            f"The extras {listing(map(repr, sorted(keys)))} differed among the {saved} ranks that saved them. Each of "
            f"these {now} gets rank 0's."
        )
