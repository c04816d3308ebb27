"""Records where saved state does not have the structure of the object that it is given to."""

import dataclasses
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...checkpoints.keys import unwrapped
from ...recording.events import Event, Place
from ...recording.places import here
from ...recording.resume_events import LASTING, MENDED, TELLING, Misfit
from ...recording.state_events import Value
from .. import budgets
from ..objects.checkpoints import LoadedFiles
from ..objects.models import stepped_by, tensors_by_key
from ..objects.training import Training
from ..state.samples import Sampler
from ..state.values import is_tensor
from .observer import Observer, Target

_FOLLOWED_KEYS, _SHOWN_KEYS = 32, 20


@dataclass
class _Open:
    """A misfit that the script may yet put right."""

    event: Misfit
    target: "weakref.ref[Target]"
    # Some of the parameters that got nothing, each as the call left it.
    unfilled: list[tuple["weakref.ref[torch.Tensor]", Value]]

    def is_filled(self) -> bool:
        """Moving, casting or sharding a parameter fills nothing."""
        pairs = [
            (before, Sampler().describe(param, "")) for ref, before in self.unfilled if (param := ref()) is not None
        ]
        filled = [
            now.digest != before.digest
            for before, now in pairs
            if now and now.sample and (now.shape, now.dtype) == (before.shape, before.dtype)
        ]
        return 2 * sum(filled) > len(filled)


class Misfits(Observer):
    def __init__(self, write: Callable[[Event], None], files: LoadedFiles, training: Training) -> None:
        self._write, self._files, self._training = write, files, training
        self._open: list[_Open] = []
        self._count = 0
        self._has_stepped = False

    def state_load_ended(self, target: Any, state: Any, outcome: object, place: Place | None = None) -> None:
        is_optimizer = isinstance(target, torch.optim.Optimizer)
        if (
            not isinstance(state, Mapping)
            or self._count >= budgets.STATE_LOADS
            or (self._has_stepped and not is_optimizer)
        ):
            return
        event = _of_optimizer(target, state, outcome) if is_optimizer else _of_module(target, state, outcome)
        for item in list(self._open):
            if (item.target() is target and (event is None or item.event.raised)) or item.is_filled():
                self._close(item, MENDED)
        if event:
            event.path = next((file.path for file in reversed(self._files.all) if file.gave(state)), None)
            self._open.append(_Open(event, weakref.ref(target), [] if is_optimizer else _unfilled(target, event)))
            self._add(event, outcome, place or here())

    def planned(self, planner: Any, error: BaseException) -> None:
        """A distributed load has raised. Its planner knows what was asked for, and what the folder has."""
        saved = {key: _shape(getattr(item, "size", None)) for key, item in planner.metadata.state_dict_metadata.items()}
        live = {key: _shape_of(value) for key, value in planner.state_dict.items()}
        event = Misfit(number=0, class_name="the state dict", saved=saved, live_shapes=_other_shapes(saved, live))
        event.missing = {key: shape for key, shape in live.items() if key not in saved}
        event.unexpected, event.is_distributed = [key for key in saved if key not in live], True
        if event.missing or event.live_shapes:
            self._add(event, error, here())

    def _add(self, event: Misfit, outcome: object, place: Place) -> None:
        self._count += 1
        event.number, event.raised = self._count, type(outcome).__name__ if isinstance(outcome, BaseException) else None
        vars(event).update(vars(place))
        self._write(event)

    def _close(self, item: _Open, status: str) -> None:
        self._open.remove(item)
        self._write(dataclasses.replace(item.event, status=status))

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_stepped = True
        while self._open:
            item, stepped = self._open[0], stepped_by(self._training.optimizers.values())
            item.event.misses_trained = any(id(ref()) in stepped for ref, _ in item.unfilled)
            self._close(item, MENDED if item.target() is None or item.is_filled() else LASTING)

    def finish(self) -> None:
        """An optimizer's own load_state_dict need not call torch's, as that of bitsandbytes does not."""
        error = getattr(sys, "last_value", None)
        if error is None or any(item.event.raised for item in self._open):
            return
        for frame, _ in traceback.walk_tb(error.__traceback__):
            names = frame.f_code.co_varnames[:2] if frame.f_code.co_name == "load_state_dict" else ()
            given = [frame.f_locals.get(name) for name in names]
            if len(given) == 2 and issubclass(type(given[0]), torch.optim.Optimizer):
                self.state_load_ended(given[0], given[1], error, here(error))
                return


def _shape(size: Any) -> list[int] | None:
    return None if size is None else list(size)


