"""Restoring a module.

Weights stream straight into the existing tensors. The module's own load_state_dict then runs as usual, given those
same tensors, so its copies are no-ops and every hook fires. Only a part whose hooks or overrides may look at the
values gets real tensors in host memory.
"""

import dataclasses
import inspect
import itertools
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from ....base.dtypes import dtype_text
from ....base.errors import MismatchError
from ....base.text import listing
from ...index import SavedTensor, Section
from ...keys import is_running_statistic, unwrapped
from ...live.plain_values import subclass_node
from ...live.torch_internals import (
    hollow_copy,
    is_dtensor,
    is_plain_strided,
    is_stock,
    may_excuse_keys,
    may_read_values,
)
from ...tensors.pieces import is_streamable
from ...tensors.transfer import torch_dtype
from ...tree import rebuilt
from ..job import Job
from ..loader import Loader
from ..salvage import require_whole
from .hazards import may_truncate, survives_cast, unfilled_tensors
from .keys import KeyMatch, live_state, match_keys


class ModelStep:
    def __init__(self, job: Job, name: str, model: nn.Module, section: Section) -> None:
        self.job, self.name, self.model, self.section = job, name, model, section
        if not isinstance(section.state, dict) or not all(isinstance(key, str) for key in section.state):
            raise MismatchError(f"{section.key!r} is not a module's state dict, so it cannot restore {name}.")
        self.live = live_state(model)
        if hollow := [key for key, value in self.live.items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise MismatchError(
                f"{name} is on the meta device ({listing(hollow, 3)}). Call to_empty(device=...) on it first."
            )
        modules = list(model.named_modules(remove_duplicate=False))
        self.custom_prefixes = tuple(f"{path}.".lstrip(".") for path, module in modules if may_read_values(module))
        if not is_stock(model.load_state_dict, "torch.nn.modules."):
            self.custom_prefixes = ("",)
        # Not through self: a cycle would keep the private copy until the next full collection.
        live = self.live
        self.loader = job.loader(job.receiver(name, section.state, lambda: [*model.modules(), *live.values()]))
        self.match = match_keys(model, self.live, _with_tensor_subclasses(job, section), job.index)
        # It may have taken in other sections, such as adapters.
        require_whole(job.index, dataclasses.replace(section, state=self.match.state))
        # load_state_dict also lists tied weights and a peft base model as missing.
        self.first_missing = set(self.match.missing)
        self.hooks_decide = not self.match.fits and (
            bool(self.custom_prefixes) or any(may_excuse_keys(module) for _, module in modules)
        )
        if self.hooks_decide:
            self._rehearse(self.match.state)
        # The buffers that get their saved dtype, and the pairs of dtypes between which nothing is lost.
        self.retyped: dict[str, torch.dtype] = {}
        self.exact_casts: set[tuple[str, str]] = set()
        self._check_casts()
        if job.strict and not self.match.fits:
            raise MismatchError(
                f"{section.label} does not fit {name}: {self.match.describe()}. {_advice(section, self.match)}"
            )
        for key, value in self.match.state.items():
            if key in self.live and nn.parameter.is_lazy(self.live[key]) and isinstance(value, SavedTensor):
                job.lazy_shapes[self.live[key]] = value.shape
        self.unfilled = unfilled_tensors(model, self.live, [*self.match.missing, *self.match.mismatched])
        self.streamed: dict[str, torch.Tensor] = {}
        self.state: dict[str, Any] = {}

    def _check_casts(self) -> None:
        """After `self.mean = 0.9 * self.mean`, a buffer that began as torch.tensor(0) holds floats, and so it stays."""
        buffers = {id(buffer) for buffer in self.model.buffers() if type(buffer) is torch.Tensor}
        left_to_hooks = set()
        for key, saved in self.match.state.items():
            live = self.live.get(key)
            if key in self.match.mismatched or not may_truncate(saved, live):
                continue
            assert live is not None
            dtypes = saved.dtype, dtype_text(live.dtype)
            if id(live) not in buffers and key.startswith(self.custom_prefixes):
                # Its own load code may quantize them.
                left_to_hooks.add(dtypes)
            elif survives_cast(self.job, self._label(key), saved, live.dtype):
                self.exact_casts.add(dtypes)
            elif id(live) in buffers:
                self.retyped[key] = torch_dtype(saved.dtype)
            else:
                self.match.mismatched[key] = f"has {dtypes[0]} values in the file that its {dtypes[1]} cannot hold"
        self.exact_casts -= left_to_hooks

    def _rehearse(self, saved: dict[str, Any]) -> None:
        """Hooks may rename, add or resize what looks wrong, so let them try on a copy that holds no data."""
        match = self.match
        state = rebuilt(saved, ((key, _hollow(value)) for key, value in saved.items()))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                missing, match.unexpected = _load_state_dict(
                    hollow_copy(self.model), self._load(self.job.loader(self.loader.receiver), state)
                )
        except Exception as error:
            if refused := {key: why for key, why in match.mismatched.items() if f"mismatch for {key}:" in str(error)}:
                match.mismatched = refused
                self._rehearse(_without(saved, refused))
            elif "size mismatch for" in str(error) or "Error(s) in loading state_dict" in str(error):
                raise MismatchError(f"{self.section.label} does not fit {self.name}: {error}") from None
            else:
                self._trust_custom_parts()
            return
        match.missing = [key for key in missing if key in self.first_missing]
        if saved is match.state:
            match.mismatched = {}

    def _trust_custom_parts(self) -> None:
        """A hook that needs real values cannot be rehearsed. Its part is judged by the real load."""
        match, custom = self.match, self.custom_prefixes
        match.missing = [key for key in match.missing if not key.startswith(custom)]
        match.unexpected = [key for key in match.unexpected if not key.startswith(custom)]
        match.mismatched = {key: why for key, why in match.mismatched.items() if not key.startswith(custom)}

    def prepare(self) -> None:
        own = {id(tensor) for tensor in itertools.chain(self.model.parameters(), self.model.buffers())}
        saved = _without(self.match.state, self.match.mismatched)
        self.loader.scanned = {self._label(key) for key, live in self.live.items() if _is_learned(key, live)}
        for key, value in saved.items():
            target = self.live.get(key)
            if key in self.retyped:
                continue
            if id(target) in own and not key.startswith(self.custom_prefixes) and _can_stream(value, target):
                assert target is not None
                saved[key] = self.streamed[key] = target
            elif target is None and not self.hooks_decide:
                saved[key] = None
            elif is_dtensor(target) and is_streamable(value):
                assert target is not None
                saved[key] = torch.empty_like(target)
                self.loader.fill(self._label(key), value, saved[key])
        self.state = self._load(self.loader, saved)
        # Of tied weights the last one wins, as under load_state_dict.
        for key in {id(target): key for key, target in self.streamed.items()}.values():
            self.loader.fill(self._label(key), self.match.state[key], self.streamed[key])

    def _load(self, loader: Loader, state: dict[str, Any]) -> dict[str, Any]:
        loaded: dict[str, Any] = loader.load(self.section.key, state, own=self.live)
        return loaded

    def apply(self) -> None:
        self.loader.finish()
        for key, dtype in self.retyped.items():
            self.live[key].data = self.live[key].to(dtype)
        missing, unexpected = _load_state_dict(self.model, self.state)
        final = KeyMatch(self.state, [key for key in missing if key in self.first_missing], unexpected)
        if self.job.strict and not final.fits:
            raise MismatchError(f"{self.section.label} does not fit {self.name}: {final.describe()}.")
        self._report(final)

    def _label(self, key: str) -> str:
        return f"{self.section.key}.{key}".lstrip(".")

    def _report(self, final: KeyMatch) -> None:
        result = self.job.result
        prefix = "" if self.name == "model" else f"{self.name}."
        result.skipped = [key for key in result.skipped if key not in self.match.other_sections]
        result.missing_keys += [prefix + key for key in final.missing]
        result.unexpected_keys += [prefix + key for key in final.unexpected]
        result.mismatched_keys += [prefix + key for key in self.match.mismatched]
        loaded = [(self.match.state[key], self.live.get(key)) for key in self.state if key in self.match.state]
        dtypes = [
            (saved.dtype, dtype_text(live.dtype))
            for saved, live in loaded
            if isinstance(saved, SavedTensor) and isinstance(live, torch.Tensor)
        ]
        self.job.report_casts(self.name, Counter(dtypes), self.exact_casts)
        if self.retyped:
            self.job.note(
                f"{listing(self.retyped)} of {self.name} got the saved dtype, since its own cannot hold the values."
            )
        self._report_non_finite()
        if self.unfilled:
            self.job.warn(
                f"The checkpoint does not fill {listing(self.unfilled)} of {self.name}, and nothing else seems to "
                "have since to_empty(), which leaves arbitrary values. Compute them again before training."
            )
        if self.custom_prefixes:
            parts = listing((prefix.rstrip(".") or "the whole model" for prefix in self.custom_prefixes), 3)
            result.notes.append(f"{self.name}: the weights of {parts} went through host memory, for its own load code.")

    def _report_non_finite(self) -> None:
        """A frozen parameter may be a mask, and infinite on purpose."""
        found = self.loader.non_finite
        keys = [
            key
            for key, live in self.live.items()
            if self._label(key) in found
            and (found[self._label(key)] or live.requires_grad or is_running_statistic(key))
        ]
        if keys:
            self.job.warn(
                f"{self.name} was restored with NaN or Inf in {listing(keys, 3)}, so training will not recover. Resume "
                "from an earlier checkpoint: latest_checkpoint(folder, verify=True) passes over such ones."
            )


def _is_learned(key: str, live: object) -> bool:
    """Other buffers are masks and caches, which may hold anything."""
    return isinstance(live, nn.Parameter) or (isinstance(live, torch.Tensor) and is_running_statistic(key))


def _with_tensor_subclasses(job: Job, section: Section) -> Section:
    """The section with the tensor subclasses that save_checkpoint encoded as tensors, so that their shapes match."""
    tensors = {key: tensor for key, node in section.state.items() if (tensor := subclass_node(node))}
    if not tensors or not job.index.header:
        return section
    return dataclasses.replace(section, state=rebuilt(section.state, (section.state | tensors).items()))


def _without(state: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return rebuilt(state, (item for item in state.items() if item[0] not in keys))


def _hollow(saved: Any) -> Any:
    return torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device="meta") if is_streamable(saved) else saved


def _can_stream(saved: Any, target: Any) -> bool:
    is_plain = is_plain_strided(target) and not target.is_quantized
    return (is_plain or is_dtensor(target)) and is_streamable(saved) and saved.shape == tuple(target.shape)


def _load_state_dict(model: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """An override may take no `strict` and return nothing."""
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    takes_strict = any(item.name == "strict" or item.kind is item.VAR_KEYWORD for item in parameters)
    result = model.load_state_dict(state, strict=False) if takes_strict else model.load_state_dict(state)
    return list(getattr(result, "missing_keys", [])), list(getattr(result, "unexpected_keys", []))


def _advice(section: Section, match: KeyMatch) -> str:
    if match.missing:
        wanted = f".{unwrapped(match.missing[0])}"
        for key in map(unwrapped, match.unexpected):
            if key.endswith(wanted):
                inner = f"{section.key}.{key.removesuffix(wanted)}".lstrip(".")
                return f"The model seems to be one part of it: pass model_key={inner!r}."
    return "Build the model as it was when saved, or pass strict=False to load what fits."
