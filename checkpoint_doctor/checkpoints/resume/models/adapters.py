"""Where the tensors of a peft adapter's file belong in the live model.

Each of peft's methods has its own rules for that. So peft itself loads the file into a copy of the model that holds
no data, and we note where each tensor went.
"""

import copy
import os
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ....base.errors import CheckpointError, MismatchError
from ....base.text import listing
from ...index import Index, Section
from ...keys import unwrapped
from ...live.torch_internals import hollow_copy
from ..loader import Loader
from .stand_ins import StandIns

State = Mapping[str, object]
_PEFT_MODEL_PREFIX = "base_model.model."


@dataclass
class AdapterState:
    # The model's adapters that the file holds.
    names: list[str]
    # The saved entries under the model's names.
    state: dict[str, object] = field(default_factory=dict)
    # The model's keys that peft saves for these adapters.
    keys: set[str] = field(default_factory=set)
    # Key to what is wrong with it.
    mismatched: dict[str, str] = field(default_factory=dict)


def adapter_names(model: nn.Module) -> list[str]:
    configs = getattr(model, "peft_config", None)
    return list(configs) if "peft" in sys.modules and isinstance(configs, dict) else []


def is_adapter_file(index: Index, section: Section) -> bool:
    names = [os.path.basename(source.path) for source in index.sources]
    return section.role == "model" and any(name.startswith("adapter_model.") for name in names)


def named_adapters(index: Index) -> dict[str, State]:
    """The adapters that a folder keeps in subfolders: all but the one called "default"."""
    found = index.root.get("adapters") if os.path.isdir(index.path) and isinstance(index.root, dict) else None
    return found if isinstance(found, dict) else {}


def main_key(index: Index) -> str:
    """The section of a folder that stands for its weights, and so for all its adapters."""
    named = named_adapters(index)
    return f"adapters.{next(iter(named))}" if named and "model" not in index.root else "model"


def comes_with_another(index: Index, section: Section) -> bool:
    """Whether this is a named adapter, which is restored along with the folder's main section."""
    return bool(named_adapters(index)) and section.path[:1] == ("adapters",) and section.key != main_key(index)


def adapter_state(model: nn.Module, live: State, section: Section, index: Index) -> AdapterState:
    """What the section holds for the adapters of `model`, whose state dict is `live`."""
    adapters = _saved_adapters(model, section, index)
    result = AdapterState(list(adapters))
    for name, saved in adapters.items():
        try:
            # peft warns as if this were a real load, and may draw random numbers as it resizes a layer.
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                warnings.simplefilter("ignore")
                _add_adapter(result, model, live, name, saved)
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            raise MismatchError(
                f"peft cannot load {section.key or 'it'!r} into the adapter {name!r} ({type(error).__name__}: "
                f"{error}). Build the adapter as it was when saved."
            ) from error
    return result


def _saved_adapters(model: nn.Module, section: Section, index: Index) -> dict[str, State]:
    names, named = adapter_names(model), named_adapters(index)
    if not named:
        return {_name_of_lone_adapter(model, index): section.state}
    if comes_with_another(index, section):
        # The caller asked for this one by its key.
        saved = {section.path[1]: section.state}
    elif "model" in index.root:
        saved = {"default": section.state, **named}
    else:
        saved = named
    if not saved.keys() & names:
        raise MismatchError(
            f"Its adapters are named {listing(map(repr, saved))}, and the model's {listing(map(repr, names))}. Use "
            "the same names, or give the subfolder of one adapter."
        )
    return {name: state for name, state in saved.items() if name in names}


def _name_of_lone_adapter(model: nn.Module, index: Index) -> str:
    """An adapter's file does not hold its name."""
    names = adapter_names(model)
    folder = os.path.dirname(os.path.abspath(index.sources[0].path))
    # peft writes a README.md at the top of a save, and none in the subfolder of a named adapter.
    if os.path.basename(folder) in names and not os.path.exists(os.path.join(folder, "README.md")):
        return os.path.basename(folder)
    # A PeftModel saves "default" outside any subfolder. A model from Transformers' add_adapter saves the active one.
    if "default" in names and _is_peft_model(model):
        return "default"
    return next(iter(_active_adapters(model)), names[0])


def _is_peft_model(model: nn.Module) -> bool:
    return isinstance(model, sys.modules["peft"].PeftModel)


def _active_adapters(model: Any) -> list[str]:
    if _is_peft_model(model):
        return list(model.active_adapters)
    layer = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    return next((list(module.active_adapters) for module in model.modules() if isinstance(module, layer)), [])