def _shape_of(value: Any) -> list[int] | None:
    return list(value.shape) if is_tensor(value) and not torch.nn.parameter.is_lazy(value) else None


def _other_shapes(saved: dict[str, list[int] | None], live: dict[str, list[int] | None]) -> dict[str, list[int]]:
    return {key: shape for key, shape in live.items() if shape is not None and saved.get(key) not in (None, shape)}


def unmatched_keys(outcome: object) -> tuple[list[str], list[str]] | None:
    """The missing and the unexpected. Where torch raises, it has them only in the variables of its own frame."""
    if isinstance(outcome, BaseException):
        frames = (frame for frame, _ in traceback.walk_tb(outcome.__traceback__))
        found = [frame.f_locals for frame in frames if frame.f_globals is vars(torch.nn.modules.module)]
        keys = found[0] if found else {}
    else:
        keys = {name: getattr(outcome, name) for name in ("missing_keys", "unexpected_keys") if hasattr(outcome, name)}
    return (list(keys["missing_keys"]), list(keys["unexpected_keys"])) if "missing_keys" in keys else None


def _of_module(module: torch.nn.Module, state: Mapping[Any, Any], outcome: object) -> Misfit | None:
    has_raised = isinstance(outcome, BaseException)
    missing, unexpected = unmatched_keys(outcome) or ([], [])
    # Under strict=False a state may well be a part of the model's, or the model a part of the state's.
    if not has_raised and not (missing and unexpected):
        return None
    live = {key: _shape_of(tensor) for key, tensor in tensors_by_key(module).items()}
    saved = {str(key): _shape_of(value) for key, value in state.items()}
    shapes = _other_shapes(saved, live) if has_raised else {}
    if not (missing or unexpected or shapes):
        return None
    return Misfit(
        number=0,
        class_name=type(module).__name__,
        saved=saved,
        missing={key: live.get(key) for key in missing},
        unexpected=unexpected,
        live_shapes=shapes,
        nested_in=next((str(key) for key, value in state.items() if _has_keys(value, missing)), None),
    )


def _has_keys(value: object, keys: list[str]) -> bool:
    inner = {unwrapped(key) for key in value if type(key) is str} if isinstance(value, dict) else set()
    return 2 * len(inner.intersection(map(unwrapped, keys))) > len(keys)


def _unfilled(module: torch.nn.Module, event: Misfit) -> list[tuple["weakref.ref[torch.Tensor]", Value]]:
    tensors, lacking = tensors_by_key(module), {*event.missing, *event.live_shapes}
    # A tied parameter is filled under its other key.
    filled = {id(tensor) for key, tensor in tensors.items() if key in event.saved and key not in lacking}
    found = [item for key, item in tensors.items() if key in lacking and isinstance(item, torch.nn.Parameter)]
    found = [param for param in found if id(param) not in filled]
    described = ((param, Sampler().describe(param, "")) for param in found[:: len(found) // _FOLLOWED_KEYS | 1])
    return [(weakref.ref(param), value) for param, value in described if value and value.digest.startswith(TELLING)]


def _of_optimizer(optimizer: torch.optim.Optimizer, state: Mapping[Any, Any], outcome: object) -> Misfit | None:
    groups, entries = state.get("param_groups"), state.get("state")
    event = Misfit(number=0, class_name=type(optimizer).__name__)
    event.live_groups = live = [
        [_shape_of(param) or [] for param in group["params"]] for group in optimizer.param_groups
    ]
    if not isinstance(groups, list | tuple) or not isinstance(entries, dict):
        event.unexpected = list(map(str, state))[:_SHOWN_KEYS]
        return event if isinstance(outcome, KeyError) else None
    event.saved_groups = saved = [
        [_state_shape(dict.get(entries, key)) for key in group.get("params", ())] for group in groups
    ]
    if isinstance(outcome, BaseException):
        return None if list(map(len, saved)) == list(map(len, live)) else event
    event.missing_settings = [
        key for key in optimizer.defaults if any(key not in group for group in optimizer.param_groups)
    ]
    pairs = (pair for both in zip(saved, live, strict=False) for pair in zip(*both, strict=False))
    return event if event.missing_settings or any(shape not in (None, own) for shape, own in pairs) else None


def _state_shape(entry: object) -> list[int] | None:
    """None also where its tensors have several shapes, as factored or quantized state does."""
    values = entry.values() if type(entry) is dict else ()
    shapes = {tuple(value.shape) for value in values if is_tensor(value) and value.dim()}
    return list(shapes.pop()) if len(shapes) == 1 else None
