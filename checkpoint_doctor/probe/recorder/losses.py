"""Reading a loss without waiting for the work that is queued behind it on the GPU."""

import torch

from ...checkpoints.live.torch_internals import local_part


class PendingLoss:
    """Make it before the backward pass, and read it after. Then it waits only for the forward pass."""

    def __init__(self, loss: torch.Tensor) -> None:
        self._value = local_part(loss).detach()
        self._arrived: torch.cuda.Event | None = None
        if type(self._value) is torch.Tensor and self._value.is_cuda:
            stream = torch.cuda.current_stream(self._value.device)
            self._value = self._value.to("cpu", non_blocking=True)
            self._arrived = stream.record_event()

    def read(self) -> float:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._value.item()
