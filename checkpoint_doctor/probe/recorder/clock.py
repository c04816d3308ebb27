"""The one count of a run's steps."""

import weakref

import torch


def is_skipped(optimizer: torch.optim.Optimizer) -> bool:
    """A GradScaler calls a fused optimizer even for a step that it skips. Asking waits for the GPU."""
    return bool(getattr(optimizer, "found_inf", False))


class StepClock:
    """Of several optimizers, the first that steps is the leader. A step of the run is one of the leader's."""

    def __init__(self) -> None:
        # The leader's steps that were not skipped. The recording's events are numbered by these.
        self.steps = 0
        # The leader's steps as the script counts them: with those that a scaler skipped, and without dummy steps.
        self.script_steps = 0
        # Every optimizer's steps, skipped or not, without dummy steps.
        self.updates = 0
        # Those and the dummy steps.
        self.calls = 0
        # Whether a training pass has begun since the start or the resume. A step before that is a dummy: loaders take
        # one to make the optimizer create its state.
        self.is_training = False
        self._leader: weakref.ref[torch.optim.Optimizer] | None = None

    @property
    def has_leader(self) -> bool:
        return self._leader is not None

    def elect(self, optimizer: torch.optim.Optimizer) -> bool:
        """Call it before each step. True if this optimizer becomes the leader, because none is alive."""
        if self._leader is not None and self._leader() is not None:
            return False
        self._leader = weakref.ref(optimizer)
        return True

    def is_leader(self, optimizer: torch.optim.Optimizer) -> bool:
        return self._leader is not None and self._leader() is optimizer

    def tick(self, optimizer: torch.optim.Optimizer, skipped: bool = False) -> bool:
        """Call it after each step, or in place of one that was `skipped`. True if `steps` has gone up."""
        self.calls += 1
        self.updates += self.is_training
        if not self.is_leader(optimizer):
            return False
        self.script_steps += self.is_training
        if skipped or is_skipped(optimizer):
            return False
        self.steps += 1
        return True
