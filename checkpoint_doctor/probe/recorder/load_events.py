"""Records loads, load_state_dict calls, and what stays of a checkpoint."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...recording.events import Event, Load, Retained, StateLoad
from ...recording.memory_events import LoadOrigin
from ...recording.places import here, origin_of, running_lines
from ...recording.resume_events import LoadFailed
from .. import budgets
from ..objects.checkpoints import LoadedFile, bytes_by_device, holders
from ..objects.models import parameters_of
from ..objects.storages import StorageTable, known_storages
from ..tensors import tensors_in
from .misfits import Misfits
from .observer import Observer, Target
from .phases import Phases


class LoadRecorder:
    def __init__(self, write: Callable[[Event], None], phases: Phases, observers: list[Observer]) -> None:
        self.write, self.phases, self.files = write, phases, phases.files
        self.observers = observers
        self.misfits = Misfits(write, self.files, phases.training)
        observers.append(self.misfits)
        # Of the distributed load that is under way.
        self.planner: Any = None
        self._state_loads = 0

    def begin(self, kind: str, source: object) -> LoadedFile | None:
        """None for a load that is not recorded."""
        if torch.utils.data.get_worker_info():
            return None
        path = _path_of(source)
        for observer in self.observers:
            observer.loading(kind, path)
        file = self.files.begin(here(), kind, path)
        for observer in self.observers if file else ():
            observer.load_began()
        return file

    def read(self, file: LoadedFile, loaded: object, unread: Iterable[Iterable[object]] = ()) -> None:
        paths = [list(map(str, path)) for path in unread]
        for observer in self.observers:
            observer.file_read(file, loaded, paths)

    def failed(self, file: LoadedFile, error: BaseException) -> None:
        if self.planner:
            self.misfits.planned(self.planner, error)
        elif file.path:
            self.write(LoadFailed(path=file.path, raised=type(error).__name__, **vars(file.place)))

    def read_by_planner(self, file: LoadedFile) -> None:
        metadata = self.planner.metadata
        paths = metadata.planner_data or {}
        unread = [paths.get(key, [key]) for key in metadata.state_dict_metadata if key not in self.planner.state_dict]
        self.read(file, self.planner.original_state_dict, unread)

    def loaded(
        self, file: LoadedFile, seconds: float, map_location: object = None, restores_optimizer: bool | None = None
    ) -> None:
        for observer in self.observers:
            observer.load_ended(file.number)
        alive = file.alive()
        if self.phases.counts_storages:
            self.phases.counter.add_storages(alive.values())
        self.write(
            Load(
                number=file.number,
                kind=file.kind,
                path=file.path,
                seconds=seconds,
                bytes=bytes_by_device(alive),
                is_checkpoint=file.is_checkpoint,
                map_location=_device_text(map_location),
                restores_optimizer=restores_optimizer,
                **vars(file.place),
            )
        )
        origin = origin_of(running_lines())
        if origin.location == file.place.location and (origin.callers or origin.library):
            self.write(LoadOrigin(load=file.number, callers=list(origin.callers), library=list(origin.library)))

    def state_loading(self, target: Target) -> None:
        for observer in self.observers:
            observer.state_loading(target)

    def state_load_ended(self, target: Target, state: object, outcome: object) -> None:
        for observer in self.observers:
            observer.state_load_ended(target, state, outcome)

    def state_loaded(self, target: Target, state: Any, seconds: float) -> None:
        self.phases.training.add(target)
        self._state_loads += 1
        if self._state_loads > budgets.STATE_LOADS:
            return
        if self.phases.counts_storages:
            self.phases.known()
        event = StateLoad(loads=self.files.consume(state), seconds=seconds, target="model", **vars(here()))
        if isinstance(target, torch.optim.Optimizer):
            event.target = "optimizer"
            event.entries = len(state.get("state", ()))
            event.cast_bytes = _cast_bytes(target, state)
        self.write(event)
        for observer in self.observers:
            observer.state_loaded(target, state)

    def report_retained(self, step: int, known: StorageTable | None = None) -> None:
        """The holders are searched for only when what is alive has changed."""
        checkpoints = [file for file in self.files.all if file.is_checkpoint and file.reported != {}]
        if not checkpoints:
            return
        known = known or known_storages(self.phases.training, self.files.all)
        for file in checkpoints:
            kept = known.retained(file)
            if (sizes := bytes_by_device(kept)) != file.reported:
                self.write(Retained(load=file.number, step=step, bytes=sizes, holders=holders(file, kept)))
                file.reported = sizes


def _path_of(source: object) -> str | None:
    """Of a path, or of an open file."""
    if not isinstance(source, str | os.PathLike):
        source = getattr(source, "name", None) or getattr(source, "path", None)
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) else None


def _device_text(map_location: object) -> str | None:
    if map_location is None:
        return None
    return str(map_location) if isinstance(map_location, str | int | torch.device) else "a mapping"


def _cast_bytes(optimizer: torch.optim.Optimizer, state: Any) -> int:
    """The bytes of saved state that torch's loader converts to its parameter's dtype."""
    ids = [saved_id for group in state.get("param_groups", ()) for saved_id in group["params"]]
    return sum(
        tensor.numel() * tensor.element_size()
        for saved_id, param in zip(ids, parameters_of(optimizer), strict=False)
        for tensor in tensors_in(state.get("state", {}).get(saved_id))
        if tensor.dim() and param.is_floating_point() and tensor.dtype != param.dtype
    )
