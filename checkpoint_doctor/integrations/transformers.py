"""The Transformers Trainer: `use_safe_resume(trainer).train(resume_from_checkpoint=...)`."""

import os
import warnings
from typing import Any, TypeVar

from ..core.errors import MismatchError
from ..resume.restore import safe_resume

Trainer = TypeVar("Trainer")


def use_safe_resume(trainer: Trainer, **options: Any) -> Trainer:
    """Makes the trainer stream weights and optimizer state through safe_resume. It restores the rest itself.

    `options` are safe_resume's `placement`, `state_dtype` and `verify`. The optimizer's result is kept as
    `trainer.resumed`.
    """
    target: Any = trainer
    if obstacle := _obstacle(target):
        warnings.warn(f"use_safe_resume leaves resuming to the Trainer: {obstacle}.", stacklevel=2)
        return trainer
    options = {**options, "rng": False, "collective": False}
    own_model, own_optimizer = target._load_from_checkpoint, target._load_optimizer_and_scheduler

    def load_model(folder: str, model: Any = None) -> None:
        try:
            safe_resume(folder, target.model if model is None else model, model_key="model", **options)
        except MismatchError as error:
            # The Trainer accepts missing and renamed keys.
            warnings.warn(f"use_safe_resume leaves the weights to the Trainer: {error}", stacklevel=2)
            own_model(folder, model)

    def load_optimizer(folder: str | None) -> None:
        if folder is None or not all(
            os.path.isfile(os.path.join(folder, name)) for name in ("optimizer.pt", "scheduler.pt")
        ):
            own_optimizer(folder)
            return
        keys: Any = {"optimizer_key": "optimizer", "scheduler_key": "scheduler"}
        target.resumed = safe_resume(
            folder, optimizer=target.optimizer, scheduler=target.lr_scheduler, **keys, **options
        )

    target._load_from_checkpoint, target._load_optimizer_and_scheduler = load_model, load_optimizer
    return trainer


def _obstacle(trainer: Any) -> str | None:
    if not all(hasattr(trainer, name) for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler")):
        return "this version of it loads in another way"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "DeepSpeed and FSDP have their own way of loading"
    return None if trainer.args.device.type in ("cpu", "cuda") else f"it trains on {trainer.args.device.type}"
