"""The first job of a comparison: choose the device, and write the files that the trials load."""

import json
import os
from typing import Any

import torch
from safetensors.torch import save_file

from ...base.errors import UsageError
from ...checkpoints.formats.reader import read_whole_index
from ...recording.trials import Job, Prepared
from ...recording.writer import Writer
from ..meters import environment
from .builtin import size_for
from .digests import state_digests
from .from_checkpoint import from_checkpoint
from .workloads import build_workload, builder, train_step

_TRAINING_STEPS = 2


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


def prepare(job: Job, writer: Writer) -> None:
    device = choose_device(job.device)
    job.size = job.size or size_for(device)
    full = os.path.join(job.scratch, "full.pt")
    prepared = Prepared(device=str(device), size=job.size, environment={})
    if job.checkpoint:
        content, full = from_checkpoint(read_whole_index(job.checkpoint), device, full, prepared)
    else:
        workload = build_workload(builder(job), device, job.batch_size)
        for _ in range(_TRAINING_STEPS):
            train_step(workload)
        content = {"model": workload.model.state_dict(), "optimizer": workload.optimizer.state_dict()}
        torch.save(content, full)
    files = {"full": full}
    for kind in set(job.files) - {"full"} if content.get("model") is not None else ():
        files[kind] = os.path.join(job.scratch, f"{kind}.bin")
        if kind == "weights":
            torch.save(content["model"], files[kind])
        else:
            _save_safetensors(content, files[kind])
    with open(os.path.join(job.scratch, "digests.json"), "w") as file:
        json.dump(state_digests(content.get("model"), content.get("optimizer")), file)
    prepared.paths, prepared.file_bytes, prepared.environment = files, os.path.getsize(full), environment(device)
    writer.write(prepared)


def _save_safetensors(content: dict[str, Any], path: str) -> None:
    """The format holds only distinct, contiguous tensors. The rest goes in a small file beside it."""
    tensors, names = {}, {}
    first: dict[object, str] = {}
    for key, value in content["model"].items():
        names[key] = first.setdefault((value.data_ptr(), value.shape), f"model.{key}")
        if names[key] not in tensors:
            tensors[names[key]] = value.to("cpu", copy=True).contiguous()
    optimizer = content.get("optimizer") or {"state": {}}
    state = {number: dict(entry) for number, entry in optimizer["state"].items()}
    places = [
        (number, key, f"state.{number}.{key}")
        for number, entry in state.items()
        for key, value in entry.items()
        if isinstance(value, torch.Tensor) and value.dim()
    ]
    for number, key, name in places:
        tensors[name] = state[number].pop(key).cpu().contiguous()
    save_file(tensors, path)
    torch.save(
        {"model": names, "optimizer": {**optimizer, "state": state}, "optimizer_tensors": places}, f"{path}.rest"
    )
