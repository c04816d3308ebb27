"""Undoing what Transformers' save_pretrained does to a state dict: it renames keys, and splits or merges tensors.

The rules are Transformers' own, for the live model's class. Nothing is looked up on the file's word.
"""

import copy
import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...index import Index
from ..loader import Loader
from .stand_ins import StandIns

_WEIGHTS_FILE = re.compile(r"(pytorch_)?model([-.].+)?\.(safetensors|bin)")


def is_transformers_model(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def is_from_save_pretrained(index: Index) -> bool:
    for source in index.sources:
        folder, name = os.path.split(source.path)
        if _WEIGHTS_FILE.fullmatch(name):
            return os.path.isfile(os.path.join(folder, "config.json"))
    return False


def never_saved(model: nn.Module) -> set[str]:
    """Constant tables that the model builds itself, and that save_pretrained leaves out."""
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


def converted(model: nn.Module, live: Mapping[str, object], saved: Mapping[str, object]) -> dict[str, object]:
    """The saved entries as from_pretrained would hand them to the model, whose state dict is `live`."""
    if "transformers.core_model_loading" in sys.modules:
        return _converted(model, live, saved)
    # Transformers 4 only renames.
    rules = getattr(model, "_checkpoint_conversion_mapping", None) or {}
    return {key if key in live else _renamed(key, rules): value for key, value in saved.items()}


def _renamed(key: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        if re.search(pattern, key):
            return re.sub(pattern, replacement, key)
    return key


def _converted(model: nn.Module, live: Mapping[str, object], saved: Mapping[str, object]) -> dict[str, object]:
    loading = sys.modules["transformers.core_model_loading"]
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    state: dict[str, object] = {}
    # For each key of the model that a converter makes: the saved keys that go into it, and the pattern of each.
    ingredients: dict[str, dict[str, str]] = {}
    # The order is the one in which experts are stacked.
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, live)
        if name not in live:
            state[key] = saved[key]
        elif pattern is not None:
            ingredients.setdefault(name, {})[key] = pattern
        else:
            # A second key for the same tensor keeps its name, and so is reported.
            state[key if name in state else name] = saved[key]

    for name, patterns in ingredients.items():
        converter = converter_of[next(iter(patterns.values()))]
        try:
            state.update(_made_by(converter, model, name, patterns, saved))
        except (RuntimeError, ValueError, IndexError, KeyError):
            # Some parts are absent or have the wrong shape. The caller reports the rest as keys too many.
            state.update({key: saved[key] for key in patterns})
    return state


def _made_by(
    converter: Any, model: nn.Module, name: str, patterns: dict[str, str], saved: Mapping[str, object]
) -> dict[str, object]:
    def convert(value_of: Callable[[str], object]) -> dict[str, object]:
        fresh = copy.deepcopy(converter)
        for key, pattern in patterns.items():
            fresh.add_tensor(name, key, pattern, value_of(key))
        made = fresh.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    with torch.inference_mode(False), StandIns() as stand_ins:
        made = convert(lambda key: stand_ins.make(saved[key]))
    in_file = {key: stand_ins.in_file(value) for key, value in made.items()}
    if all(value is not None for value in in_file.values()):
        return in_file
    # It does more than slice and join, so these tensors go through host memory.
    return convert(lambda key: Loader(verify=True).load(key, saved[key]))
