"""Making sure that a checkpoint holds one moment's state, also when a signal handler or a second thread saves it."""

import functools
import signal
import sys
import threading
from types import CodeType, FrameType

import torch

from ...base.errors import UsageError
from ...base.frames import frames
from ...base.warn import warn
from ..live.targets import Target, parameters_of
from ..live.torch_internals import is_plain_strided, local_part, optimized_parameters
from ..tensors.reading import Reader, Run, run_of
from ..threads import THREAD_NAME

# Fused optimizers and writes through `.data` leave a tensor's version as it was, so some values are compared too.
_SAMPLED_TENSORS = 6
_SAMPLE_BYTES = 1024
_STEP_NAMES = ("step", "torch_dynamo_resume_in_step")
_KEPT = "Any earlier checkpoint is still whole."
_FROM_A_THREAD = (
    f"Another thread was training during the save, so the checkpoint would mix two steps. {_KEPT} Save from the "
    "training loop, between two steps, and pass background=True to let training go on during the write."
)
_FROM_A_STEP = (
    "The save was made in the middle of an optimizer's step, as from a signal handler, so only some weights have been "
    f"updated. {_KEPT} Let the handler set a flag and save after the step, or use Checkpointer, which does that."
)
_FROM_A_HANDLER = (
    "save_checkpoint was called from a signal handler. If the signal came in the middle of a step, the data position, "
    "the RNG state and the scheduler may not match the weights. Checkpointer saves at the end of the step."
)


class ConcurrentUpdateCheck:
    """Made before the state is collected, and checked once its data has been read."""

    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        in_handler = not _handler_codes().isdisjoint(frame.f_code for frame in frames())
        for frame in filter(self._is_stepping, frames()):
            # A closure may save on purpose. Under Lightning, all of training_step runs inside one.
            if in_handler or frame.f_locals.get("closure") is None:
                raise UsageError(_FROM_A_STEP)
        if in_handler:
            warn(_FROM_A_HANDLER)
        self._has_company = sum(thread.name != THREAD_NAME for thread in threading.enumerate()) > 1
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._samples: list[tuple[Run, bytes]] = []
        if self._has_company:
            self._refuse_other_steps()
            self._take_samples()

    def collected(self) -> None:
        """Versions count from here, since a state_dict() may swap weights in and out again."""
        if self._has_company:
            weights = [weight for target in self._targets for weight in _weights_of(target)]
            self._versions = [(weight, weight._version) for weight in weights if not weight.is_inference()]

    def check(self) -> None:
        if not self._has_company:
            return
        self._refuse_other_steps()
        if any(weight._version != version for weight, version in self._versions):
            raise UsageError(_FROM_A_THREAD)
        # FSDP frees the whole weights that it had gathered.
        if any(run.storage.nbytes() and _read(run) != before for run, before in self._samples):
            raise UsageError(_FROM_A_THREAD)

    def _take_samples(self) -> None:
        optimizers = [target for target in self._targets if target.role == "optimizer"]
        for target in optimizers or self._targets:
            for weight in sampled([weight for weight in _weights_of(target) if weight.requires_grad]):
                run = run_of(local_part(weight))
                run.nbytes = min(run.nbytes, _SAMPLE_BYTES)
                self._samples.append((run, _read(run)))

    def _refuse_other_steps(self) -> None:
        tops = sys._current_frames()
        del tops[threading.get_ident()]
        if any(self._is_stepping(frame) for top in tops.values() for frame in frames(top)):
            raise UsageError(_FROM_A_THREAD)

    def _is_stepping(self, frame: FrameType) -> bool:
        """Whether this is the step of an optimizer that is being saved, or whose parameters are."""
        code = frame.f_code
        if code.co_name.partition("_at_")[0] not in _STEP_NAMES:
            return False
        # Reading a frame's locals keeps them alive, so the frames of other functions are left alone.
        if "self" not in (*code.co_varnames, *code.co_cellvars):
            return False
        optimizer = frame.f_locals.get("self")
        if not isinstance(optimizer, torch.optim.Optimizer):
            return False
        updated = set(map(id, optimized_parameters(optimizer)))
        return any(id(param) in updated for target in self._targets for param in parameters_of(target))


def sampled(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A few from all over the list, whose values can be read."""
    tensors = [tensor for tensor in tensors if tensor.requires_grad] or tensors
    return [item for item in tensors[:: -max(1, len(tensors) // _SAMPLED_TENSORS)] if _can_sample(local_part(item))]


def _weights_of(target: Target) -> list[torch.Tensor]:
    return [weight for weight in parameters_of(target) if not torch.nn.parameter.is_lazy(weight)]


def _handler_codes() -> set[CodeType | None]:
    codes = set()
    for number in signal.valid_signals():
        handler: object = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            codes.add(getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None))
    return codes


def _can_sample(tensor: torch.Tensor) -> bool:
    if not is_plain_strided(tensor):
        return False
    # Other processes train weights in shared memory all the time, and whoever set that up knows it.
    if not (tensor.is_cuda or (tensor.is_cpu and not tensor.is_shared())):
        return False
    return not tensor.is_quantized and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def _read(run: Run) -> bytes:
    return bytes(Reader(memoryview(bytearray(run.nbytes))).read(run))
