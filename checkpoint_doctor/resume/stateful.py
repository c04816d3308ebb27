"""Restoring any other object that has load_state_dict: a scheduler, a scaler, a data loader."""

from typing import Any

import torch

from ..core.errors import MismatchError
from ..core.index import Global, Placeholder, Section
from ..core.text import listing
from ..core.tree import storages, walk
from .job import Job

# Kept by some versions of every scheduler, and so no sign of its kind.
_COMMON_SCHEDULER_KEYS = {"verbose", "last_epoch", "base_lrs", "optimizer"}


class StatefulStep:
    def __init__(self, job: Job, name: str, target: Any, section: Section) -> None:
        self.job, self.name, self.target, self.section = job, name, target, section
        self.state: Any = None
        if section.role == "scheduler" and isinstance(section.state, dict):
            self._check_scheduler_kind(section.state)
        if section.role == "scaler" and not section.state and is_enabled(target):
            raise MismatchError(
                f"{section.key!r} was saved by a disabled GradScaler. Leave out {name}, or disable it too."
            )

    def _check_scheduler_kind(self, saved: dict[Any, Any]) -> None:
        live = self.target.state_dict()
        if "last_epoch" in live and "last_epoch" not in saved:
            raise MismatchError(
                f"{self.section.label} has no last_epoch, so {self.name} would start over. Give the key of a "
                f"scheduler's state dict, or leave {self.name} out."
            )
        ours, theirs = (
            {key for key in state if isinstance(key, str) and not key.startswith("_")} - _COMMON_SCHEDULER_KEYS
            for state in (live, saved)
        )
        # Versions add and drop settings, but rarely both at once.
        if (ours - theirs and theirs - ours) or bool(ours) != bool(theirs):
            raise MismatchError(
                f"{self.section.label} does not fit {self.name}: it has the settings "
                f"{listing(sorted(theirs)) or 'of no scheduler'}, and this {type(self.target).__name__} has "
                f"{listing(sorted(ours)) or 'none'}. Build the scheduler as it was when saved."
            )

    def prepare(self) -> None:
        self.state = self.job.loader().load(self.section.key, self.section.state)
        if self.section.role == "scheduler" and isinstance(self.state, dict):
            # A pickled function or optimizer in a scheduler's state is one that the live scheduler already has.
            if inert := [key for key, value in self.state.items() if _holds_inert(value)]:
                self.job.result.notes.append(f"{self.name} keeps its own {listing(inert)}: the file holds code there.")
                live = self.target.state_dict()
                self.state = {
                    key: live[key] if key in inert else value
                    for key, value in self.state.items()
                    if key not in inert or key in live
                }
        elif names := sorted({node.name for _, node in walk(self.state) if isinstance(node, Placeholder | Global)}):
            raise MismatchError(
                f"{self.section.label} holds {listing(names)}, which would have to be imported. "
                "If you trust the file, allow that with torch.serialization.add_safe_globals."
            )

    def apply(self) -> None:
        if any(storage.device != "cpu" for storage in storages(self.section.state)):
            self.state = _on_devices_of(self.target.state_dict(), self.state)
        self.target.load_state_dict(self.state)


def is_enabled(scaler: Any) -> bool:
    return bool(getattr(scaler, "is_enabled", lambda: True)())


def _holds_inert(value: Any) -> bool:
    return any(isinstance(node, Placeholder | Global) for _, node in walk(value))


def _on_devices_of(live: Any, loaded: Any) -> Any:
    """Many objects keep the very tensors that they are given, so each goes where the one it replaces is."""
    if isinstance(loaded, torch.Tensor) and isinstance(live, torch.Tensor):
        return loaded.to(live.device)
    if isinstance(loaded, dict) and isinstance(live, dict):
        loaded.update({key: _on_devices_of(live[key], loaded[key]) for key in loaded if key in live})
    elif type(loaded) in (list, tuple) and isinstance(live, list | tuple) and len(live) == len(loaded):
        return type(loaded)(map(_on_devices_of, live, loaded))
    return loaded
