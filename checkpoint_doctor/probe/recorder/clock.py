"""The one count of a run's steps."""

import weakref

import torch

from ...checkpoints.live.torch_internals import local_part
from ..objects.models import parameters_of


def has_nonzero_gradient(param: torch.Tensor) -> bool:
    if not param.is_leaf or param.grad is None:
        return False
    local = local_part(param.grad)
    return local.layout != torch.strided or bool(local.any())


def is_skipped(optimizer: torch.optim.Optimizer) -> bool:
    """A GradScaler calls a fused optimizer even for a step that it skips. Asking waits for the GPU."""
    return bool(getattr(optimizer, "found_inf", False))


class StepClock:
    """Of several optimizers, the first that steps is the leader. A step of the run is one of the leader's."""

    def __init__(self) -> None:
        # The leader's steps that were not skipped. The recording's events are numbered by these.
        self.steps = 0
        # The leader's steps as the script counts them: with those that a scaler skipped.
        self.script_steps = 0
        # Every optimizer's steps, skipped or not.
        self.updates = 0
        self.backward_passes = 0
        self.awaits_call = False
        self._stepping: weakref.ref[torch.optim.Optimizer] | None = None
        self._leader: weakref.ref[torch.optim.Optimizer] | None = None
        # By each optimizer's id, the backward passes before its latest step.
        self._passes_before: dict[int, int] = {}
        # The script gets gradients in a way that is not seen, as from autograd.grad or a CUDA graph.
        self._hides_passes = False

    @property
    def has_leader(self) -> bool:
        return self._leader is not None

    def is_dummy(self, optimizer: torch.optim.Optimizer) -> bool:
        """Ask before a step. One with no pass and no gradient only makes empty state, as torch's DCP does to load."""
        if self._hides_passes or self._passes_before.get(id(optimizer), 0) < self.backward_passes:
            return False
        # This waits for the GPU, so it is not asked again.
        self._hides_passes = any(map(has_nonzero_gradient, parameters_of(optimizer)))
        return not self._hides_passes

    def elect(self, optimizer: torch.optim.Optimizer) -> bool:
        """Call it before each step. True if this optimizer becomes the leader, because none is alive."""
        if self._leader is not None and self._leader() is not None:
            return False
        self._leader = weakref.ref(optimizer)
        return True

    def is_leader(self, optimizer: torch.optim.Optimizer) -> bool:
        return self._leader is not None and self._leader() is optimizer

    def begin(self, optimizer: torch.optim.Optimizer, awaits_call: bool = False) -> None:
        """Until `tick`, every call of an optimizer is part of this step. An engine has yet to call its own."""
        self._stepping, self.awaits_call = weakref.ref(optimizer), awaits_call

    def steps_inside(self, inner: torch.optim.Optimizer) -> bool:
        """For a call within a step or a pass. True if it is the one that an engine's step awaits."""
        self._passes_before[id(inner)] = self.backward_passes
        if self._stepping is None:
            return False
        # A wrapper leads, though the optimizer inside it may have stepped alone before.
        if self.is_leader(inner):
            self._leader = self._stepping
        is_awaited = self.awaits_call and inner is self._stepping()
        self.awaits_call &= not is_awaited
        return is_awaited

    def tick(self, optimizer: torch.optim.Optimizer, skipped: bool = False) -> bool:
        """Call it after each step, or in place of one that was `skipped`. True if `steps` has gone up."""
        self._passes_before[id(optimizer)] = self.backward_passes
        self._stepping, self.awaits_call = None, False
        self.updates += 1
        if not self.is_leader(optimizer):
            return False
        self.script_steps += 1
        if skipped or is_skipped(optimizer):
            return False
        self.steps += 1
        return True
