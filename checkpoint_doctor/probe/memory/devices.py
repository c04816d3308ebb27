"""The peaks of the further GPUs that a model is spread over."""

from collections.abc import Callable

import torch

from ...recording.events import Event
from ...recording.memory_events import DevicePeak
from ..recorder.phases import Phases, cuda_reading


class OtherDevices:
    def __init__(self, write: Callable[[Event], None], phases: Phases) -> None:
        self.write, self.phases = write, phases

    def read(self) -> None:
        """The allocator keeps each peak until it is read, so reading now and then misses none."""
        stats = self.phases.stats
        if stats is None or not torch.cuda.is_initialized() or torch.cuda.device_count() < 2:
            return
        for number in range(torch.cuda.device_count()):
            device = torch.device("cuda", number)
            if device != self.phases.device and (reading := cuda_reading(stats, device)).peak_allocated:
                self.write(
                    DevicePeak(
                        device=str(device),
                        peak_allocated_bytes=reading.peak_allocated,
                        peak_reserved_bytes=reading.peak_reserved or 0,
                    )
                )
