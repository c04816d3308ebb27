"""Wraps the calls that read checkpoints and hand them to objects."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ... import _HOMES
from ...base.imports import after_import, replace_everywhere
from ..objects.checkpoints import LoadedFile
from .probe import Probe

Function = Callable[..., object]
Result = TypeVar("Result")

_CLASSES_WITH_FROM_PRETRAINED = {
    "transformers.modeling_utils": "PreTrainedModel",
    "peft.peft_model": "PeftModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


class _Nesting:
    """Only the outermost of several wrapped calls is the script's own."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.depth = probe, 0
        # Inside a load that reads each tensor with a torch.load of its own.
        self.reads_pieces = False

    def begin_load(self) -> LoadedFile | None:
        """None for a load that is not recorded."""
        if self.depth or self.reads_pieces:
            return None
        return self.probe.call(self.probe.recorder.loads.begin)

    def run(self, original: Callable[..., Result], *args: object, **kwargs: object) -> tuple[Result, float]:
        self.depth += 1
        started = time.perf_counter()
        try:
            return original(*args, **kwargs), time.perf_counter() - started
        except Exception as error:
            self.probe.call(self.probe.recorder.failed, error)
            raise
        finally:
            self.depth -= 1


def _reader(nesting: _Nesting, original: Function, kind: str, path_name: str, device_name: str) -> Function:
    """For a function whose first two arguments are the file and the device."""
    probe = nesting.probe

    @functools.wraps(original)
    def read(*args: object, **kwargs: object) -> object:
        file = nesting.begin_load()
        if file is None:
            return original(*args, **kwargs)
        result, seconds = nesting.run(original, *args, **kwargs)
        given = kwargs | dict(zip((path_name, device_name), args, strict=False))
        probe.call(file.add, result)
        probe.call(
            probe.recorder.loads.loaded, file, kind, given.get(path_name), seconds, _device_text(given.get(device_name))
        )
        return result

    return read


def _device_text(map_location: object) -> str | None:
    if map_location is None:
        return None
    return str(map_location) if isinstance(map_location, str | int | torch.device) else "a mapping"


def _safe_open_class(nesting: _Nesting, original: Any) -> type:
    probe = nesting.probe

    class safe_open:
        def __init__(self, filename: object, *args: object, **kwargs: object) -> None:
            self._opened = original(filename, *args, **kwargs)
            self._filename, self._started = filename, time.perf_counter()
            self._file = nesting.begin_load()

        def __enter__(self) -> "safe_open":
            self._opened.__enter__()
            return self

        def __exit__(self, *error: object) -> object:
            self._record()
            return self._opened.__exit__(*error)

        def __del__(self) -> None:
            self._record()

        def _record(self) -> None:
            if file := vars(self).pop("_file", None):
                seconds = time.perf_counter() - self._started
                probe.call(probe.recorder.loads.loaded, file, "safetensors", self._filename, seconds)

        def get_tensor(self, name: str) -> object:
            tensor = self._opened.get_tensor(name)
            if file := vars(self).get("_file"):
                probe.call(file.add, {name: tensor})
            return tensor

        def __getattr__(self, name: str) -> object:
            return getattr(object.__getattribute__(self, "_opened"), name)

    return safe_open


def _state_loader(nesting: _Nesting, original: Function) -> Function:
    probe = nesting.probe

    @functools.wraps(original)
    def load_state_dict(self: object, state_dict: object, *args: object, **kwargs: object) -> object:
        if nesting.depth:
            return original(self, state_dict, *args, **kwargs)
        probe.call(probe.recorder.loads.state_loading, self)
        result, seconds = nesting.run(original, self, state_dict, *args, **kwargs)
        probe.call(probe.recorder.loads.state_loaded, self, state_dict, seconds)
        return result

    return load_state_dict


