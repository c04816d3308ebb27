"""Keeps a trial's ledger, its set-up, and on CUDA the allocator's trace."""

from collections.abc import Callable

import torch

from ...base.strategies import Workload
from ...recording.events import Event, Place
from ...recording.memory_events import LOAD_BEGAN, LOAD_ENDED, STEPPED, TRAINING, TrainingConfig
from ..memory.allocator_history import History, Snapshots
from ..memory.blocks import ledger_between_steps
from ..memory.inventory import Inventory, take_inventory
from ..memory.training_config import model_makeup, optimizer_makeup
from ..objects.checkpoints import LoadedFile
from ..objects.graph import Graphs
from ..objects.training import Training, parameters_of, state_entries


class Books:
    def __init__(self, device: torch.device, limit_bytes: int | None) -> None:
        """Make it before anything is allocated."""
        self._device, self._limit_bytes = device, limit_bytes
        self._history = History()
        if device.type == "cuda":
            self._history.start()

    def stage_began(self, label: str) -> None:
        if self._device.type == "cuda" and label != "build":
            self._history.mark(LOAD_BEGAN if label == "load" else "forward")

    def stage_ended(self, label: str) -> None:
        if self._device.type == "cuda" and label != "build":
            self._history.mark(f"{LOAD_ENDED} 1" if label == "load" else STEPPED)

    def update_began(self) -> None:
        if self._device.type == "cuda":
            self._history.mark("optimizer")

    def note_state(self, workload: Workload) -> None:
        """Call it after the first step. The replay can then take the load out."""
        if self._device.type == "cuda":
            weights = [*workload.model.parameters(), *workload.model.buffers()]
            self._history.note_state(weights, state_entries(workload.optimizer))

    def close(self, workload: Workload, variables: dict[str, object], steps: int, allocated: int | None) -> list[Event]:
        """Call it after the last measured step. `variables` are those of the strategy's code."""
        ledger = ledger_between_steps(_inventory(workload, variables), self._device, TRAINING, steps, allocated)
        parameters = set(map(id, parameters_of(workload.optimizer)))
        optimizer = optimizer_makeup(workload.optimizer, None, parameters)
        optimizer.has_stepped = True
        makeup = TrainingConfig(
            step=steps, model=model_makeup([workload.model], parameters, set()), optimizers=[optimizer]
        )
        if self._device.type != "cuda":
            return [ledger, makeup]
        trace = self._history.event(Snapshots(), self._device, steps, self._limit_bytes)
        self._history.end()
        return [ledger, makeup, trace]


def _inventory(workload: Workload, variables: dict[str, object]) -> Inventory:
    training, file = Training(), LoadedFile(1, Place(), is_checkpoint=True)
    training.add(workload.model)
    training.add(workload.optimizer)
    left = {name: value for name, value in variables.items() if name not in ("__builtins__", "model", "optimizer")}
    file.add(list(left.values()))
    names = {**left, "model": workload.model, "optimizer": workload.optimizer, "workload": workload}
    # A search starts from the variables of running code that is not ours, so the strategy's are put in such code.
    source = f"def resume(look, {', '.join(names)}):\n    return look()"
    scope: dict[str, Callable[..., Inventory]] = {}
    exec(compile(source, "<strategy>", "exec"), scope)
    return scope["resume"](lambda: take_inventory(training, [file], Graphs()), **names)
