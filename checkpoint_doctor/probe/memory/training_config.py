"""Reads and records how a model and its optimizers are set up."""

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch

from ...base.dtypes import dtype_text
from ...checkpoints.keys import unwrapped
from ...recording.events import Setting
from ...recording.memory_events import ModelMakeup, OptimizerLoad, OptimizerMakeup, TrainingConfig
from ...recording.places import here
from ...recording.plan import FIRST_STEPS
from .. import budgets
from ..objects.models import (
    has_gradient,
    named_parameters,
    parameters_in,
    parameters_of,
    settings_of,
    state_items,
    state_storages,
    stepped_by,
    wholes_of,
)
from ..recorder.observer import Observer, Target
from ..recorder.recorder import Recorder
from ..tensors import bytes_of, storages_of, tensors_in
from ..torch_internals import modules_in

_SHOWN_GROUPS, _SHOWN_NAMES, _SHOWN_TIES = 16, 200, 50
_USUAL_SETTINGS = frozenset({"lr", "initial_lr", "weight_decay", "momentum", "betas", "eps"})
_MAPPED = "disk (a mapped file)"

Groups = list[dict[str, Setting]]


@functools.cache
def _arguments(cls: type) -> dict[str, object]:
    """Those of its constructor and of its base classes' constructors, each with its default."""
    constructors = [vars(base).get("__init__") for base in reversed(cls.__mro__)]
    signatures = [inspect.signature(function) for function in constructors if inspect.isfunction(function)]
    return {name: argument.default for signature in signatures for name, argument in signature.parameters.items()}


def settings_at_default(optimizer: torch.optim.Optimizer, groups: Groups) -> list[str]:
    cls: type = type(optimizer)
    defaults = {name: _as_setting(value) for name, value in _arguments(cls).items()}
    return [name for name, value in defaults.items() if all(group.get(name) == value for group in groups)]


def group_settings(optimizer: torch.optim.Optimizer) -> Groups:
    """Some optimizers keep running figures in their groups too. A number counts only if the user can pass it."""
    cls: type = type(optimizer)
    chosen = _arguments(cls).keys() | _USUAL_SETTINGS
    return [
        {
            str(key): _as_setting(value)
            for key, value in settings_of(group).items()
            if key in chosen or isinstance(value, bool)
        }
        for group in optimizer.param_groups[:_SHOWN_GROUPS]
    ]


def _as_setting(value: object) -> Setting:
    """Anything but plain values goes by its type. Reading a tensor would wait for its device."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value):
        return list(value)
    return f"a {type(value).__name__}"


@dataclass
class OptimizerNotes:
    """What its first updates showed."""

    groups: Groups = field(default_factory=list)
    varying: set[str] = field(default_factory=set)
    # The ids of the parameters that have had a gradient.
    updated: set[int] = field(default_factory=set)

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        groups = group_settings(optimizer)
        for before, now in zip(self.groups, groups, strict=False):
            self.varying.update(key for key in now if before.get(key) != now[key])
        self.groups = groups
        self.updated.update(id(param) for param in parameters_of(optimizer) if has_gradient(param))


def optimizer_config(
    optimizer: torch.optim.Optimizer, notes: OptimizerNotes | None, in_use: Collection[int]
) -> OptimizerMakeup:
    """`notes` is None before its first update. `in_use` has the ids of the parameters of the modules that ran."""
    config = OptimizerMakeup(
        identity=id(optimizer),
        kind=type(optimizer).__name__,
        elements=sum(param.numel() for param in parameters_of(optimizer)),
        has_stepped=notes is not None,
        groups=notes.groups if notes else group_settings(optimizer),
        varying=sorted(notes.varying) if notes else [],
    )
    own = stepped_by([optimizer])
    for owner, entry in state_items(optimizer):
        if id(owner) in own and isinstance(entry, dict):
            _add_state(config, entry)
            if notes and id(owner) not in notes.updated:
                config.idle_bytes += bytes_of(tensors_in(entry))
        # State under a name is the optimizer's own affair. torch leaves a number where it found no parameter.
        elif isinstance(owner, int | torch.Tensor) and (nbytes := bytes_of(tensors_in(entry))):
            config.orphan_entries += 1
            config.orphan_bytes += nbytes
    if in_use and notes:
        unused = [param for key, param in own.items() if key not in in_use and key not in notes.updated]
        config.detached_bytes = bytes_of(param for param in unused if param.requires_grad)
    return config


def _add_state(config: OptimizerMakeup, entry: dict[object, object]) -> None:
    for key, value in entry.items():
        # Counters are left out: where they are has a finding of its own.
        for tensor in (tensor for tensor in tensors_in(value) if tensor.dim()):
            for storage in storages_of(tensor):
                place = _MAPPED if getattr(storage, "filename", None) else str(storage.device)
                nbytes = min(storage.nbytes(), tensor.numel() * tensor.element_size())
                _count(config.state_places.setdefault(str(key), {}), place, nbytes)
                _count(config.state_dtypes.setdefault(str(key), {}), dtype_text(tensor.dtype), nbytes)


def _count(sizes: dict[str, int], name: str, nbytes: int) -> None:
    sizes[name] = sizes.get(name, 0) + nbytes


def _named_parameters(modules: list[torch.nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied parameter comes under each of its names. A module that is inside another comes only as part of that."""
    wholes = wholes_of(modules)
    outermost = [module for module in modules if wholes[id(module)] is module]
    for module in outermost:
        prefix = f"{type(module).__name__}." if len(outermost) > 1 else ""
        for path, param in named_parameters(module):
            if not torch.nn.parameter.is_lazy(param):
                yield prefix + unwrapped(".".join(path)), param


