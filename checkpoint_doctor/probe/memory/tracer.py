"""Writes a watched process's allocator trace."""

import torch

from ...recording.memory_events import LOAD_BEGAN, LOAD_ENDED, STEPPED
from ...recording.places import here
from ..objects.models import state_entries
from ..recorder.observer import Observer
from ..recorder.phases import EVALUATION
from ..recorder.recorder import Recorder
from .allocator_history import History, last_step_with_history


class Tracer(Observer):
    def __init__(self, recorder: Recorder, history: History) -> None:
        self.recorder, self.history = recorder, history
        self._last_step = last_step_with_history(recorder.plan)
        self._is_written = False
        self._evaluation_location: str | None = None

    def entered(self, phase: str) -> None:
        if not self._is_written:
            self.history.mark(phase)
            if phase == EVALUATION and self._evaluation_location is None:
                self._evaluation_location = here().location

    def load_began(self) -> None:
        if not self._is_written:
            self.history.mark(LOAD_BEGAN)

    def load_ended(self, number: int) -> None:
        if not self._is_written:
            self.history.mark(f"{LOAD_ENDED} {number}")

    def stepped(self, steps: int) -> None:
        if self._is_written:
            # A failure that training has gone on from explains no later error.
            self.recorder.snapshots.forget()
            return
        self.history.mark(STEPPED)
        if steps == 1:
            training = self.recorder.training
            parameters, buffers = training.tensors()
            state = [state_entries(optimizer) for optimizer in training.optimizers.values()]
            self.history.note_state([*parameters, *buffers], state)
        if steps == self._last_step:
            self.finish()

    def ran_out_of_memory(self) -> None:
        self._write(out_of_memory=True)

    def finish(self) -> None:
        if self.recorder.steps and not self._is_written:
            self._is_written = True
            self._write(out_of_memory=False)
            self.history.end()
            if self.history.has_ended:
                self.recorder.snapshots.follow_failures()

    def _write(self, out_of_memory: bool) -> None:
        if not torch.cuda.is_initialized():
            return
        device = self.recorder.phases.device or _busiest_gpu()
        if device.type == "cuda":
            event = self.history.event(
                self.recorder.snapshots, device, self.recorder.steps, self.recorder.plan.memory_limit
            )
            event.out_of_memory, event.evaluation_location = out_of_memory, self._evaluation_location
            self.recorder.write(event)
        self.recorder.snapshots.forget()


def _busiest_gpu() -> torch.device:
    """For a run that failed in its load. Asking the current GPU for its free memory could make a context there."""

    def use(number: int) -> tuple[int, int]:
        stats = torch.cuda.memory_stats(number)
        return stats.get("num_ooms", 0), stats.get("reserved_bytes.all.current", 0)

    return torch.device("cuda", max(range(torch.cuda.device_count()), key=use))
