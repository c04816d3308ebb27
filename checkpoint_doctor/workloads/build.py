"""Building the workload that a job names, and training it."""

import importlib.util
import os
import sys
from collections.abc import Callable

import torch

from ..base.errors import UsageError
from ..base.strategies import Workload
from ..checkpoints.formats.reader import read_whole_index
from ..recording.workload_jobs import Job
from .builtin import BUILT_IN
from .stand_in import stand_in

Build = Callable[[torch.device, int | None], object]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    number = int(name.partition(":")[2] or 0)
    if number >= torch.cuda.device_count():
        raise UsageError(
            f"There is no {name} here: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. Use "
            "--device cpu."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def builder(job: Job) -> Build:
    """`build(device, batch_size)`. A user's file is imported here, so that its imports are not measured."""
    if job.checkpoint:
        index = read_whole_index(job.checkpoint)
        return lambda device, _: stand_in(index, device)
    if job.workload in BUILT_IN:
        return lambda device, batch_size: BUILT_IN[job.workload](device, batch_size, job.size or "small")
    path, _, name = job.workload.rpartition(":")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    module_name = os.path.splitext(os.path.basename(path))[0]
    spec = importlib.util.spec_from_file_location(
        f"workload_{module_name}" if module_name in sys.modules else module_name, path
    )
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file. Give --workload as file.py:function.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.argv = [path]
    spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise UsageError(f"{path} has no function {name}. Define {name}(device, batch_size), which returns a Workload.")
    build: Build = getattr(module, name)
    return build


def build_workload(build: Build, device: torch.device, batch_size: int | None) -> Workload:
    torch.manual_seed(0)
    workload = build(device, batch_size)
    if not isinstance(workload, Workload):
        raise UsageError(
            f"The workload function returned a {type(workload).__name__}. Return Workload(model, optimizer, loss)."
        )
    devices = {param.device.type for group in workload.optimizer.param_groups for param in group["params"]}
    if device.type not in devices:
        raise UsageError(
            f"The workload's parameters are on {', '.join(sorted(devices))}. Put the model on the `device` that "
            f"it is given ({device})."
        )
    return workload


def train_step(workload: Workload) -> None:
    """Keeps no tensor."""

    def closure() -> torch.Tensor:
        workload.optimizer.zero_grad()
        with torch.enable_grad():
            loss = workload.loss()
            loss.backward()
        return loss.detach()

    if isinstance(workload.optimizer, torch.optim.LBFGS):
        workload.optimizer.step(closure)
    else:
        closure()
        workload.optimizer.step()
    workload.optimizer.zero_grad()
