"""Finds what training keeps and does not use: gradients that update nothing, and loaded state that no step reads."""

import weakref
from dataclasses import dataclass

import torch

from ...analysis.names import shared_start
from ...checkpoints.live.torch_internals import local_part
from ...checkpoints.tensors.digests import digest
from ...recording.memory_events import UnusedGradients, UnusedState
from ...recording.places import here, rank_of_process
from ...recording.plan import FIRST_STEPS
from .. import budgets
from ..objects.models import has_gradient, named_parameters, parameters_in, parameters_of, state_items, stepped_by
from ..objects.search import Search, Slot
from ..recorder.observer import Observer, Target
from ..recorder.phases import BACKWARD
from ..recorder.recorder import Recorder
from ..tensors import bytes_of, distinct_storages

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256


def _sample(tensors: list[torch.Tensor]) -> list[int]:
    """Changes when they do. A tensor's count of writes would miss an update through `.data`."""
    spaced = [local_part(tensor.detach()) for tensor in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]]
    flat = [tensor.view(-1) for tensor in spaced if tensor.layout is torch.strided and tensor.is_contiguous()]
    return [digest(values[:: len(values) // _SAMPLED_ELEMENTS + 1]) for values in flat if not values.is_meta]


def _slot_of(wanted: object) -> Slot | None:
    return next(iter(Search(lambda value: value is wanted)), None)


def _is_due(steps: int, last_step: int | None) -> bool:
    """A slow second optimizer or a rare manual update shows only later."""
    return steps in (FIRST_STEPS, last_step) or (steps > FIRST_STEPS and steps.bit_count() == 1)


@dataclass
class _Suspect:
    parameters: list["weakref.ref[torch.Tensor]"]
    sample: list[int]
    event: UnusedGradients
    was_cleared: bool = False

    def alive(self) -> list[torch.Tensor]:
        return [param for ref in self.parameters if (param := ref()) is not None]

    def check(self, steps: int, stepped: set[int]) -> None:
        """An EMA changes at once, as under a manual update. But only the update clears the gradients."""
        has_changed = _sample(self.alive()) != self.sample
        self.event.step = steps
        self.event.changes |= has_changed and steps == FIRST_STEPS
        is_used = self.was_cleared if self.event.changes else has_changed
        if is_used or stepped & set(map(id, self.alive())):
            self.event.bytes = 0


class UnusedGradientsObserver(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By id: the line at which each module last ran with gradients on.
        self._lines: dict[int, str | None] = {}
        self._suspects: list[_Suspect] = []

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        # The second step, since start-up may run modules that training does not.
        if self._recorder.steps == 1 and torch.is_grad_enabled() and id(module) not in self._lines:
            self._lines[id(module)] = here().location

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._lines and self._recorder.steps == 1:
            modules = [module for key, module in self._recorder.training.modules.items() if key in self._lines]
            self._find_suspects(modules)
            self._lines.clear()

    def entered(self, phase: str) -> None:
        if self._suspects and phase == BACKWARD and self._recorder.steps <= FIRST_STEPS:
            for suspect in self._suspects:
                gradients = [param.grad for param in suspect.alive() if param.grad is not None]
                suspect.was_cleared |= not any(_sample(gradients))

    def _find_suspects(self, modules: list[torch.nn.Module]) -> None:
        taken = stepped_by(self._recorder.training.optimizers.values())
        own = parameters_in(self._recorder.training.modules.values())
        if not any(has_gradient(param) for key, param in own.items() if key not in taken):
            return
        # An optimizer that steps only master copies, or their shards, uses every gradient.
        copies = sum(param.numel() for key, param in taken.items() if key not in own)
        # Others may not have stepped yet.
        for slot in Search(lambda value: issubclass(type(value), torch.optim.Optimizer)):
            groups = vars(slot.value).get("param_groups", ())
            taken |= {id(param): param for group in groups for param in group["params"]}
        for module in modules:
            parameters = parameters_in([module])
            found = [param for key, param in parameters.items() if has_gradient(param) and key not in taken]
            if found and 2 * copies * rank_of_process().world_size < sum(param.numel() for param in found):
                taken |= {id(param): param for param in found}
                references = [weakref.ref(param) for param in found]
                self._suspects.append(_Suspect(references, _sample(found), self._event(module, found)))

    def _event(self, module: torch.nn.Module, found: list[torch.Tensor]) -> UnusedGradients:
        ids = set(map(id, found))
        names = [name for name, param in named_parameters(module) if id(param) in ids]
        slot = _slot_of(module)
        # Down to the innermost module that has them all.
        path = [slot.name if slot else type(module).__name__, *shared_start(name[:-1] for name in names)]
        return UnusedGradients(
            step=self._recorder.steps,
            holder=".".join(path),
            location=self._lines[id(module)],
            bytes=bytes_of(param.grad for param in found),
            parameters=len(found),
            first=".".join([path[0], *names[0]]),
        )

    def stepped(self, steps: int) -> None:
        if self._suspects and _is_due(steps, self._recorder.plan.steps):
            stepped = set(stepped_by(self._recorder.training.optimizers.values()))
            for suspect in self._suspects:
                suspect.check(steps, stepped)
                # The next backward pass has yet to show whether that change cleared the gradients.
                if steps > FIRST_STEPS or not suspect.event.changes:
                    self._recorder.write(suspect.event)
            self._suspects = [suspect for suspect in self._suspects if suspect.event.bytes]


# For the id of each parameter, its state tensors by their keys. Counters are left out.
_State = dict[int, dict[object, torch.Tensor]]


def _state_of(optimizer: torch.optim.Optimizer) -> _State:
    return {
        id(owner): {key: value for key, value in entry.items() if isinstance(value, torch.Tensor) and value.dim()}
        for owner, entry in state_items(optimizer)
        if isinstance(entry, dict)
    }


@dataclass
class _Loaded:
    optimizer: "weakref.ref[torch.optim.Optimizer]"
    location: str | None
    # Each parameter, a key of its state, and the tensor that was loaded for that.
    entries: list[tuple["weakref.ref[torch.Tensor]", object, "weakref.ref[torch.Tensor]"]]
    sample: list[int]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for _, _, ref in self.entries if (tensor := ref()) is not None]


class UnusedStateObserver(Observer):
    """Looks for an optimizer that began empty, and built the very state that was loaded into another."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._loaded: list[_Loaded] = []

    def state_loaded(self, target: Target, state: object) -> None:
        self._recorder.training.began_empty.pop(id(target), None)
        if (
            not isinstance(target, torch.optim.Optimizer)
            or self._recorder.steps
            or len(self._loaded) >= budgets.OPTIMIZER_LOADS
        ):
            return
        held = _state_of(target)
        entries = [
            (weakref.ref(param), key, weakref.ref(tensor))
            for param in parameters_of(target)
            for key, tensor in held.get(id(param), {}).items()
        ]
        self._loaded = [loaded for loaded in self._loaded if loaded.optimizer() is not target]
        self._loaded.append(_Loaded(weakref.ref(target), here().location, entries, []))

    def stepped(self, steps: int) -> None:
        if steps == 1:
            self._loaded = [loaded for loaded in self._loaded if self._rebuilt(loaded)]
            for loaded in self._loaded:
                loaded.sample = _sample(loaded.tensors())
        elif self._loaded and steps in (FIRST_STEPS, self._recorder.plan.steps):
            for loaded in self._loaded:
                self._report(loaded)
            self._loaded.clear()

    def _rebuilt(self, loaded: _Loaded) -> tuple[torch.optim.Optimizer, int] | None:
        """The optimizer that did so, and the bytes that it built."""
        owner = loaded.optimizer()
        kept = distinct_storages(loaded.tensors())
        # State that is replaced at each step is in use too.
        if owner is not None and not kept:
            return None
        for other in self._recorder.training.began_empty.values():
            state = _state_of(other) if other is not owner else {}
            built = [state.get(id(param()), {}).get(key) for param, key, _ in loaded.entries]
            storages = distinct_storages(built)
            if storages and not storages.keys() & kept.keys():
                return other, bytes_of(built)
        return None

    def _report(self, loaded: _Loaded) -> None:
        if (rebuilt := self._rebuilt(loaded)) is None or _sample(loaded.tensors()) != loaded.sample:
            return
        owner, (other, nbytes) = loaded.optimizer(), rebuilt
        slot = None if owner is None else _slot_of(owner)
        event = UnusedState(
            location=loaded.location,
            holder=f"{slot.name}.state" if slot else None,
            kept_bytes=bytes_of(loaded.tensors()),
            built_by=type(other).__name__,
            built_bytes=nbytes,
        )
        self._recorder.write(event)
