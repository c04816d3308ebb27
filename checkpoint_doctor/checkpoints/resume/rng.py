"""Restoring the random number generators of Python, NumPy, torch and CUDA."""

import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...base.errors import MismatchError
from ...base.text import listing
from ..formats.sections.roles import RNG_NAME, section_at
from ..formats.sections.state_dicts import rng_kind
from ..index import SavedTensor, Section, dotted, key_text
from ..live.generator_states import global_generator, set_state
from ..live.ranks import RankGroup
from ..live.targets import Target, cuda_device, parameters_of
from ..tree import as_mapping, siblings, storages
from .extras import is_used
from .job import Job

_RANK_SUFFIX = re.compile(r"(?:rng_state|random_states)_(\d+)")
_OTHER_DEVICE = re.compile(r"(?<![a-z])(mps|xpu|xla|npu|hpu|mlu|musa|mtia)(?![a-z])")
_PRIVATE_GENERATOR = re.compile(r"loader|sampler|generator|dataset", re.IGNORECASE)


def rng_sections(job: Job, key: str | None, required: bool, taken: list[Section]) -> list[Section]:
    """The sections with the global generators' states. `taken` are those that other objects are restored from."""
    if key:
        named = section_at(job.index, key, "rng")
        if named is None:
            raise MismatchError(f"The checkpoint has no RNG state under {key!r}. Leave out rng and rng_key.")
        return [named]
    used = {section.path for section in taken}
    sections = [
        section for section in job.index.sections if _holds_rng(job, section) and not is_used(section.path, used)
    ]
    if not sections and required and job.strict:
        raise MismatchError("The checkpoint has no RNG state. Leave out rng and rng_key.")
    return sections


def _holds_rng(job: Job, section: Section) -> bool:
    if section.role != "other" or job.index.header or not RNG_NAME.search(section.key):
        return section.role == "rng"
    # The state of another kind of device, among the known ones, makes them look like any other tensors.
    states = as_mapping(section.state) or {}
    return any(map(rng_kind, states.values())) and any(_OTHER_DEVICE.search(key_text(key)) for key in states)


class RngStep:
    def __init__(self, job: Job, sections: list[Section], ranks: RankGroup, targets: list[Target]) -> None:
        self.job, self.device = job, cuda_device(targets)
        self.live_devices = {param.device.type for target in targets for param in parameters_of(target)}
        self.saved_devices = _other_devices(job, sections)
        self.saved = _this_ranks(job, sections, ranks)
        # With several ranks, the file's weights do not show which GPU was this one's.
        is_listed = isinstance(self.saved, dict) and isinstance(self.saved.get("cuda"), list | tuple)
        self.saved_gpus = _saved_gpus(job) if is_listed and ranks.world_size == 1 else []
        self.gpus = sorted({param.device.index for item in targets for param in parameters_of(item) if param.is_cuda})
        self.states: dict[str, Any] = {}

    def prepare(self) -> None:
        self.states = self.job.loader().load("rng", self.saved)
        try:
            # Tried on private generators first, so that a bad state is found before anything is changed.
            self._set({"python": random.Random(), "numpy": np.random.RandomState(), "torch": torch.Generator()})
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RuntimeError) as error:
            raise MismatchError(f"The checkpoint's RNG state cannot be restored ({error}). Pass rng=False.") from None

    def _set(self, generators: dict[str, object]) -> None:
        for name, generator in generators.items():
            if (state := self.states.get(name)) is not None:
                set_state(generator, state)

    def apply(self) -> None:
        self._set({name: global_generator(name) for name in ("python", "numpy", "torch")})
        cuda = self.states.get("cuda")
        if cuda is not None and torch.cuda.is_available():
            if isinstance(cuda, torch.Tensor):
                torch.cuda.set_rng_state(cuda, self.device or "cuda")
            else:
                for index, state in by_gpu(cuda, self.saved_gpus, self.gpus, torch.cuda.device_count()).items():
                    torch.cuda.set_rng_state(state, index)
        self.job.result.rng_restored = bool(self.states)
        self._report_unrestored(cuda)

    def _report_unrestored(self, cuda: object) -> None:
        devices = set(self.saved_devices)
        if self.states:
            devices |= self.live_devices - {"cpu", "cuda"}
        if devices:
            self.job.warn(
                f"The {listing(sorted(devices))} random generator was not restored, since only the CPU's and CUDA's "
                "are. Dropout and other draws on that device will differ from the saved run's."
            )
        if cuda is None:
            if self.states and "cuda" in self.live_devices:
                self.job.note("The checkpoint has no state for the CUDA random generator, which is left as it was.")
        elif not torch.cuda.is_available():
            self.job.warn(
                "The checkpoint's CUDA random generator was not restored, since there is no GPU here. Dropout and "
                "other draws will differ from the saved run's."
            )
        elif isinstance(cuda, list | tuple) and len(cuda) > torch.cuda.device_count():
            self.job.note(
                f"The checkpoint has the CUDA random generators of {len(cuda)} GPUs, and only "
                f"{torch.cuda.device_count()} are here to restore."
            )