def model_config(modules: list[torch.nn.Module], stepped: set[int], with_gradients: set[int]) -> ModelMakeup:
    """The two sets have ids: of the parameters that an optimizer has, and of those that have had a gradient."""
    names: dict[int, list[str]] = {}
    parameters: dict[int, torch.Tensor] = {}
    for name, param in _named_parameters(modules):
        names.setdefault(id(param), []).append(name)
        parameters[id(param)] = param
    dtypes: Counter[str] = Counter()
    devices: Counter[str] = Counter()
    for param in parameters.values():
        dtypes[dtype_text(param.dtype)] += param.numel() * param.element_size()
        devices[str(param.device)] += param.numel() * param.element_size()
    trained = [key for key, param in parameters.items() if param.requires_grad]
    switches = Counter(
        name for part in modules_in(modules) for name, value in vars(part).items() if value is True and name[:1] != "_"
    )
    updated = stepped & with_gradients
    return ModelMakeup(
        dtypes=dict(dtypes),
        devices=dict(devices),
        elements=sum(param.numel() for param in parameters.values()),
        trained_elements=sum(parameters[key].numel() for key in trained),
        trained=[names[key][0] for key in trained[:_SHOWN_NAMES]],
        frozen=[names[key][0] for key, param in parameters.items() if not param.requires_grad][:_SHOWN_NAMES],
        ties=[sorted(tied) for tied in names.values() if len(tied) > 1][:_SHOWN_TIES],
        switches=dict(switches),
        unstepped_bytes=bytes_of(parameters[key] for key in (with_gradients - stepped) & parameters.keys()),
        updated_elements=sum(param.numel() for key, param in parameters.items() if key in updated),
        not_updated=[names[key][0] for key in parameters if key not in updated][:_SHOWN_NAMES],
    )


class TrainingConfigObserver(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By id, and weakly: the modules that ran with gradients on since the last step.
        self._running: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        # And those of the steps before. The first step's are dropped: start-up may have run others.
        self._ran: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._notes: dict[int, OptimizerNotes] = {}
        self._with_gradients: set[int] = set()
        self._loads = 0
        # While an optimizer loads: its settings before, and its state with each storage's bytes.
        self._settings_before: Groups | None = None
        self._state_before: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._is_done = False

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        if not self._is_done and torch.is_grad_enabled():
            self._running[id(module)] = module

    def state_loading(self, target: Target) -> None:
        if not isinstance(target, torch.optim.Optimizer) or self._is_done or self._loads >= budgets.OPTIMIZER_LOADS:
            return
        self._loads += 1
        self._settings_before = group_settings(target)
        devices = {param.device for param in parameters_of(target)}
        on_device = [storage for storage in state_storages(target).values() if storage.device in devices]
        self._state_before = [(weakref.ref(storage), storage.nbytes()) for storage in on_device]
        # The load may raise, and then its parameters are the likely reason.
        self._recorder.training.add(target)
        self._write()

    def state_loaded(self, target: Target, state: object) -> None:
        if self._settings_before is None or not isinstance(target, torch.optim.Optimizer):
            return
        kept = state_storages(target)
        event = OptimizerLoad(
            identity=id(target),
            location=here().location,
            before=self._settings_before,
            after=group_settings(target),
            at_default=settings_at_default(target, self._settings_before),
            replaced_bytes=sum(nbytes for storage, nbytes in self._state_before if id(storage()) not in kept),
        )
        self._settings_before, self._state_before = None, []
        self._recorder.write(event)
        # A process that fails may not get to say anything more.
        self._write()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_done:
            return
        is_first_update = id(optimizer) not in self._notes
        self._notes.setdefault(id(optimizer), OptimizerNotes()).note_update(optimizer)
        self._with_gradients.update(key for key, param in parameters_in(self._modules()).items() if has_gradient(param))
        if is_first_update:
            self._write()

    def stepped(self, steps: int) -> None:
        if self._is_done:
            return
        self._write()
        if steps > 1:
            self._ran.update(self._running)
        self._running.clear()
        self._is_done = steps >= FIRST_STEPS

    def finish(self) -> None:
        if self._running and not self._recorder.steps and self._recorder.training.optimizers:
            self._write()

    def _modules(self) -> list[torch.nn.Module]:
        return list({**self._ran, **self._running}.values())

    def _write(self) -> None:
        known = dict(self._recorder.training.optimizers)
        optimizers = [known[key] for key in dict.fromkeys([*self._notes, *known]) if key in known]
        modules = self._modules()
        in_use, stepped = parameters_in(modules), set(stepped_by(optimizers))
        config = TrainingConfig(
            step=self._recorder.steps,
            model=model_config(modules, stepped, self._with_gradients) if modules else None,
            optimizers=[optimizer_config(item, self._notes.get(id(item)), in_use) for item in optimizers],
        )
        self._recorder.write(config)
