"""Lightning: `Trainer(callbacks=[SafeResume()])`."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn

from ..base.errors import MismatchError, UnreadableError
from ..base.warn import warn
from ..checkpoints.formats.reader import read_whole_index
from ..checkpoints.formats.sections.roles import section_at
from ..checkpoints.index import Index
from ..checkpoints.resume.job import Job, Resumed
from ..checkpoints.resume.loader import Loader
from ..checkpoints.resume.models.step import ModelStep
from ..checkpoints.storage.paths import url_scheme
from ..checkpoints.tree import as_mapping
from .on_behalf import pickled_object, resume_part

# The same library under two names. A Trainer takes only the classes of its own package.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_STREAMED = {"state_dict": dict, "optimizer_states": list}
# Lightning does not read these when it resumes.
_UNUSED = ("hyper_parameters", "datamodule_hyper_parameters")


def _imported_packages() -> list[ModuleType]:
    return [sys.modules[name] for name in _PACKAGES if sys.modules.get(name)]


def _first_package() -> ModuleType:
    if imported := _imported_packages():
        return imported[0]
    if importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec("lightning"):
        return importlib.import_module("pytorch_lightning")
    return importlib.import_module("lightning.pytorch")


if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = _first_package()


class SafeResume(pl.Callback):
    """Makes `ckpt_path=` stream weights and optimizer state through safe_resume. Lightning restores the rest.

    What safe_resume cannot load as Lightning would is left to Lightning, with a warning.

    Args:
        options: safe_resume's `placement`, `state_dtype` and `verify`.
    """

    def __new__(cls, *args: object, **kwargs: object) -> "SafeResume":
        # The script may have imported its own package after this module.
        for package in _imported_packages():
            if not issubclass(SafeResume, package.Callback):
                SafeResume.__bases__ += (package.Callback,)
        return super().__new__(cls)

    def __init__(self, **options: Any) -> None:
        self.options = options
        # Of the last call: the optimizers', where they were restored.
        self.resumed: Resumed | None = None
        # None while the load is Lightning's own.
        self._path: str | None = None
        self._own_load: Callable[[], Mapping[str, object]] = dict

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_own_load": dict}

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        strategy = trainer.strategy
        for name in ("load_checkpoint", "load_model_state_dict", "load_optimizer_state_dict"):
            own = functools.partial(getattr(type(strategy), name), strategy)
            setattr(strategy, name, functools.partial(getattr(self, f"_{name}"), trainer, own))

    def _load_checkpoint(
        self,
        trainer: "pl.Trainer",
        own: Callable[..., Mapping[str, object]],
        path: str,
        *args: object,
        **kwargs: object,
    ) -> Mapping[str, object]:
        self._path = None
        self._own_load = functools.partial(own, path, *args, **kwargs)
        if obstacle := _obstacle(trainer, path):
            return self._leave_to_lightning("this checkpoint", obstacle)
        entries = _entries(read_whole_index(path))
        rest = {key: _STREAMED[key]() if key in _STREAMED else value for key, value in entries.items()}
        checkpoint: dict[str, object] = Loader(self.options.get("verify", True)).load("", rest)
        if name := pickled_object([value for key, value in checkpoint.items() if key not in _UNUSED]):
            return self._leave_to_lightning("this checkpoint", f"it holds a pickled {name}")
        self._path = os.fspath(path)
        return checkpoint

    def _load_model_state_dict(
        self, trainer: "pl.Trainer", own: Callable[..., None], checkpoint: Mapping[str, object], strict: bool = True
    ) -> None:
        if self._path is not None:
            model = trainer.lightning_module
            try:
                if not strict:
                    _check_shapes(self._path, model)
                self.resumed = resume_part(
                    self._path, model=model, model_key="state_dict", strict=strict, **self.options
                )
                return
            except MismatchError:
                if not (name := pickled_object(_entries(read_whole_index(self._path))["state_dict"])):
                    raise
            checkpoint = self._leave_to_lightning("the weights", f"they hold a pickled {name}")
        own(checkpoint, strict=strict)

    def _load_optimizer_state_dict(
        self, trainer: "pl.Trainer", own: Callable[..., None], checkpoint: Mapping[str, object]
    ) -> None:
        if self._path is not None:
            optimizers = trainer.strategy.optimizers
            try:
                self.resumed = resume_part(
                    self._path, optimizer=optimizers, optimizer_key="optimizer_states", **self.options
                )
                return
            except MismatchError:
                saved = _entries(read_whole_index(self._path))["optimizer_states"]
                if not (obstacle := _optimizer_obstacle(saved, len(optimizers))):
                    raise
            checkpoint = self._leave_to_lightning("the optimizers", obstacle)
        own(checkpoint)

    def _leave_to_lightning(self, what: str, why: str) -> Mapping[str, object]:
        warn(f"SafeResume leaves {what} to Lightning's own loader: {why}.")
        return self._own_load()


def _entries(index: Index) -> dict[str, object]:
    entries = as_mapping(index.root) or {}
    if "state_dict" not in entries:
        raise UnreadableError(
            f"{index.path} has no state_dict, so Lightning did not write it. Use safe_resume() for it."
        )
    return entries


def _check_shapes(path: str, model: nn.Module) -> None:
    """Lightning's strict_loading=False excuses missing and extra keys. Unlike our strict=False, not a wrong shape."""
    index = read_whole_index(path)
    section = section_at(index, "state_dict", "model")
    assert section is not None
    try:
        match = ModelStep(Job(index, strict=False), "model", model, section).match
    except MismatchError as error:
        raise MismatchError(f"{path}: {error} Nothing was changed.") from None
    if match.mismatched:
        raise MismatchError(
            f"{path} does not fit the model: {match.describe_mismatched()}. strict_loading=False excuses only missing "
            "and extra keys, so build the model as it was when saved. Nothing was changed."
        )


def _optimizer_obstacle(saved: object, count: int) -> str | None:
    if isinstance(saved, list) and len(saved) < count:
        return f"the file has state for only {len(saved)} of {count}"
    if name := pickled_object(saved):
        return f"their state holds a pickled {name}"
    return None


def _obstacle(trainer: "pl.Trainer", path: str) -> str | None:
    package = next(package for package in _imported_packages() if isinstance(trainer, package.Trainer))
    strategy = trainer.strategy
    if type(strategy) not in (package.strategies.SingleDeviceStrategy, package.strategies.DDPStrategy):
        return f"{type(strategy).__name__} has its own way of loading"
    is_local_file = not url_scheme(path) and os.path.isfile(path)
    if type(strategy.checkpoint_io) is not package.plugins.TorchCheckpointIO or not is_local_file:
        return "it is not a local file that torch.load reads"
    for owner in (trainer.lightning_module, trainer.precision_plugin, *getattr(trainer, "callbacks", ())):
        # Lightning's progress bars and the like do not look at the tensors. Its weight averaging does.
        home = getattr(owner.on_load_checkpoint, "__module__", "")
        if home.partition(".")[0] not in ("lightning", "pytorch_lightning") or "weight_av" in home:
            return f"{type(owner).__name__}.on_load_checkpoint may need all of it in memory"
    return None
