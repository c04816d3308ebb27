"""Matching a saved state dict's keys to a model's."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ....base.errors import MismatchError
from ....base.text import counted, listing
from ...index import DenseTensor, Index, SavedTensor, Section
from ...keys import WRAPPER_PARTS, unwrapped
from ...live.torch_internals import fills_in_batch_count, is_dtensor
from .adapters import adapter_names, adapter_state, is_adapter_file
from .pretrained import converted, is_from_save_pretrained, is_transformers_model, never_saved


@dataclass
class KeyMatch:
    # The saved entries under the model's names. Those that it has no name for are kept: a hook may want them.
    state: dict[str, Any]
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    # Key to what is wrong with it.
    mismatched: dict[str, str] = field(default_factory=dict)
    # What to say after the list of missing keys.
    why_missing: str = ""
    # The keys of other sections that `state` takes in.
    other_sections: list[str] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    def describe(self) -> str:
        parts = []
        if self.missing:
            parts.append(f"it lacks {counted(len(self.missing), 'key')} ({listing(self.missing)}){self.why_missing}")
        if self.unexpected:
            parts.append(f"it has {counted(len(self.unexpected), 'key')} too many ({listing(self.unexpected)})")
        if self.mismatched:
            parts.append(self.describe_mismatched())
        return "; ".join(parts)

    def describe_mismatched(self) -> str:
        return listing((f"{key} {why}" for key, why in self.mismatched.items()), 3)


def live_state(model: nn.Module) -> dict[str, Any]:
    try:
        return model.state_dict(keep_vars=True)
    except TypeError:
        return model.state_dict()


def match_keys(model: nn.Module, live: dict[str, Any], section: Section, index: Index) -> KeyMatch:
    """Compare a section with `live`, the model's state dict, once it is in the form that the model would load."""
    inner = inside_wrappers(model)
    if adapter_names(inner) and is_adapter_file(index, section):
        return _match_adapters(model, live, section, index)
    plain = _match(model, live, section.state)
    if adapter_names(inner) and plain.missing and plain.unexpected:
        # The result of get_peft_model_state_dict(), saved in a file of the user's own.
        with contextlib.suppress(MismatchError):
            adapters = _match_adapters(model, live, section, index)
            if len(adapters.unexpected) < len(plain.unexpected):
                return adapters
    if is_transformers_model(inner):
        return _match_pretrained(model, live, section, index, plain)
    return plain


def inside_wrappers(model: nn.Module) -> nn.Module:
    """The model inside DDP, torch.compile and the like."""
    children = dict(model.named_children())
    if len(children) == 1 and children.keys() <= WRAPPER_PARTS:
        return inside_wrappers(*children.values())
    return model


def _match_adapters(model: nn.Module, live: dict[str, Any], section: Section, index: Index) -> KeyMatch:
    inner = inside_wrappers(model)
    adapters = adapter_state(inner, live if inner is model else live_state(inner), section, index)
    match = _match(model, live, adapters.state)
    # The rest is the frozen base model, which an adapter's file leaves out.
    in_adapters = set(map(unwrapped, adapters.keys))
    match.missing = [key for key in match.missing if unwrapped(key) in in_adapters or _is_trained(live[key])]
    if absent := [name for name in adapter_names(inner) if name not in adapters.names]:
        match.why_missing = f", and has no adapter named {listing(map(repr, absent))}"
    elif not in_adapters.intersection(map(unwrapped, match.missing)):
        match.why_missing = (
            ", which the model trains but peft did not save. Only a whole state dict, as save_checkpoint writes, "
            "can continue such a run"
        )
    match.mismatched.update(adapters.mismatched)
    match.other_sections = [f"adapters.{name}" for name in adapters.names]
    return match


def _is_trained(value: object) -> bool:
    return isinstance(value, nn.Parameter) and value.requires_grad


def _match_pretrained(
    model: nn.Module, live: dict[str, Any], section: Section, index: Index, plain: KeyMatch
) -> KeyMatch:
    # A converted tensor can keep its name and its shape, so a file from save_pretrained is converted even if it fits.
    is_pretrained = is_from_save_pretrained(index)
    if plain.fits and not is_pretrained:
        return plain
    inner = inside_wrappers(model)
    bare = {unwrapped(key): value for key, value in live.items()}
    match = _match(model, live, converted(inner, bare, section.state))
    if not is_pretrained:
        return match if match.fits else plain
    constant = never_saved(inner)
    best = min(match, plain, key=lambda item: len(item.missing) + len(item.unexpected) + len(item.mismatched))
    best.missing = [key for key in best.missing if unwrapped(key) not in constant]
    return best


