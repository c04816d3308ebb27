"""The Transformers Trainer: `use_safe_resume(trainer).train(resume_from_checkpoint=...)`."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from ..base.errors import MismatchError
from ..base.warn import warn
from ..checkpoints.formats.reader import read_whole_index
from ..checkpoints.resume.models.adapters import adapter_names, main_key, named_adapters
from ..checkpoints.resume.models.keys import inside_wrappers
from .on_behalf import pickled_object, resume_part

Trainer = TypeVar("Trainer")


def use_safe_resume(trainer: Trainer, **options: Any) -> Trainer:
    """Makes a trainer stream weights and optimizer state through safe_resume. It restores the rest itself.

    What safe_resume cannot load as the Trainer would is left to the Trainer, with a warning.

    Args:
        trainer: A `transformers.Trainer`. It is changed in place and returned. After a resume, `trainer.resumed`
            is the result for the optimizer.
        options: safe_resume's `placement`, `state_dtype` and `verify`.
    """
    target: Any = trainer
    if obstacle := _obstacle(target):
        warn(f"use_safe_resume leaves resuming to the Trainer: {obstacle}.")
        return trainer
    own_load_model, own_load_optimizer = target._load_from_checkpoint, target._load_optimizer_and_scheduler

    def load_model(folder: str, model: nn.Module | None = None) -> None:
        try:
            _resume_weights(folder, target.model if model is None else model, options)
            return
        except MismatchError as error:
            # The Trainer accepts missing and extra keys, and adds adapters that the model lacks.
            warn(f"use_safe_resume leaves the weights to the Trainer: {error}")
        own_load_model(folder, model)

    def load_optimizer(folder: str | None) -> None:
        if folder is None or not _has_optimizer_and_scheduler(folder):
            own_load_optimizer(folder)
            return
        objects = {"optimizer": target.optimizer, "scheduler": target.lr_scheduler}
        try:
            target.resumed = resume_part(
                folder, **objects, optimizer_key="optimizer", scheduler_key="scheduler", **options
            )
            return
        except MismatchError as error:
            entries = read_whole_index(folder).root
            if not pickled_object([entries[name] for name in objects]):
                raise
            warn(f"use_safe_resume leaves the optimizer to the Trainer: {error}")
        own_load_optimizer(folder)

    _replace(trainer, "_load_from_checkpoint", load_model)
    _replace(trainer, "_load_optimizer_and_scheduler", load_optimizer)
    return trainer


def _replace(trainer: object, name: str, ours: Callable[..., None]) -> None:
    if getattr(type(trainer), name).__module__.startswith("transformers."):
        setattr(trainer, name, ours)
    else:
        warn(f"use_safe_resume leaves {type(trainer).__name__}'s own {name} in place.")


def _resume_weights(folder: str, model: nn.Module, options: dict[str, object]) -> None:
    index = read_whole_index(folder)
    saved = list(named_adapters(index))
    if saved and "model" in index.root:
        saved.append("default")
    for name in saved:
        if name not in adapter_names(inside_wrappers(model)):
            raise MismatchError(f"{folder} holds the adapter {name!r}, which the model does not have yet.")
    resume_part(folder, model=model, model_key=main_key(index), **options)


def _has_optimizer_and_scheduler(folder: str) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in ("optimizer.pt", "scheduler.pt"))


def _obstacle(trainer: Any) -> str | None:
    if not all(hasattr(trainer, name) for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler")):
        return "this version of it loads in another way"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "DeepSpeed and FSDP have their own way of loading"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return f"it trains on {trainer.args.device.type}"
    return None
