"""Being able to save the last finished step later on, exactly as it would have been saved when it finished.

What is small is copied after each step: the generators, the learning rates, schedulers, data positions and extras.
Weights, buffers and optimizer state are too large for that, so they are only watched for any change.
"""

import io
import pickle
from dataclasses import replace
from typing import Any

import torch

from ...base.errors import CheckpointError
from ...base.host import rank_and_world_size
from ..keys import is_running_statistic
from ..live import generators
from ..live.loaders.stateful import LoaderState, StatefulLoader
from ..live.parallel_internals import broadcast_buffers, fsdp1_units
from ..live.plain_values import to_plain
from ..live.ranks import RankGroup
from ..live.targets import Target, cuda_device, parameters_of
from ..live.torch_internals import has_extra_state, is_dtensor, last_values, local_part
from ..optimizer_kinds import PARAMETER_LIST_KEYS
from ..save.collect import RankState, collect
from ..save.concurrent_updates import sampled

_MOST_BYTES = 2**18
_SAMPLED_VALUES = 64


class LastStep:
    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        self._watched = _Watched(targets)
        self._one_gpu = rank_and_world_size()[1] > 1
        self._device = cuda_device(targets)
        # FSDP's state_dict() changes the model, so it cannot be called beside a running step.
        self.needs_still_loop = any(
            fsdp1_units(target.live) or any(map(is_dtensor, parameters_of(target))) for target in targets
        )
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._samples: list[torch.Tensor] = []
        self._copy: _Copy | None = None
        self._rng: object = None
        self._loaders: dict[str, LoaderState] = {}
        self._no_copy = "a module has extra state, which cannot be watched" if self._watched.has_extra_state else ""
        self._has_given_up = bool(self._no_copy)

    def note(self, extras: dict[str, Any] | None) -> None:
        """It never waits for the GPU."""
        if self._has_given_up:
            return
        self._copy = None
        if any(map(_would_start_loading, self._targets)):
            self._no_copy = "a data loader in `others` had not been started"
            return
        try:
            states = {target.name: target.live.state_dict() for target in self._targets if _is_copied(target)}
            settings = {target.name: _settings(target) for target in self._targets if target.role == "optimizer"}
            self._versions, self._samples = self._watched.versions(), self._watched.samples()
            self._copy = _Copy((states, settings, extras or {}))
        except Exception as error:
            # Training must not end over a precaution. A real save reports what is wrong with an object.
            self._has_given_up = True
            self._no_copy = f"the schedulers, `others` and `extras` cannot be copied after each step ({error})"
            return
        self._rng = generators.capture(self._device, one_gpu=self._one_gpu)
        self._loaders = {item.name: item.live.now() for item in self._targets if isinstance(item.live, StatefulLoader)}

    def obstacle(self) -> str | None:
        """Why the step can no longer be saved, or None if it can."""
        if self._copy is None:
            return self._no_copy
        if self._device is not None:
            # This may be another thread, and so another stream, than the loop's.
            torch.cuda.synchronize(self._device)
        watched = _Watched(self._targets)
        if _numbered(watched.versions()) == _numbered(self._versions):
            samples = watched.samples()
            if len(samples) == len(self._samples) and all(map(_has_same_bits, samples, self._samples)):
                return None
        return "weights or buffers have changed since"

    def check(self) -> None:
        if obstacle := self.obstacle():
            raise CheckpointError(f"The last finished step could not be saved: {obstacle}.")

    def collect(self, ranks: RankGroup) -> RankState:
        self.check()
        assert self._copy is not None
        states, settings, extras = self._copy.value()
        earlier_ones = {name: _Earlier(state) for name, state in states.items()} | self._loaders
        targets = [replace(item, live=earlier_ones.get(item.name, item.live)) for item in self._targets]
        own = collect(targets, extras, ranks)
        for name, groups in settings.items():
            for group, earlier in zip(own.sections[name].state.get("param_groups", []), groups, strict=False):
                group.update(to_plain({key: earlier[key] for key in earlier if key in group}, name, for_torch=True))
        own.rng = to_plain(self._rng, "rng")
        return own


