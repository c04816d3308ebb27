"""Lightning: `Trainer(callbacks=[SafeResume()])`."""

import functools
import os
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core.errors import UnreadableError
from ..core.index import Global, Placeholder
from ..core.tree import as_mapping, walk
from ..formats.reader import read_whole_index
from ..resume.loader import Loader
from ..resume.restore import safe_resume
from ..resume.result import Resumed

# The two packages' classes do not mix, so this follows the one that the script uses.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

_STREAMED = {"state_dict": dict, "optimizer_states": list}
# Lightning does not read these when it resumes.
_UNUSED = ("hyper_parameters", "datamodule_hyper_parameters")


class SafeResume(pl.Callback):
    """Makes `ckpt_path=` stream weights and optimizer state through safe_resume. Lightning restores the rest."""

    def __init__(self, **options: Any) -> None:
        """`options` are safe_resume's `placement`, `state_dtype` and `verify`."""
        self.options = {**options, "rng": False, "collective": False}
        # Of the last call: the optimizers', where they were restored.
        self.resumed: Resumed | None = None
        self._path: str | None = None

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        strategy = trainer.strategy
        for name in ("load_checkpoint", "load_model_state_dict", "load_optimizer_state_dict"):
            own = functools.partial(getattr(type(strategy), name), strategy)
            setattr(strategy, name, functools.partial(getattr(self, f"_{name}"), trainer, own))

    def _load_checkpoint(self, trainer: Any, own: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        self._path = None
        obstacle = _obstacle(trainer, path)
        if obstacle is None:
            index = read_whole_index(path)
            entries = as_mapping(index.root) or {}
            if "state_dict" not in entries:
                raise UnreadableError(
                    f"{path} has no state_dict, so Lightning did not write it. Use safe_resume() for it."
                )
            rest = {key: _STREAMED[key]() if key in _STREAMED else value for key, value in entries.items()}
            checkpoint = Loader(self.options.get("verify", True)).load("", rest)
            used = [value for key, value in checkpoint.items() if key not in _UNUSED]
            obstacle = next(
                (f"it holds a pickled {node.name}" for _, node in walk(used) if isinstance(node, Placeholder | Global)),
                None,
            )
        if obstacle:
            warnings.warn(f"SafeResume leaves this checkpoint to Lightning's own loader: {obstacle}.", stacklevel=2)
            return own(path, *args, **kwargs)
        self._path = os.fspath(path)
        return checkpoint

    def _load_model_state_dict(
        self, trainer: Any, own: Any, checkpoint: Mapping[str, Any], strict: bool = True
    ) -> None:
        if self._path is None:
            own(checkpoint, strict=strict)
        else:
            self.resumed = safe_resume(
                self._path, trainer.lightning_module, model_key="state_dict", strict=strict, **self.options
            )

    def _load_optimizer_state_dict(self, trainer: Any, own: Any, checkpoint: Mapping[str, Any]) -> None:
        if self._path is None:
            own(checkpoint)
        else:
            self.resumed = safe_resume(
                self._path, optimizer=trainer.strategy.optimizers, optimizer_key="optimizer_states", **self.options
            )


def _obstacle(trainer: Any, path: Any) -> str | None:
    strategy = trainer.strategy
    if type(strategy) not in (pl.strategies.SingleDeviceStrategy, pl.strategies.DDPStrategy):
        return f"{type(strategy).__name__} has its own way of loading"
    if type(strategy.checkpoint_io) is not pl.plugins.TorchCheckpointIO or not os.path.isfile(path):
        return "it is not a local file that torch.load reads"
    for owner in (trainer.lightning_module, *trainer.callbacks):
        # Lightning's progress bars and the like do not look at the tensors. Its weight averaging does.
        home = owner.on_load_checkpoint.__module__
        if not home.startswith(pl.__name__) or "weight_av" in home:
            return f"{type(owner).__name__}.on_load_checkpoint may need all of it in memory"
    return None
