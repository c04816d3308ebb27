"""Follows the modules and optimizers that load_state_dict was called on, to see which line changes what they got."""

import weakref
from collections.abc import Hashable

import torch

from ...recording.resume_events import mark_of_setting
from ..objects.models import settings_of, state_items
from ..recorder.observer import Target
from ..torch_internals import parameters_and_buffers
from .samples import Sampler, stamp_of
from .values import is_tensor

# Each value's mark, by what tells at little cost that it is still the same.
_Marks = dict[Hashable, str]


class LoadTargets:
    def __init__(self) -> None:
        self._targets: list[tuple[weakref.ref[Target], _Marks]] = []

    def add(self, target: Target) -> None:
        if all(known() is not target for known, _ in self._targets):
            self._targets.append((weakref.ref(target), _marks(target, {})))

    def changes(self, only: Target | None, anew: bool) -> tuple[list[str], list[str]]:
        """The marks that came and those that went, since it was last asked. `anew` trusts no stamp."""
        came: set[str] = set()
        went: set[str] = set()
        for number, (reference, before) in enumerate(self._targets):
            target = reference()
            if only is None or target is only:
                now = {} if target is None else _marks(target, {} if anew else before)
                came |= set(now.values()) - set(before.values())
                went |= set(before.values()) - set(now.values())
                self._targets[number] = reference, now
        return sorted(came), sorted(went)


def _marks(target: Target, known: _Marks) -> _Marks:
    sampler, marks = Sampler(), _Marks()
    if isinstance(target, torch.nn.Module):
        tensors = [tensor for tensors in parameters_and_buffers([target]) for tensor in tensors]
    else:
        entries = [entry for _, entry in state_items(target) if type(entry) is dict]
        tensors = [value for entry in entries for value in entry.values() if is_tensor(value) and value.dim()]
        for number, group in enumerate(target.param_groups):
            for key, setting in settings_of(group).items():
                if value := sampler.describe(setting, ""):
                    marks[number, key] = mark_of_setting(number, key, value)
    for tensor in tensors:
        stamp = stamp_of(tensor)
        if stamp in known:
            marks[stamp] = known[stamp]
        elif value := sampler.describe(tensor, ""):
            marks[stamp] = value.digest
    return marks
