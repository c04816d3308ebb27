"""Reads how a model and its optimizers are set up."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from ...core.dtypes import dtype_text
from ...core.names import unwrapped
from ...recording.events import Setting
from ...recording.ledgers import ModelMakeup, OptimizerMakeup
from ..holders.training import Storages, distinct_storages, parameters_of
from ..tensors import storages_of, tensors_in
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
            for key, value in group.items()
            if key != "params" and (key in chosen or isinstance(value, bool))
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


def state_items(optimizer: torch.optim.Optimizer) -> list[tuple[object, object]]:
    """By the base class's view, which does not place pending state."""
    return list(dict.items(optimizer.state)) if isinstance(optimizer.state, dict) else []


def state_storages(optimizer: torch.optim.Optimizer) -> Storages:
    # Taken apart here, since walking them would be several times slower.
    parts = [entry.values() if type(entry) is dict else [entry] for _, entry in state_items(optimizer)]
    return distinct_storages(tensor for values in parts for value in values for tensor in tensors_in(value))


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(storage.nbytes() for storage in distinct_storages(tensors).values())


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


def has_gradient(param: torch.Tensor) -> bool:
    return param.is_leaf and param.grad is not None


def optimizer_makeup(
    optimizer: torch.optim.Optimizer, notes: OptimizerNotes | None, in_use: set[int]
) -> OptimizerMakeup:
    """`notes` is None before its first update. `in_use` has the ids of the parameters of the modules that ran."""
    makeup = OptimizerMakeup(
        identity=id(optimizer),
        kind=type(optimizer).__name__,
        elements=sum(param.numel() for param in parameters_of(optimizer)),
        has_stepped=notes is not None,
        groups=notes.groups if notes else group_settings(optimizer),
        varying=sorted(notes.varying) if notes else [],
    )
    own = {id(param): param for param in parameters_of(optimizer)}
    for owner, entry in state_items(optimizer):
        if id(owner) in own and isinstance(entry, dict):
            _add_state(makeup, entry)
            if notes and id(owner) not in notes.updated:
                makeup.idle_bytes += _bytes_of(tensors_in(entry))
        # State under a name is the optimizer's own affair. torch leaves a number where it found no parameter.
        elif isinstance(owner, int | torch.Tensor) and (nbytes := _bytes_of(tensors_in(entry))):
            makeup.orphan_entries += 1
            makeup.orphan_bytes += nbytes
    if in_use and notes:
        unused = [param for key, param in own.items() if key not in in_use and key not in notes.updated]
        makeup.detached_bytes = _bytes_of(param for param in unused if param.requires_grad)
    return makeup


def _add_state(makeup: OptimizerMakeup, entry: dict[object, object]) -> None:
    for key, value in entry.items():
        # Counters are left out: where they are has a finding of its own.
        for tensor in (tensor for tensor in tensors_in(value) if tensor.dim()):
            for storage in storages_of(tensor):
                place = _MAPPED if getattr(storage, "filename", None) else str(storage.device)
                nbytes = min(storage.nbytes(), tensor.numel() * tensor.element_size())
                _count(makeup.state_places.setdefault(str(key), {}), place, nbytes)
                _count(makeup.state_dtypes.setdefault(str(key), {}), dtype_text(tensor.dtype), nbytes)


def _count(sizes: dict[str, int], name: str, nbytes: int) -> None:
    sizes[name] = sizes.get(name, 0) + nbytes


def _named_parameters(modules: list[torch.nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied parameter comes under each of its names. A module that is inside another comes only as part of that."""
    inner = {id(part) for module in modules for part in modules_in([module])[1:]}
    outermost = [module for module in modules if id(module) not in inner]
    for module in outermost:
        prefix = f"{type(module).__name__}." if len(outermost) > 1 else ""
        # The base class's method: wrappers override it, and some gather their shards in it.
        for name, param in torch.nn.Module.named_parameters(module, remove_duplicate=False):
            if not torch.nn.parameter.is_lazy(param):
                yield prefix + unwrapped(name), param


def model_makeup(modules: list[torch.nn.Module], stepped: set[int], with_gradients: set[int]) -> ModelMakeup:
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
    return ModelMakeup(
        dtypes=dict(dtypes),
        devices=dict(devices),
        elements=sum(param.numel() for param in parameters.values()),
        trained_elements=sum(parameters[key].numel() for key in trained),
        trained=[names[key][0] for key in trained[:_SHOWN_NAMES]],
        frozen=[names[key][0] for key, param in parameters.items() if not param.requires_grad][:_SHOWN_NAMES],
        ties=[sorted(tied) for tied in names.values() if len(tied) > 1][:_SHOWN_TIES],
        switches=dict(switches),
        unstepped_bytes=_bytes_of(parameters[key] for key in (with_gradients - stepped) & parameters.keys()),
    )