def _add_adapter(result: AdapterState, model: Any, live: State, name: str, saved: State) -> None:
    _check_loadable(model, name)
    hollow = _hollow(model, live)
    expected: State = {}
    origins: dict[str, str] = {}
    # To save a prompt, peft runs its encoder, which needs data. To load one, it insists on every key anyway.
    if not model.peft_config[name].is_prompt_learning:
        expected, origins = _what_peft_saves(hollow, name)
    result.keys.update(origins.values())
    saved = _respelled(model, saved, expected)

    # Some methods keep a tensor outside the state dict. It cannot be restored, but the model may have it already.
    for key, ours in expected.items():
        if key in saved and isinstance(ours, torch.Tensor) and not ours.is_meta:
            theirs = Loader(verify=True).load(key, saved.pop(key))
            if not torch.equal(ours.cpu(), theirs.to(ours.dtype)):
                result.mismatched[key] = "differs from the model's, and only peft's own load_adapter() can replace it"

    stand_ins = StandIns()
    loaded = _rehearse(hollow, name, {key: stand_ins.make(value) for key, value in saved.items()}, stand_ins)
    state = {key: stand_ins.in_file(value) for key, value in loaded.items()}
    if computed := [key for key, value in state.items() if value is None]:
        real = _rehearse(_hollow(model, live), name, Loader(verify=True).load("", saved), StandIns())
        state.update({key: real[key] for key in computed})
    # Older releases of peft save some tensors that they do not load again, such as VeRA's projections.
    result.state.update({key if key in live else origins.get(key, key): value for key, value in state.items()})


def _check_loadable(model: Any, name: str) -> None:
    config = model.peft_config[name]
    if getattr(config, "is_adaption_prompt", False) and name not in _active_adapters(model):
        raise MismatchError(f"The adaption prompt {name!r} is not in the model while inactive. Use load_adapter().")
    if getattr(config, "prefix_projection", False) and not config.inference_mode:
        raise MismatchError(
            f"peft did not save the projection that the prefix {name!r} trains. Only a whole state dict, as "
            "save_checkpoint writes, can continue such a run."
        )


def _respelled(model: nn.Module, saved: State, expected: State) -> dict[str, object]:
    """The saved entries under the keys that peft would give them now, whatever was wrapped or compiled then."""
    if not _is_peft_model(model):
        # Transformers adds an adapter in place, and saves it as if a PeftModel were around the model.
        saved = {key.removeprefix(_PEFT_MODEL_PREFIX): value for key, value in saved.items()}
    spelling = {unwrapped(key): key for key in expected}
    return {key if key in expected else spelling.get(unwrapped(key), key): value for key, value in saved.items()}


def _what_peft_saves(hollow: nn.Module, name: str) -> tuple[State, dict[str, str]]:
    """The adapter's file as peft would write it, and for each of its keys, the model's key that it comes from."""
    state = hollow.state_dict()
    # With save_embedding_layers="auto", peft would ask the Hub about the base model.
    saved = sys.modules["peft"].get_peft_model_state_dict(hollow, state, name, save_embedding_layers=False)
    key_of = {id(value): key for key, value in state.items()}
    return saved, {key: key_of[id(value)] for key, value in saved.items() if id(value) in key_of}


def _rehearse(hollow: nn.Module, name: str, saved: State, stand_ins: StandIns) -> dict[str, object]:
    """The values that peft would load, under the model's keys."""
    loaded: dict[str, object] = {}

    def note(state: State, *args: object, **kwargs: object) -> object:
        loaded.update(state)
        return types.SimpleNamespace(missing_keys=[], unexpected_keys=[])

    vars(hollow)["load_state_dict"] = note
    with stand_ins:
        sys.modules["peft"].set_peft_model_state_dict(hollow, dict(saved), name)
    # A prompt's tensors are copied straight into its encoder, whatever their keys.
    key_of = {id(tensor): key for key, tensor in (*hollow.named_parameters(), *hollow.named_buffers())}
    copied = {key_of[id(target)]: source for target, source in stand_ins.copies if id(target) in key_of}
    used = {id(tensor) for source in copied.values() for tensor in (source, source._base)}
    return {key: value for key, value in loaded.items() if id(value) not in used} | copied


def _hollow(model: nn.Module, live: State) -> nn.Module:
    hollow = hollow_copy(model)
    # A quantized layer's own state_dict() would fail without its data.
    state = OrderedDict((key, _meta(value)) for key, value in live.items())
    vars(hollow)["state_dict"] = lambda *args, **kwargs: state.copy()
    for module in hollow.modules():
        # peft writes to an adapter's settings as it saves and loads.
        if isinstance(configs := vars(module).get("peft_config"), dict):
            configs.update({name: copy.copy(config) for name, config in configs.items()})
    return hollow


def _meta(value: object) -> object:
    return torch.empty(value.shape, device="meta") if isinstance(value, torch.Tensor) else value
