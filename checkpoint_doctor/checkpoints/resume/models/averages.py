"""Averaged weights that a framework saves in another form than its EMA object loads."""

import dataclasses
from collections import OrderedDict
from typing import Any

import torch

from ....base.errors import MismatchError
from ...formats.sections.roles import swapped_by_mmengine
from ...formats.sections.state_dicts import is_weights
from ...index import Section
from ...keys import unwrapped
from ...live.targets import Target
from ...tree import named_children
from ..job import Job


def undo_mmengines_swap(job: Job, targets: list[Target]) -> None:
    """As its Runner does on a resume. The sections' roles are right already, but a key may name the other one."""
    if not (sections := swapped_by_mmengine(job.index)):
        return
    average, trained = sections
    goes_on_training = any(target.role in ("optimizer", "ema") for target in targets)
    text = f"mmengine saved the training weights under {trained.key!r}, and their average under {average.key!r}."
    for target in targets:
        key = target.key or (target.name if target.from_others else None)
        if target.role == "ema":
            if key == trained.key:
                target.key = average.key
            if isinstance(target.live, torch.nn.Module) and "module" in dict(target.live.named_children()):
                own = {key: value for key, value in trained.node.items() if not key.startswith("module.")}
                average.state = OrderedDict(own | {f"module.{key}": value for key, value in average.node.items()})
        elif target.role == "model" and goes_on_training:
            if key == average.key:
                target.key = trained.key
            job.note(f"{text} They were swapped back.")
        elif target.role == "model" and key is None:
            job.warn(f"{text} {target.name} got the training weights. Choose by giving one of these as model_key.")


def with_shadow_parameters(job: Job, name: str, live: dict[str, Any], section: Section) -> Section:
    """diffusers saves an EMAModel as a model, and its load_state_dict would take nothing from that."""
    saved = section.state
    if "shadow_params" not in live or not isinstance(saved, dict) or not is_weights(saved):
        return section
    weights = {unwrapped(key): value for key, value in saved.items()}
    in_order = dict.fromkeys(map(unwrapped, job.parameter_names.values()))
    shadows = [weights[key] for key in in_order if key in weights]
    if [tuple(shadow.shape) for shadow in shadows] != [tuple(shadow.shape) for shadow in live["shadow_params"]]:
        raise MismatchError(
            f"{section.label} has weights by name, and {name} has a list that they cannot be put in order for. "
            "Restore it in one call with the model whose parameters it averages."
        )
    config = named_children(named_children(job.index.root).get(f"{section.key}_config"))
    if lacking := [key for key in live if key not in config and key != "shadow_params"]:
        job.warn(f"{section.label} holds only weights, so {name} keeps its own {', '.join(lacking)}.")
    state = {key: config.get(key, value) for key, value in live.items()} | {"shadow_params": shadows}
    return dataclasses.replace(section, state=state)
