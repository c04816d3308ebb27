"""Peak memory over each part of a trial: the CUDA allocator's own counters, or the CPU allocator's events."""

import contextlib
from collections.abc import Iterator

import torch

from ..torch_internals import cpu_allocations

Reading = dict[str, int | None]


class Peaks:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cpu_bytes = 0

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def part(self) -> Iterator[Reading]:
        """Fills the dict on leaving. On the CPU, every allocation of the trial must happen inside some part."""
        reading: Reading = {"peak_reserved_bytes": None, "reserved_bytes": None}
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            yield reading
            reading["peak_allocated_bytes"] = torch.cuda.max_memory_allocated(self.device)
            reading["peak_reserved_bytes"] = torch.cuda.max_memory_reserved(self.device)
            reading["allocated_bytes"] = torch.cuda.memory_allocated(self.device)
            reading["reserved_bytes"] = torch.cuda.memory_reserved(self.device)
            return
        with cpu_allocations() as changes:
            yield reading
        peak = self.cpu_bytes
        for change in changes:
            self.cpu_bytes += change
            peak = max(peak, self.cpu_bytes)
        reading["peak_allocated_bytes"], reading["allocated_bytes"] = peak, self.cpu_bytes
