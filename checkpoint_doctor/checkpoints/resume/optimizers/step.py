"""Restoring an optimizer.

Its own load_state_dict always runs, so hooks fire and settings are restored as torch would. The per-parameter state
goes around it: torch would cast it, keep the saved strides, and hold two copies at once.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ....base.errors import MismatchError
from ....base.text import counted, listing
from ...formats.sections.state_dicts import optimizer_state
from ...index import DenseTensor, Placeholder, SavedTensor, Section, Storage
from ...live.torch_internals import has_load_pre_hooks, is_stock, takes_load_hooks
from ...storage.private_copy import NoPrivateCopy, make_private
from ...tensors.pieces import keep_only_needed
from ...tensors.transfer import check
from ...tree import children, dense_tensors, storages, walk
from ..allocation import Place, Views, moved
from ..job import Job
from ..loader import names_a_class
from ..settings import keep_in_group, kept_settings, replaced_in_groups, report_replaced
from .match import match_state, report_match, stock_kind
from .pairing import StateMatch
from .pending_state import Pending, PendingState
from .state_layout import ParameterState, StateLayout, keys_saved_on_host, offloaded_buffers, trained_on_gpu


class _Rehearsed(Exception):
    """Stops a load after the optimizer's pre-hooks have run, before it changes anything."""


