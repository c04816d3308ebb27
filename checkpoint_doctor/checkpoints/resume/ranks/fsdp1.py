"""An FSDP1 model is restored straight into this rank's flat shards.

Its own state_dict and load_state_dict gather the whole model on every GPU. They are used only where the model has
load code of its own, or where the checkpoint does not fit it exactly.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ....base.errors import MismatchError, UsageError
from ...index import DenseTensor, Section, Storage, contiguous_stride
from ...keys import WORLD_SIZE, unwrapped
from ...live.parallel_internals import LocalPart, fsdp1_units, gives_whole_weights, local_parts
from ...live.ranks import RankGroup
from ...live.targets import Target
from ...tree import storages
from ..job import Job
from .own_state import is_asked_for


class _Shards(nn.Module):
    """Stands in for the model, with a buffer for this rank's part of each entry."""

    def __init__(self, model: nn.Module, parts: dict[str, LocalPart]) -> None:
        super().__init__()
        self._named_parameters = list(model.named_parameters())
        buffers = set(model.buffers())
        for key, part in parts.items():
            *path, name = key.split(".")
            owner: nn.Module = self
            for child in path:
                if child not in owner._modules:
                    owner.add_module(child, nn.Module())
                owner = owner.get_submodule(child)
            is_weight = part.tensor not in buffers
            owner.register_buffer(name, nn.Parameter(part.tensor, requires_grad=False) if is_weight else part.tensor)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """The real ones, by which the optimizer's state is matched."""
        return iter(self._named_parameters)


def use_flat_shards(job: Job, targets: list[Target]) -> None:
    for target in targets:
        if not fsdp1_units(target.live):
            continue
        if not _stream_into_shards(job, target) and not gives_whole_weights(target.live):
            raise UsageError(
                f"{target.name} must be loaded by FSDP itself, and is set to load shards or to load on rank 0 alone. "
                f"Call safe_resume inside `with FSDP.state_dict_type({target.name}, StateDictType.FULL_STATE_DICT, "
                "FullStateDictConfig()):`."
            )


def refuse_one_ranks_shards(job: Job, targets: list[Target], ranks: RankGroup) -> None:
    """An FSDP1 optimizer's own state dict holds one rank's shards. They have the right shapes on every rank."""
    index = job.index
    was_compared = index.header.get(WORLD_SIZE) == ranks.world_size
    sections = []
    if not was_compared and any(fsdp1_units(target.live) for target in targets):
        sections = [item for item in index.with_role("optimizer") if is_asked_for(index, item, targets)]
    checksums = [storage.crc32 for section in sections for storage in _state_by_number(section)]
    every = ranks.gather(repr(checksums))
    if ranks.together and ranks.writes and any(checksums) and len(set(every)) == 1:
        raise MismatchError(
            f"{sections[0].label} holds the FSDP shards of one rank, and every rank was given them, so the others "
            "would train on wrong state. Give each rank its own file, or leave the optimizer out to resume from the "
            "weights."
        )


def _state_by_number(section: Section) -> list[Storage]:
    """State that FSDP has put together is keyed by name. Step counts are the same on every rank."""
    entries = [entry for key, entry in section.state["state"].items() if isinstance(key, int)]
    return [storage for storage, tensor in storages(entries).items() if tensor.shape]


def _stream_into_shards(job: Job, target: Target) -> bool:
    index = job.index
    sections = [section for section in index.with_role("model", "ema") if is_asked_for(index, section, [target])]
    parts = local_parts(target.live)
    if len(sections) != 1 or parts is None or target.key not in (None, sections[0].key):
        return False
    own = _own_slices(sections[0], parts)
    if own is None:
        return False
    sections[0].state = own
    target.live, target.key = _Shards(target.live, parts), sections[0].key
    return True


def _own_slices(section: Section, parts: dict[str, LocalPart]) -> dict[str, object] | None:
    """None unless the section has just the model's entries, in their shapes, and each weight as one run of bytes."""
    if not all(isinstance(key, str) for key in section.state):
        return None
    saved = {unwrapped(key): value for key, value in section.state.items()}
    if len(saved) != len(section.state) or saved.keys() != parts.keys():
        return None
    own: dict[str, object] = {}
    for key, part in parts.items():
        tensor = saved[key]
        if not isinstance(tensor, DenseTensor) or tensor.storage is None or tensor.shape != part.shape:
            return None
        if part.start is None:
            own[key] = tensor
        elif tensor.stride == contiguous_stride(tensor.shape):
            offset, length = tensor.offset + part.start, part.tensor.numel()
            own[key] = DenseTensor(tensor.dtype, (length,), tensor.storage, (1,), offset, tensor.conj, tensor.neg)
        else:
            return None
    return own
