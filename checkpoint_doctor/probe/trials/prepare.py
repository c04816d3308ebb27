"""The first job of a comparison: choose the device, and write the files that the trials load."""

import json
import os
from typing import Any

import torch
from safetensors.torch import save_file

from ...core.errors import UsageError
from ...core.index import Index, SavedTensor, Section
from ...core.recording import Writer
from ...core.tree import storages
from ...formats.lookup import members
from ...formats.reader import read_whole_index
from ...formats.weights_only import refusals
from ...resume.loader import Loader
from ..meters import environment
from ..tensors import digest, tensors_in
from .builtin import size_for
from .stand_in import main_sections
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


def state_digests(model: dict[str, Any] | None, optimizer: dict[str, Any] | None) -> dict[str, Any]:
    """Optimizer state goes by position, since loading renumbers it."""
    ids = [saved_id for group in optimizer["param_groups"] for saved_id in group["params"]] if optimizer else []
    entries = [optimizer["state"].get(saved_id) or {} for saved_id in ids] if optimizer else []
    return {
        "model": [digest(value) for _, value in sorted((model or {}).items()) if isinstance(value, torch.Tensor)],
        "optimizer": [{str(key): _summary(value) for key, value in entry.items()} for entry in entries],
    }


def _summary(value: Any) -> Any:
    if isinstance(value, int | float) or (
        isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    ):
        return repr(float(value))
    return [digest(tensor) for tensor in tensors_in(value)]


def prepare(job: dict[str, Any], writer: Writer) -> None:
    device = choose_device(job["device"])
    job["size"] = job["size"] or size_for(device)
    full = os.path.join(job["scratch"], "full.pt")
    facts: dict[str, Any] = {
        "subscripts": {"model": '["model"]', "optimizer": '["optimizer"]'},
        "keys": {},
        "notes": [],
        "unable": {},
    }
    if job["checkpoint"]:
        content, full = _from_checkpoint(read_whole_index(job["checkpoint"]), device, full, facts)
    else:
        workload = build_workload(builder(job), device, job["batch_size"])
        for _ in range(_TRAINING_STEPS):
            train_step(workload)
        content = {"model": workload.model.state_dict(), "optimizer": workload.optimizer.state_dict()}
        torch.save(content, full)
    files = {"full": full}
    for kind in set(job["files"]) - {"full"} if content.get("model") is not None else ():
        files[kind] = os.path.join(job["scratch"], f"{kind}.bin")
        if kind == "weights":
            torch.save(content["model"], files[kind])
        else:
            _save_safetensors(content, files[kind])
    with open(os.path.join(job["scratch"], "digests.json"), "w") as file:
        json.dump(state_digests(content.get("model"), content.get("optimizer")), file)
    writer.write(
        "prepared",
        device=str(device),
        size=job["size"],
        paths=files,
        file_bytes=os.path.getsize(full),
        environment=environment(device),
        **facts,
    )


def _from_checkpoint(
    index: Index, device: torch.device, copy_path: str, facts: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """The trials read the user's file itself where plain torch.load can, and otherwise a copy of its tensors."""
    sections = dict(zip(("model", "optimizer"), main_sections(index), strict=True))
    devices = {storage.device for storage in storages(index.root)} - {"cpu"}
    loader = Loader(verify=True, tagged=bool(index.header))
    content = {role: loader.load(section.key, section.state) for role, section in sections.items() if section}
    if len(index.with_role("model", "ema", "optimizer")) > len(content):
        used = " and ".join(repr(section.key) for section in sections.values() if section)
        facts["notes"].append(
            f"Only {used} are restored. The file's other tensors count wherever a strategy loads them."
        )
    if devices and device.type == "cpu":
        facts["unable"]["saved"] = f"the file was saved on {min(devices)}, and this run is on the CPU"
    if index.format == "torch-legacy":
        facts["unable"]["mmap"] = "mmap needs the zip format"
    is_direct = index.format in ("torch-zip", "torch-legacy") and not refusals(index)
    if is_direct and all(_is_subscriptable(index, section) for section in sections.values() if section):
        facts["subscripts"] = {
            role: section and "".join(f"[{json.dumps(key)}]" for key in section.path)
            for role, section in sections.items()
        }
        facts["keys"] = {
            f"{role}_key": section.key
            for role, section in sections.items()
            if section and section.key and (section.role != role or index.with_role(section.role) != [section])
        }
        return content, index.path
    facts["subscripts"] = {role: section and f'["{role}"]' for role, section in sections.items()}
    facts["notes"].append(
        "Plain torch.load cannot give this checkpoint's state dicts without running its code, so the trials load "
        "a copy of its tensors."
    )
    used_storages = storages([section.state for section in sections.values() if section])
    rest = [
        torch.empty(storage.nbytes, dtype=torch.uint8)
        for storage in storages(index.root)
        if storage not in used_storages
    ]
    if "model" in content:
        content["model"] = {key: value for key, value in content["model"].items() if isinstance(value, torch.Tensor)}
    content = _plain({**content, "rest": rest}, device if devices else torch.device("cpu"), {})
    torch.save(content, copy_path)
    facts["unable"].pop("mmap", None)
    return content, copy_path


def _is_subscriptable(index: Index, section: Section) -> bool:
    node = index.root
    for key in section.path:
        if not isinstance(node, dict | list | tuple) or not isinstance(key, str | int) or not str(key).isprintable():
            return False
        node = members(node)[key]
    values = section.state.values() if section.role != "optimizer" else ()
    return node is section.node and isinstance(node, dict) and all(isinstance(value, SavedTensor) for value in values)


def _plain(value: Any, device: torch.device, moved: dict[int, Any], key: Any = None) -> Any:
    if isinstance(value, torch.Tensor):
        return value if key == "step" else moved.setdefault(id(value), value.to(device))
    if isinstance(value, dict):
        return {name: _plain(item, device, moved, name) for name, item in value.items() if isinstance(name, str | int)}
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, device, moved) for item in value)
    return float(value) if isinstance(value, float) else value if isinstance(value, int | str) else None


def _save_safetensors(content: dict[str, Any], path: str) -> None:
    """The format holds only distinct, contiguous tensors. The rest goes in a small file beside it."""
    tensors, names = {}, {}
    first: dict[Any, str] = {}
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