def _match(model: nn.Module, live: dict[str, Any], saved: dict[str, Any]) -> KeyMatch:
    match = KeyMatch(_renamed(model, live, saved))
    state = match.state
    match.unexpected = [key for key in state if key not in live]
    for key, value in state.items():
        if key in live and (why := _misfit(value, live[key])):
            match.mismatched[key] = why
    if absent := [key for key in live if key not in state]:
        given = {_identity(live[key]) for key in state if key in live} - {None}
        match.missing = [
            key for key in absent if _identity(live[key]) not in given and not _is_optional(model, key, state)
        ]
    return match


def _identity(tensor: Any) -> Any:
    """Equal for tied weights, which safetensors stores under one of their names."""
    if not isinstance(tensor, torch.Tensor):
        return None
    if nn.parameter.is_lazy(tensor) or is_dtensor(tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.numel()


def _is_optional(model: nn.Module, key: str, state: dict[str, Any]) -> bool:
    owner, _, name = key.rpartition(".")
    if name != "num_batches_tracked":
        return False
    return fills_in_batch_count(model.get_submodule(owner), getattr(state, "_metadata", {}).get(owner))


def _misfit(saved: Any, live: Any) -> str | None:
    if not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live):
        return None
    if isinstance(saved, torch.Tensor) and is_dtensor(live):
        return "has to be computed from the file, which cannot be done for a sharded model"
    if not isinstance(saved, SavedTensor | torch.Tensor):
        return "is not a tensor in the file"
    if isinstance(saved, DenseTensor) and saved.storage is None:
        return "was saved as a meta tensor, with no data"
    if tuple(saved.shape) != tuple(live.shape) and not (saved.shape == (1,) and live.dim() == 0):
        return f"has shape {list(saved.shape)} in the file and {list(live.shape)} here"
    return None


def _by_unwrapped(keys: Iterable[str]) -> dict[str, str]:
    bare = {key: unwrapped(key) for key in keys}
    counts = Counter(bare.values())
    return {name: key for key, name in bare.items() if counts[name] == 1}


def _renamed(model: nn.Module, live: dict[str, Any], saved: dict[str, Any]) -> OrderedDict[str, Any]:
    metadata = getattr(saved, "_metadata", None)
    if all(key in live for key in saved):
        state = OrderedDict(saved)
    else:
        # Of a wrapper and the module inside it, the inner one comes last, and holds the tensors.
        prefixes = {
            unwrapped(f"{name}.").lstrip("."): f"{name}.".lstrip(".")
            for name in getattr(live, "_metadata", None) or dict(model.named_modules())
        }
        state = _rename_all(saved, live, prefixes)
        if isinstance(metadata, dict):
            inner = {unwrapped(f"{name}.").lstrip("."): value for name, value in metadata.items()}
            metadata = {prefixes[name].rstrip("."): value for name, value in inner.items() if name in prefixes}
    if isinstance(metadata, dict):
        vars(state)["_metadata"] = metadata
    return state


def _rename_all(saved: dict[str, Any], live: dict[str, Any], prefixes: dict[str, str]) -> OrderedDict[str, Any]:
    # One wrapper around the whole model is tried first: a model may have children of its own called `module`.
    for ours, theirs in ((live, saved), (saved, live)):
        for prefix in ("module.", "_orig_mod."):
            if {prefix + key for key in ours} == set(theirs):
                return OrderedDict(
                    (key[len(prefix) :] if theirs is saved else prefix + key, value) for key, value in saved.items()
                )
    known = _by_unwrapped(live)
    state: OrderedDict[str, Any] = OrderedDict()
    origins: dict[str, str] = {}
    for key, value in saved.items():
        name = key if key in live else known.get(unwrapped(key)) or _under_live_prefix(unwrapped(key), prefixes)
        if name in origins:
            raise MismatchError(
                f"The checkpoint's keys {origins[name]} and {key} both match the model's {name}. Remove one."
            )
        state[name], origins[name] = value, key
    return state


def _under_live_prefix(key: str, prefixes: dict[str, str]) -> str:
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if key[: end + 1] in prefixes:
            return prefixes[key[: end + 1]] + key[end + 1 :]
    return prefixes.get("", "") + key