def by_gpu(states: Sequence[Any], saved: list[int], live: list[int], count: int) -> dict[int, Any]:
    """The state for each of `count` GPUs. A generator follows the model from the `saved` GPUs to the `live` ones."""
    placed = dict(enumerate(states[:count]))
    if not live and saved and saved[0] >= count:
        # The model is still on the CPU, and cannot go back to where it was.
        live = [0]
    return placed | {new: states[old] for old, new in zip(saved, live, strict=False) if old < len(states)}


def _saved_gpus(job: Job) -> list[int]:
    for role in ("model", "optimizer"):
        devices = {storage.device for storage in storages([item.state for item in job.index.with_role(role)])}
        if found := sorted(int(match[1]) for device in devices if (match := re.fullmatch(r"cuda:(\d{1,4})", device))):
            return found
    return []


def _other_devices(job: Job, sections: list[Section]) -> set[str]:
    """The devices besides CUDA whose generators were saved in or beside these sections."""
    keys = []
    for section in sections:
        for saved in section.state if isinstance(section.state, list) else [section.state]:
            keys += [key_text(key) for key, value in (as_mapping(saved) or {}).items() if value is not None]
        for key, value in siblings(job.index.root, section.path).items():
            if isinstance(value, SavedTensor | list) and RNG_NAME.search(dotted((*section.path[:-1], key))):
                keys.append(key_text(key))
    return {match[0] for key in keys if (match := _OTHER_DEVICE.search(key))}


def _this_ranks(job: Job, sections: list[Section], ranks: RankGroup) -> dict[str, Any]:
    """Saved state by kind. A rank with none of its own keeps its stream rather than repeat another's."""
    by_rank: dict[int, dict[str, Any]] = {}
    for section in sections:
        if job.index.header and section.key == "rng":
            by_rank = dict(enumerate(section.state if isinstance(section.state, list) else [section.state]))
        elif not _PRIVATE_GENERATOR.search(section.key):
            states = by_rank.setdefault(_rank_of(section), {})
            for value in (as_mapping(section.state) or {}).values() if not rng_kind(section.state) else [section.state]:
                kind = rng_kind(value)
                if kind and kind in states:
                    raise MismatchError(
                        f"The checkpoint has several {kind} RNG states. Name one with rng_key=, or pass rng=False."
                    )
                if kind:
                    states[kind] = value
    if by_rank and len(by_rank) != ranks.world_size:
        kept = "" if ranks.rank in by_rank else " This rank's generators are left as they were."
        job.result.notes.append(
            f"RNG state was saved by {len(by_rank)} ranks, and there are now {ranks.world_size}.{kept}"
        )
    return by_rank.get(ranks.rank, {})


def _rank_of(section: Section) -> int:
    if match := _RANK_SUFFIX.fullmatch(section.key):
        return int(match[1])
    is_listed = section.path and isinstance(section.path[-1], int) and isinstance(section.state, dict)
    return int(section.path[-1]) if is_listed else 0