class OptimizerStep:
    def __init__(self, job: Job, name: str, optimizer: Any, section: Section) -> None:
        self.job, self.name, self.optimizer, self.section = job, name, optimizer, section
        self.saved = optimizer_state(section.state)
        self.hookable = takes_load_hooks(optimizer)
        self.overridden = not self.hookable or not is_stock(optimizer.load_state_dict, "torch.optim.optimizer")
        self.has_pre_hooks = self.hookable and has_load_pre_hooks(optimizer)
        self.streams = not self.overridden and not self.has_pre_hooks
        if section.is_partitioned:
            raise MismatchError(f"{section.key!r} is one rank's flat ZeRO partition, which only DeepSpeed can load.")
        if self.saved is None and self.streams:
            raise MismatchError(f"{section.key!r} is not an optimizer's state dict, so it cannot restore {name}.")
        self.layout = self._layout()
        self.match = StateMatch()
        if self.saved is not None and not self.has_pre_hooks and hasattr(optimizer, "param_groups"):
            self.match = self._match(self.saved)
        self.groups_before = [dict(group) for group in getattr(optimizer, "param_groups", ())]
        self.kept = [kept_settings(job, group) for group in self.groups_before]
        self.receiver = job.receiver(name, section.state, lambda: [optimizer])
        self.loader = job.loader(self.receiver)
        self.buffers: dict[torch.Tensor, dict[object, torch.Tensor]] = {}
        self.allocated: dict[object, object] = {}
        # Tensors that were saved on a GPU, and that load_state_dict gets on the host but may not place.
        self.unplaced: list[tuple[weakref.ref[torch.Tensor], torch.device]] = []
        self.late = False
        self.reason = ""
        self.state_dict: dict[str, Any] = {}

    def _layout(self) -> StateLayout:
        kind, dtype_from = stock_kind(self.optimizer), self.job.state_dtype
        if dtype_from == "auto":
            dtype_from = "param" if kind else "saved"
        if kind or not trained_on_gpu(self.job.index, self.section):
            return StateLayout(kind, dtype_from, saved_on_gpu=False)
        entries = [entry for saved in _state_dicts_in(self.section.state) for entry in _entries_of(saved)]
        return StateLayout(kind, dtype_from, saved_on_gpu=True, host_keys=keys_saved_on_host(entries))

    def _match(self, saved: dict[str, Any]) -> StateMatch:
        try:
            match = match_state(self.job, self.optimizer, saved, self.section)
        except MismatchError as error:
            raise MismatchError(f"{self.section.label} does not fit {self.name}: {error}.") from None
        # A wrapper's match comes first, and covers the parameters of every rank.
        self.job.matches.setdefault(id(self.optimizer), match)
        return match

    def prepare(self) -> None:
        if self.layout.kind is None:
            self.loader.views = Views(self.section.state)
            if self.hookable:
                self.buffers = offloaded_buffers(self.optimizer)
        self.late, self.reason = self._choose_placement()
        if self.streams:
            self._prepare_to_stream()
        else:
            self._prepare_for_own_loader()

    def _prepare_to_stream(self) -> None:
        match = self.match
        wanted = [
            {key: value for key, value in group.items() if key not in kept}
            for group, kept in zip(match.groups, self.kept, strict=True)
        ]
        name = f"{self.section.key or self.name}.param_groups"
        groups = self.loader.load(name, wanted, self._as_saved, own=self.groups_before)
        self._adjust_settings(groups)
        for saved, group in zip(match.groups, groups, strict=True):
            # The state's entries refer to the saved group, for `fused` and `capturable`.
            saved.update(group)
        self.state_dict = {"state": {}, "param_groups": groups}
        match.loose = self.loader.load(self.section.key, match.loose, self._as_saved)
        if self.late:
            return
        # Running out of memory here changes nothing. State that is being replaced must be freed first, though,
        # and a lazy parameter has no shape before the weights are restored.
        if not self.optimizer.state and not any(map(torch.nn.parameter.is_lazy, match.entries)):
            self.allocated = self._allocate()
            return
        for name, _, entry in match.entries.values():
            if names_a_class(entry):
                # Tried without data, so that a class that cannot be rebuilt is refused before anything changes.
                self.job.loader(self.receiver).load(self._label(name), entry, lambda _: Place(torch.device("meta")))

    def _prepare_for_own_loader(self) -> None:
        def tensors_in(root: object) -> set[DenseTensor]:
            return {tensor for _, tensor in dense_tensors(root)}

        inner = _state_dicts_in(self.section.state)
        settings = tensors_in([saved["param_groups"] for saved in inner])
        per_parameter = tensors_in(self._outside_objects([_entries_of(saved) for saved in inner]))
        made: dict[int, Any] = {}
        self.state_dict = self.loader.begin(
            self.section.key,
            self.section.state,
            lambda saved: self._as_saved(saved) if saved in settings else None,
            own={"param_groups": self.groups_before},
            made=made,
        )
        self.loader.finish()
        for saved in tensors_in(self.section.state) - per_parameter - settings:
            if id(saved) in made and (place := self._as_saved(saved)):
                self.unplaced.append((weakref.ref(made[id(saved)][1]), place.device))
        # Its memory must be free to go once the state is on the device.
        self.loader.views = Views()
        if self.has_pre_hooks and not self.overridden:
            with contextlib.suppress(_Rehearsed), self.optimizer.register_load_state_dict_pre_hook(self._rehearse):
                self.optimizer.load_state_dict(self.job.loader().begin(self.section.key, self.state_dict))

    def _outside_objects(self, root: object) -> list[SavedTensor]:
        """The tensors that `_install` will find. It does not look into a made object, such as a deque."""

        def inside(node: object) -> Iterable[tuple[Any, Any]]:
            is_object = isinstance(node, Placeholder) or (isinstance(node, dict) and self.loader.is_encoded(node))
            return () if is_object else children(node)

        return [node for _, node in walk(root, inside) if isinstance(node, SavedTensor)]

    def _rehearse(self, _: object, state_dict: dict[str, Any]) -> None:
        self._match(state_dict)
        raise _Rehearsed

    def _as_saved(self, saved: object) -> Place | None:
        """A tensor that belongs to no one parameter goes to the parameters' device if it was saved on a GPU."""
        if not isinstance(saved, DenseTensor) or saved.storage is None or saved.storage.device == "cpu":
            return None
        return next((Place(param.device) for group in self.groups_before for param in group["params"]), None)

    def _adjust_settings(self, groups: list[dict[str, Any]]) -> None:
        for group, live, kept in zip(groups, self.groups_before, self.kept, strict=True):
            for key, value in group.items():
                # A learning rate that is a tensor lives where the optimizer was given it.
                like = live.get(key, live.get("lr") if str(key).endswith("lr") else None)
                if isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor):
                    group[key] = moved(value, Place(like.device))
            keep_in_group(group, kept)

    def _choose_placement(self) -> tuple[bool, str]:
        if reason := self._why_not_late():
            return False, reason
        entries = self.match.entries
        names: dict[Storage, str] = {}
        for param, (name, group, entry) in entries.items():
            needed = {key: _needed_part(value, param) for key, value in entry.items()}
            entries[param] = name, group, needed
            for key, value in needed.items():
                names.update(dict.fromkeys(storages(value), f"{self._label(name)}.{key}"))
        if not names:
            return False, "the optimizer has no state to place"
        try:
            where = make_private(names, self.job.verify, check)
        except NoPrivateCopy as reason:
            return False, str(reason)
        return True, f"the state is placed when the first step needs it, and waits in {where}"

    def _why_not_late(self) -> str | None:
        asked, kind, entries = self.job.placement, self.layout.kind, self.match.entries
        if asked == "now":
            return 'placement="now" was asked for'
        if not self.streams:
            return f"{type(self.optimizer).__name__} has load code of its own, which needs the state at once"
        if not entries:
            return "the optimizer has no state to place"
        if asked == "auto":
            if not any(param.is_cuda for param in entries):
                return "the parameters are not on CUDA"
            if kind is None:
                return f"{type(self.optimizer).__name__} is not known to allow late placement"
            if kind.eager_because:
                return kind.eager_because
        saved = [entry for _, _, entry in entries.values()]
        if not all(isinstance(entry, dict) and not self.loader.is_encoded(entry) for entry in saved):
            return "the state is not a dict for each parameter"
        if names_a_class(saved):
            return "the state holds objects, which are rebuilt at once"
        if self.buffers or self.loader.views.has_shared:
            return "the state lies in shared or offloaded memory, which is filled at once"
        if kind is None and not is_stock(self.optimizer.__setstate__, "torch.optim."):
            return f"{type(self.optimizer).__name__} has a __setstate__ of its own, which needs the state at once"
        return None

    def _label(self, parameter_name: str) -> str:
        return f"{self.section.key or self.name}[{parameter_name}]"

    def apply(self) -> None:
        with contextlib.ExitStack() as hooks:
            if self.hookable:
                if not self.streams:
                    hooks.enter_context(self.optimizer.register_load_state_dict_pre_hook(self._take_state))
                hooks.enter_context(self.optimizer.register_load_state_dict_post_hook(self._install, prepend=True))
            self.optimizer.load_state_dict(self.state_dict)
        # Those that were only copied from go with the dict, and never reach the device.
        self.state_dict = {}
        for reference, device in self.unplaced:
            if (tensor := reference()) is not None:
                tensor.data = tensor.data.to(device)
        groups = list(getattr(self.optimizer, "param_groups", ()))
        # A wrapper's load passes none of our hooks, and torch's has copied a kept tensor.
        for group, kept in zip(groups, self.kept, strict=False):
            keep_in_group(group, kept)
        self._report(groups)

    def _report(self, groups: list[dict[str, Any]]) -> None:
        job, result = self.job, self.job.result
        report_match(job, self.name, self.section.key or self.name, job.matches.get(id(self.optimizer), self.match))
        if result.placement != "now":
            result.placement, result.placement_reason = "late" if self.late else "now", self.reason
        report_replaced(job, self.name, replaced_in_groups(job, self.optimizer, self.groups_before, groups))
        if orphans := self.match.orphans:
            job.warn(
                f"{self.section.label} has {counted(len(orphans), 'set')} of state that no parameter owns "
                f"({listing(orphans)}), so no step will use it. Parameters were probably replaced after the "
                "optimizer was built, or the saved groups were edited."
            )
        offloaded = sorted(map(str, self.layout.host_keys - {"step"}))
        if offloaded and any(not param.is_cpu for param in self.match.entries):
            job.note(f"{self.name} has its {listing(offloaded)} on the CPU, where the saved run kept it.")

    def _take_state(self, _: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Runs last among the pre-hooks, and so sees what torch's own loader would have been given."""
        self.match = self._match(state_dict)
        self._adjust_settings(self.match.groups)
        return {**state_dict, "state": {}, "param_groups": self.match.groups}

    def _allocate(self) -> dict[object, object]:
        # One saved object stays one, except in torch's own optimizers, which update each piece of state by itself.
        made: dict[int, object] | None = None if self.layout.kind else {}
        allocated: dict[object, object] = {}
        with torch.inference_mode(False), torch.no_grad():
            for param, (name, group, entry) in self.match.entries.items():
                buffers = self.buffers.get(param, {})
                state = ParameterState(self._label(name), group, entry, param.dtype, param.device, buffers)
                allocated[param] = self.layout.place(self.loader, param, state, made=made)
        return allocated

    def _install(self, optimizer: Any) -> None:
        entries = self.match.entries
        self.job.report_casts(self.name, self.layout.casts({param: item[2] for param, item in entries.items()}))
        if self.late:
            pending = {
                param: Pending(self._label(name), group, entry, param.dtype, param.device)
                for param, (name, group, entry) in entries.items()
            }
            optimizer.state = PendingState(self.layout, pending | self.match.loose, tagged=bool(self.job.index.header))
            return
        state = self.allocated or self._allocate()
        self.loader.finish()
        # __setstate__ is where an optimizer upgrades state from its older versions.
        optimizer.__setstate__(
            {"state": defaultdict(dict, state | self.match.loose), "param_groups": optimizer.param_groups}
        )


def _state_dicts_in(root: object) -> list[dict[str, Any]]:
    """A wrapper has the inner optimizer's state dict inside its own."""
    found = (optimizer_state(node) for _, node in walk(root) if isinstance(node, dict) and "param_groups" in node)
    return [saved for saved in found if saved]


def _entries_of(saved: dict[str, Any]) -> list[object]:
    """Each parameter's state."""
    return [saved["state"].get(number) for group in saved["param_groups"] for number in group["params"]]


def _needed_part(saved: object, param: torch.Tensor) -> object:
    if not isinstance(saved, SavedTensor):
        return saved
    if torch.nn.parameter.is_lazy(param):
        return keep_only_needed(saved, torch.empty(saved.shape, device="meta"))
    return keep_only_needed(saved, param)
