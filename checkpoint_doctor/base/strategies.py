"""The ways of resuming a workload. A strategy's code is what a user would paste, and what a trial runs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from .errors import UsageError

if TYPE_CHECKING:
    import torch

FRESH, SAFE_RESUME, AS_WRITTEN = "fresh", "safe-resume", "as-written"


@dataclass(frozen=True)
class Strategy:
    name: str
    summary: str
    # {model} and {optimizer} stand for the subscripts that reach those sections in the loaded dict.
    template: str
    # Where torch.load puts the tensors. None for a strategy that does not call it on the whole file.
    loads_to: Literal["saved", "cuda", "cpu", "mmap"] | None = None
    keeps_dict: bool = False
    file: Literal["full", "weights", "safetensors"] = "full"
    default: bool = False
    needs_cuda: bool = False
    # Why it must never be recommended.
    loses: str | None = None
    # The same, where the parameters are on the CPU.
    cpu_hazard: str | None = None

    def code(self, model: str | None, optimizer: str | None, keys: dict[str, str]) -> str:
        """Without one of the sections, the statements that need it are left out. `keys` are safe_resume's."""
        if self.name == SAFE_RESUME:
            objects = "optimizer=optimizer" if model is None else "model" if optimizer is None else "model, optimizer"
            named = "".join(f", {name}={json.dumps(key, ensure_ascii=False)}" for name, key in keys.items())
            return f"from checkpoint_doctor import safe_resume\nsafe_resume(path, {objects}{named})"
        # An indented line belongs to the statement above it.
        statements = re.split(r"\n(?! )", self.template)
        kept = [
            line
            for line in statements
            if (model is not None or "{model}" not in line) and (optimizer is not None or "optimizer" not in line)
        ]
        # In one pass: a subscript holds a key from the user's file, and must never be read as a template.
        subscripts = {"{model}": model or "", "{optimizer}": optimizer or ""}
        return re.sub("{model}|{optimizer}", lambda match: subscripts[match[0]], "\n".join(kept))


_RESTORE = "model.load_state_dict(ckpt{model})\noptimizer.load_state_dict(ckpt{optimizer})"


_LOADS = {
    "saved": ("torch.load as saved", "ckpt = torch.load(path)"),
    "cuda": ("torch.load to cuda", 'ckpt = torch.load(path, map_location="cuda")'),
    "cpu": ("torch.load to cpu", 'ckpt = torch.load(path, map_location="cpu")'),
}


_ENDINGS = {
    "kept": ("dict kept", ""),
    "del": ("dict deleted", "\ndel ckpt"),
    "del-empty": ("dict deleted, cache emptied", "\ndel ckpt\ntorch.cuda.empty_cache()"),
}


_DEFAULTS = {"saved-kept", "cuda-del", "cuda-del-empty", "cpu-del", "weights-kept"}


_TO_CPU = _LOADS["cpu"][1]

_SAFETENSORS = """\
from safetensors.torch import load_file
tensors = load_file(path, device=str(device))
rest = torch.load(path + ".rest", map_location="cpu")
model.load_state_dict({key: tensors[name] for key, name in rest["model"].items()})
for number, key, name in rest["optimizer_tensors"]:
    rest["optimizer"]["state"][number][key] = tensors[name]
optimizer.load_state_dict(rest["optimizer"])
del tensors, rest"""


_MOVE_BY_HAND = """
for state in optimizer.state.values():
    state.update({k: v.to(device) for k, v in state.items() if torch.is_tensor(v)})"""


_DOWNCAST = """
for state in ckpt{optimizer}["state"].values():
    state.update({k: v.bfloat16() for k, v in state.items() if torch.is_tensor(v) and v.dim()})
"""


_KEEP_DTYPE = """
for group, saved in zip(optimizer.param_groups, ckpt{optimizer}["param_groups"]):
    for param, number in zip(group["params"], saved["params"]):
        for key, value in ckpt{optimizer}["state"].get(number, {}).items():
            if torch.is_tensor(value) and value.dim():
                optimizer.state[param][key] = value.to(param.device)
ckpt = value = None"""


_MAPPED = "the optimizer's state stays mapped to the file, so saving to the same path crashes and empties it"

_ALL = [
    Strategy(FRESH, "no checkpoint", "", default=True),
    *(
        Strategy(
            f"{place}-{ending}",
            f"{load_summary}, {ending_summary}",
            f"{load}\n{_RESTORE}{last_lines}",
            place,  # type: ignore[arg-type]
            keeps_dict=ending == "kept",
            default=f"{place}-{ending}" in _DEFAULTS,
            needs_cuda=place == "cuda" or ending == "del-empty",
        )
        for place, (load_summary, load) in _LOADS.items()
        for ending, (ending_summary, last_lines) in _ENDINGS.items()
    ),
    Strategy(
        "mmap",
        "torch.load with mmap=True, dict deleted",
        f'ckpt = torch.load(path, map_location="cpu", mmap=True)\n{_RESTORE}\ndel ckpt',
        "mmap",
        default=True,
        cpu_hazard=_MAPPED,
    ),
    Strategy(
        "safetensors", "tensors from a safetensors file", _SAFETENSORS, "cuda", file="safetensors", cpu_hazard=_MAPPED
    ),
    *(
        Strategy(
            f"weights-{ending}",
            f"a file of weights only, as saved, {ending_summary}",
            f"ckpt = torch.load(path)\nmodel.load_state_dict(ckpt){last_lines}",
            "saved",
            keeps_dict=ending == "kept",
            file="weights",
            default=f"weights-{ending}" in _DEFAULTS,
            needs_cuda=ending == "del-empty",
            loses="the optimizer starts again from nothing",
        )
        for ending, (ending_summary, last_lines) in _ENDINGS.items()
    ),
    Strategy(
        "state-to-device",
        "to cpu, then all optimizer state moved to the device by hand",
        f"{_TO_CPU}\n{_RESTORE}\ndel ckpt{_MOVE_BY_HAND}",
        "cpu",
        needs_cuda=True,
    ),
    Strategy(
        "state-downcast",
        "as saved, optimizer state cast to bfloat16, dict kept",
        f"ckpt = torch.load(path){_DOWNCAST}{_RESTORE}",
        "saved",
        keeps_dict=True,
        loses="optimizer state is rounded to bfloat16",
    ),
    Strategy(
        "state-as-saved",
        "to cpu, optimizer state kept in its saved dtype",
        f"{_TO_CPU}\n{_RESTORE}{_KEEP_DTYPE}",
        "cpu",
    ),
    Strategy(SAFE_RESUME, "streamed in place, optimizer state placed as a fresh run places it", "", default=True),
]


STRATEGIES = {strategy.name: strategy for strategy in _ALL}


def select(names: list[str] | None, known: list[str], default: list[str], always: list[str]) -> list[str]:
    """`always` and the chosen names, in the order of `known`. A name may be a comma-separated list, or `all`."""
    chosen = [part.strip() for name in names or () for part in name.split(",") if part.strip()] or default
    if unknown := [name for name in chosen if name not in known and name != "all"]:
        raise UsageError(f"There is no strategy {unknown[0]!r}. Choose from: {', '.join(known)}, all.")
    return [name for name in known if name in chosen or name in always or "all" in chosen]


@dataclass
class Workload:
    """A model, its optimizer, and `loss()`, which makes a batch and returns its loss."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], torch.Tensor]