class _Watched:
    """The tensors that are saved from where they are. Walking the modules is too slow to do after each step."""

    def __init__(self, targets: list[Target]) -> None:
        models = [target.live for target in targets if isinstance(target.live, torch.nn.Module)]
        # DDP rewrites these before any forward pass, also one of an evaluation, so only their values can tell.
        rewritten = {number for model in models for number in broadcast_buffers(model)}
        self._places: list[tuple[dict[str, Any], str]] = []
        modules = [module for model in models for module in model.modules()]
        self.has_extra_state = any(map(has_extra_state, modules))
        statistics: list[torch.Tensor] = []
        buffers: list[torch.Tensor] = []
        for module in modules:
            self._places += [
                (module._parameters, name) for name, item in module._parameters.items() if _has_version(item)
            ]
            for name, buffer in module._buffers.items():
                if buffer is None or not _has_version(buffer) or name in module._non_persistent_buffers_set:
                    continue
                if id(buffer) not in rewritten:
                    self._places.append((module._buffers, name))
                if not is_running_statistic(name):
                    buffers.append(buffer)
                elif id(buffer) not in rewritten or not buffer.is_floating_point():
                    # Under DDP the count of batches is the one statistic that all ranks have alike.
                    statistics.append(buffer)
        optimizers = [target for target in targets if target.role == "optimizer"]
        inside = {id(weight) for model in models for weight in model.parameters()}
        self._outside = [item for target in optimizers for item in parameters_of(target) if id(item) not in inside]
        # Fused optimizers, CUDA graphs and writes through `.data` leave versions as they were.
        weights = [list(parameters_of(target)) for target in optimizers or targets]
        self._sampled = [sampled(tensors) for tensors in (statistics, buffers, *weights)]
        self._scalers = [target.live for target in targets if target.role == "scaler"]

    def versions(self) -> list[tuple[torch.Tensor, int]]:
        tensors = [table[name] for table, name in self._places] + self._outside
        return [(item, item._version) for item in tensors]

    def samples(self) -> list[torch.Tensor]:
        scales = [item for scaler in self._scalers for item in vars(scaler).values() if isinstance(item, torch.Tensor)]
        tensors = [local_part(item).detach() for items in (*self._sampled, scales) for item in items]
        readable = [item for item in tensors if item.numel() and item.untyped_storage().nbytes()]
        return [last_values(item, _SAMPLED_VALUES) for item in readable]


def _has_version(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_inference()


def _numbered(versions: list[tuple[torch.Tensor, int]]) -> list[tuple[int, int]]:
    return [(id(tensor), version) for tensor, version in versions]


def _has_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.cpu().view(torch.uint8), other.cpu().view(torch.uint8))


def _is_copied(target: Target) -> bool:
    """An EMA changes only with the weights. A scaler's state_dict() would wait for the GPU."""
    has_own_way = isinstance(target.live, torch.nn.Module | StatefulLoader)
    return not has_own_way and target.role not in ("optimizer", "ema", "scaler")


def _would_start_loading(target: Target) -> bool:
    """Asked for its state, an idle StatefulDataLoader starts its workers and draws a seed."""
    return isinstance(target.live, torch.utils.data.DataLoader) and target.live._iterator is None


def _settings(target: Target) -> list[dict[str, Any]]:
    groups = getattr(target.live, "param_groups", [])
    return [{key: value for key, value in group.items() if key not in PARAMETER_LIST_KEYS} for group in groups]


class _Earlier:
    def __init__(self, state: object) -> None:
        self._state = state

    def state_dict(self) -> object:
        return self._state


class _Copy:
    """A deep copy that gives up early on a large value. Pickling makes one many times faster than copy.deepcopy."""

    def __init__(self, value: object) -> None:
        self._parts: list[bytes] = []
        self._tensors: list[torch.Tensor] = []
        self._nbytes = 0
        _Pickler(self).dump(value)

    def value(self) -> Any:
        return _Unpickler(b"".join(self._parts), self._tensors).load()

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes)
        self._parts.append(bytes(data))

    def keep(self, tensor: torch.Tensor) -> int:
        self._count(tensor.numel() * tensor.element_size())
        self._tensors.append(tensor.detach().clone())
        return len(self._tensors) - 1

    def _count(self, nbytes: int) -> None:
        self._nbytes += nbytes
        if self._nbytes > _MOST_BYTES:
            raise ValueError(f"they hold over {_MOST_BYTES // 1024} KiB")


class _KeptTensor:
    """Names, in a pickle, the lookup of a tensor that stayed outside it."""


class _Pickler(pickle.Pickler):
    def __init__(self, copy: _Copy) -> None:
        # This protocol hands over an array without copying it first.
        super().__init__(copy, protocol=5)
        self._copy = copy

    def reducer_override(self, value: object) -> Any:
        return (_KeptTensor, (self._copy.keep(value),)) if isinstance(value, torch.Tensor) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _KeptTensor else found
