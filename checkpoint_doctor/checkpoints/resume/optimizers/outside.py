"""Restoring the values of parameters that an optimizer trains outside the model."""

import dataclasses

import torch

from ....base.text import listing
from ...index import Section
from ...live.targets import OUTSIDE_PARAMETERS_KEY, Target, holder_of, key_of, outside_parameters, parameters_of
from ...tree import named_children, tensors
from ..extras import is_used
from ..job import Job, Step
from ..models.step import ModelStep

_NAME = "the parameters outside the model"


def outside_step(job: Job, targets: list[Target], taken: list[Section]) -> list[tuple[str, Step]]:
    """Call it once the optimizers' steps are prepared, so that their parameters are paired with the saved ones."""
    section = next((item for item in job.index.sections if item.key == OUTSIDE_PARAMETERS_KEY), None)
    saved = named_children(section.state) if section else {}
    wanted: dict[str, torch.Tensor] = {}
    for target in targets:
        if target.role != "optimizer" or target.name not in job.result.restored:
            continue
        params = list(parameters_of(target))
        match = job.matches.get(id(target.live))
        positions = match.saved_positions if match else dict(zip(params, range(len(params)), strict=True))
        keys = {param: key_of(job.result.restored[target.name], position) for param, position in positions.items()}
        wanted |= {key: param for param, key in keys.items() if key in saved}
        outside = outside_parameters(target, targets)
        lost = {at: param for at, param in outside.items() if param in keys and keys[param] not in saved}
        _report_unrestored(job, target, lost, taken)
    if section is None or not wanted:
        return []
    part = dataclasses.replace(section, state={key: saved[key] for key in wanted})
    step = ModelStep(job, _NAME, holder_of(wanted), part)
    step.prepare()
    job.result.skipped = [key for key in job.result.skipped if key != section.key]
    return [(_NAME, step)]


def _report_unrestored(job: Job, optimizer: Target, lost: dict[int, torch.Tensor], taken: list[Section]) -> None:
    """Where the rest of the file has a tensor of the shape, the script probably restores it from there."""
    if not lost:
        return
    used = {section.path for section in taken}
    elsewhere = {tensor.shape for path, tensor in tensors(job.index.root) if not is_used(path, used)}
    names = [f"parameter {position} of shape {list(param.shape)}" for position, param in lost.items()]
    tell = job.note if all(tuple(param.shape) in elsewhere for param in lost.values()) else job.warn
    tell(
        f"{optimizer.name} trains {listing(names, 3)} outside the modules that were given. This call did not restore "
        "the values, so restore them yourself. save_checkpoint saves such parameters, and safe_resume then does."
    )