def _safe_resume(nesting: _Nesting, original: Callable[..., Any]) -> Function:
    probe = nesting.probe

    @functools.wraps(original)
    def safe_resume(path: object, *args: object, **kwargs: object) -> object:
        file = nesting.begin_load()
        result, seconds = nesting.run(original, path, *args, **kwargs)
        if file is not None:
            file.is_checkpoint = bool(result.restored)
            has_optimizer = result.placement is not None
            probe.call(
                probe.recorder.loads.loaded, file, "safe_resume", path, seconds, restores_optimizer=has_optimizer
            )
        return result

    return safe_resume


def _distributed_load(nesting: _Nesting, original: Function) -> Function:
    """It fills tensors that exist, so the load has none of its own."""
    probe = nesting.probe

    @functools.wraps(original)
    def load(state_dict: object, *args: object, **kwargs: object) -> object:
        file = nesting.begin_load()
        if file is None:
            return original(state_dict, *args, **kwargs)
        file.is_checkpoint, nesting.reads_pieces, started = True, True, time.perf_counter()
        try:
            result = original(state_dict, *args, **kwargs)
        finally:
            nesting.reads_pieces = False
        reader = args[0] if args else kwargs.get("storage_reader")
        source = kwargs.get("checkpoint_id") or getattr(reader, "path", None)
        probe.call(probe.recorder.loads.loaded, file, "dcp.load", source, time.perf_counter() - started)
        return result

    return load


def _from_pretrained(nesting: _Nesting, original: Function) -> Function:
    """It counts as a load where it read its weights by no call that is recorded itself."""
    probe = nesting.probe

    @functools.wraps(original)
    def from_pretrained(*args: object, **kwargs: object) -> object:
        files = probe.recorder.loads.files.all
        known, started = len(files), time.perf_counter()
        result = original(*args, **kwargs)
        if not any(file.is_checkpoint for file in files[known:]) and (file := nesting.begin_load()):
            file.is_checkpoint = True
            given = [*args, kwargs.get("pretrained_model_name_or_path"), kwargs.get("model_id")]
            source = next((value for value in given if isinstance(value, str | os.PathLike)), None)
            probe.call(probe.recorder.loads.loaded, file, "from_pretrained", source, time.perf_counter() - started)
        return result

    return from_pretrained


def _wrap_from_pretrained(nesting: _Nesting, class_name: str, module: object) -> None:
    cls: Any = getattr(module, class_name, None)
    if cls is not None and isinstance(method := vars(cls).get("from_pretrained"), classmethod):
        cls.from_pretrained = classmethod(_from_pretrained(nesting, method.__func__))


def _replace(module_name: str, name: str, wrap: Callable[[Function], object]) -> None:
    after_import(module_name, lambda module: replace_everywhere(getattr(module, name), wrap(getattr(module, name))))


def _replace_distributed(name: str, wrap: Callable[[Function], object]) -> None:
    """The package copies the function from this module, so both names then lead to the wrapper."""

    def replace(module: object) -> None:
        if hasattr(module, name):
            setattr(module, name, wrap(getattr(module, name)))

    after_import("torch.distributed.checkpoint.state_dict_loader", replace)


def install(probe: Probe) -> None:
    nesting = _Nesting(probe)
    torch.load = torch.serialization.load = _reader(nesting, torch.load, "torch.load", "f", "map_location")
    for cls in (torch.nn.Module, torch.optim.Optimizer):
        cls.load_state_dict = _state_loader(nesting, cls.load_state_dict)  # type: ignore[method-assign]
    _replace("safetensors", "safe_open", functools.partial(_safe_open_class, nesting))
    _replace("safetensors.torch", "load_file", lambda load: _reader(nesting, load, "safetensors", "filename", "device"))
    for name in ("load", "load_state_dict"):
        _replace_distributed(name, functools.partial(_distributed_load, nesting))
    for module_name, class_name in _CLASSES_WITH_FROM_PRETRAINED.items():
        after_import(module_name, functools.partial(_wrap_from_pretrained, nesting, class_name))
    _replace(f"checkpoint_doctor.{_HOMES['safe_resume']}", "safe_resume", functools.partial(_safe_resume, nesting))
