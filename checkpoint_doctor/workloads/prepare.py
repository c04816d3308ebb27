"""The first job of a comparison: choose the device, and write the files that the trials load."""

import json
import os
from typing import Any

import torch
from safetensors.torch import save_file

from ..checkpoints.formats.reader import read_whole_index
from ..probe.meters import environment
from ..recording.workload_jobs import Job, Prepared
from .build import build_workload, builder, choose_device, train_step
from .builtin import size_for
from .digests import state_digests
from .from_checkpoint import from_checkpoint
from .trial import Script

_TRAINING_STEPS = 2


def prepare(job: Job, script: Script) -> None:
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
    with open(job.digests_path, "w") as file:
        json.dump(state_digests(content.get("model"), content.get("optimizer")), file)
    prepared.paths, prepared.file_bytes, prepared.environment = files, os.path.getsize(full), environment(device)
    script.writer.write(prepared)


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
