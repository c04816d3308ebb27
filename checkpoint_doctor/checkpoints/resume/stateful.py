"""Restoring any other object that has load_state_dict: a scheduler, a scaler, a data loader."""

import dataclasses
import functools
from typing import Any

import torch

from ...base.errors import MismatchError
from ...base.text import counted, listing
from ..index import Section
from ..live.generators import StatefulGenerator
from ..live.loaders.stateful import StatefulLoader
from ..live.loaders.torchdata_internals import continue_without_drawing, is_stateful_loader
from ..live.rebuilding import own_attributes
from ..live.targets import unwrap
from ..tree import storages
from .allocation import Place, Views, moved
from .job import Job
from .loader import names_a_class
from .models.averages import with_shadow_parameters
from .optimizers.regrouped import regrouped_scheduler
from .receiver import is_pickled_code
from .settings import keep_in_state, kept_settings, replaced_base_rates, replaced_in_state, report_replaced

# Kept by some versions of every scheduler, and so no sign of its kind.
_COMMON_SCHEDULER_KEYS = {"verbose", "last_epoch", "base_lrs", "optimizer"}


class StatefulStep:
    def __init__(self, job: Job, name: str, target: Any, section: Section) -> None:
        self.job, self.name, self.target, self.section = job, name, target, section
        self.state: Any = None
        if section.role == "scheduler" and isinstance(section.state, dict):
            self._check_scheduler_kind(section.state)
            self.section = dataclasses.replace(section, state=self._for_live_groups(section.state))
        if section.role == "ema" and isinstance(self.live, dict):
            self.section = with_shadow_parameters(job, name, self.live, section)
        if section.role == "scaler" and not section.state and is_enabled(target):
            raise MismatchError(
                f"{section.key!r} was saved by a disabled GradScaler. Leave out {name}, or disable it too."
            )

    @functools.cached_property
    def live(self) -> Any:
        """Asked for only where it is needed: a data loader starts its workers to answer."""
        return self.target.state_dict() if hasattr(self.target, "state_dict") else {}

    def _check_scheduler_kind(self, saved: dict[object, object]) -> None:
        if "last_epoch" in self.live and "last_epoch" not in saved:
            raise MismatchError(
                f"{self.section.label} has no last_epoch, so {self.name} would start over. Give the key of a "
                f"scheduler's state dict, or leave {self.name} out."
            )
        ours, theirs = (
            {key for key in state if isinstance(key, str) and not key.startswith("_")} - _COMMON_SCHEDULER_KEYS
            for state in (self.live, saved)
        )
        # Versions add and drop settings, but rarely both at once.
        if (ours - theirs and theirs - ours) or bool(ours) != bool(theirs):
            raise MismatchError(
                f"{self.section.label} does not fit {self.name}: it has the settings "
                f"{listing(sorted(theirs)) or 'of no scheduler'}, and this {type(self.target).__name__} has "
                f"{listing(sorted(ours)) or 'none'}. Build the scheduler as it was when saved."
            )

    def _for_live_groups(self, saved: dict[Any, Any]) -> dict[Any, Any]:
        optimizer = unwrap(getattr(self.target, "optimizer", None))
        match = self.job.matches.get(id(optimizer))
        if match and not match.pairing.is_unchanged:
            return regrouped_scheduler(self.live, saved, match)
        ours, theirs = self.live.get("base_lrs"), saved.get("base_lrs")
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) != len(theirs):
            raise MismatchError(
                f"{self.section.label} is for {counted(len(theirs), 'parameter group')}, and {self.name} has "
                f"{len(ours)}. Restore it in one call with its optimizer, and pass strict=False."
            )
        return saved

    def prepare(self) -> None:
        saved, own = self.section.state, None
        keeps = self.job.keep and self.section.role in ("scheduler", "scaler", "ema")
        if keeps and isinstance(saved, dict) and isinstance(self.live, dict):
            kept = kept_settings(self.job, self.live)
            saved = {key: value for key, value in saved.items() if key not in kept}
        if names_a_class(saved):
            own = own_attributes(self.target) | self.live if isinstance(self.live, dict) else self.live
            if self.section.role == "scheduler" and isinstance(saved, dict) and isinstance(own, dict):
                saved = self._without_unused_code(saved, own)
        receiver = self.job.receiver(self.name, saved, lambda: [self.target, self.live])
        receiver.links_to_optimizer = self.section.role == "scheduler"
        loader = self.job.loader(receiver)
        loader.views = Views(saved)
        self.state = loader.load(self.section.key, saved, own=own)
        if keeps:
            keep_in_state(self.job, self.live, self.state)

    def _without_unused_code(self, saved: dict[object, object], own: dict[object, object]) -> dict[object, object]:
        """Older versions of a scheduler pickled methods under names that this one does not have."""
        unused = [key for key, value in saved.items() if key not in own and is_pickled_code(value)]
        if unused:
            self.job.note(f"{self.name} has no {listing(unused)}, so the code that the file holds there is left out.")
        return {key: value for key, value in saved.items() if key not in unused}

    def apply(self) -> None:
        if self.section.role in ("scheduler", "scaler") and isinstance(self.state, dict):
            replaced = replaced_in_state(self.target, self.live, self.state)
            # Where this call restored an optimizer, that has already reported the rate.
            if self.job.result.placement is None:
                replaced |= replaced_base_rates(self.live, self.state)
            report_replaced(self.job, self.name, replaced)
        if any(storage.device != "cpu" for storage in storages(self.section.state)):
            self.state = _on_devices_of(self.live, self.state)
        self.target.load_state_dict(self.state)
        if is_stateful_loader(self.target):
            continue_without_drawing(self.target, self.name)


class SmallStep:
    """For a generator or a plain data loader. Its state is small, and is loaded at once to see whether it fits."""

    def __init__(self, job: Job, name: str, target: StatefulGenerator | StatefulLoader, section: Section) -> None:
        self.target = target
        self.state = job.loader(job.receiver(name, section.node, tuple)).load(section.key, section.node)
        target.check(self.state)

    def prepare(self) -> None:
        pass

    def apply(self) -> None:
        self.target.load_state_dict(self.state)


def is_enabled(scaler: Any) -> bool:
    return bool(getattr(scaler, "is_enabled", lambda: True)())


def _on_devices_of(live: Any, loaded: Any) -> Any:
    """Many objects keep the very tensors that they are given, so each goes where the one it replaces is."""
    if isinstance(loaded, torch.Tensor) and isinstance(live, torch.Tensor):
        return moved(loaded, Place(live.device))
    if isinstance(loaded, dict) and isinstance(live, dict):
        loaded.update({key: _on_devices_of(live[key], loaded[key]) for key in loaded if key in live})
    elif type(loaded) in (list, tuple) and isinstance(live, list | tuple) and len(live) == len(loaded):
        return type(loaded)(map(_on_devices_of, live, loaded))
    return loaded
