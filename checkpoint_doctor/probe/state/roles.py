"""Tells what an object is to training, and reads the state of those kinds that do not keep it in attributes."""

import dis
import functools
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...checkpoints.live.generator_states import generator_classes, get_state
from ...checkpoints.tensors.digests import combined
from ...recording.state_events import DATA, GENERATOR, MODULE, OBJECT, OPTIMIZER, SCALER, SCHEDULER
from .. import budgets
from ..objects.edges import attributes_of

_DATA_CLASSES = (torch.utils.data.DataLoader, torch.utils.data.Sampler, torch.utils.data.Dataset)


def role_of(value: object) -> str:
    cls, attributes = type(value), attributes_of(value)
    if issubclass(cls, torch.nn.Module):
        return MODULE if "_modules" in attributes else OBJECT
    # A wrapper only passes these on from the optimizer inside it.
    if issubclass(cls, torch.optim.Optimizer) and "param_groups" in attributes and "state" in attributes:
        return OPTIMIZER
    if issubclass(cls, torch.amp.GradScaler):
        return SCALER
    if issubclass(cls, generator_classes()) and not issubclass(cls, random.SystemRandom):
        return GENERATOR
    if issubclass(cls, torch.optim.lr_scheduler.LRScheduler | torch.optim.lr_scheduler.ReduceLROnPlateau):
        return SCHEDULER
    if "schedul" in cls.__name__.lower() and issubclass(type(attributes.get("optimizer")), torch.optim.Optimizer):
        return SCHEDULER
    if issubclass(cls, _DATA_CLASSES) or cls.__name__.endswith(("Sampler", "Loader", "Dataset")):
        return DATA
    # Of reinforcement learning, as Gym and Stable-Baselines3 have them.
    return DATA if any(base.__name__ in ("Env", "VecEnv") for base in cls.__mro__) else OBJECT


@functools.lru_cache(maxsize=256)
def attributes_read_by(cls: type) -> frozenset[str]:
    """The names that the class's own methods read from any object."""
    instructions = _instructions_of(member for base in cls.__mro__ for member in vars(base).values())
    return frozenset(item.argval for item in instructions if item.opname in ("LOAD_ATTR", "LOAD_METHOD"))


@functools.lru_cache(maxsize=256)
def reads_its_count(scheduler: type) -> bool:
    """False for one of torch's kind that only multiplies the last rate, and asks at most whether its count is zero."""
    base = torch.optim.lr_scheduler.LRScheduler
    own = (item for cls in scheduler.__mro__ if cls is not base for item in vars(cls).items())
    # The closed form is used only with a count that the script passes in.
    instructions = _instructions_of(member for name, member in own if name != "_get_closed_form_lr")
    return not issubclass(scheduler, base) or any(
        read.argval == "last_epoch" and read.opname == "LOAD_ATTR" and (other.argval, test.argval) != (0, "==")
        for read, other, test in zip(instructions, instructions[1:], instructions[2:], strict=False)
    )


def _instructions_of(members: Iterable[object]) -> list[dis.Instruction]:
    functions = (member.fget if isinstance(member, property) else member for member in members)
    codes = [function.__code__ for function in map(_unwrapped, functions) if inspect.isfunction(function)]
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return [instruction for code in codes for instruction in dis.get_instructions(code)]


def public_attributes(value: object) -> dict[str, object]:
    """What its properties would give, of those that only pass on an attribute. None of them is run."""
    cls: type = type(value)
    found = {name: _passed_on(value, name, 0) for name in _forwarders(cls) if not name.startswith("_")}
    return {name: item for name, item in found.items() if item is not None}


def _passed_on(value: object, name: str, depth: int) -> object:
    cls: type = type(value)
    path = _forwarders(cls).get(name)
    if path is None or depth > budgets.STATE_DEPTH:
        return attributes_of(value).get(name)
    for step in path:
        value = _passed_on(value, step, depth + 1)
    return value


@functools.lru_cache(maxsize=4096)
def _forwarders(cls: type) -> dict[str, list[str]]:
    """Each property whose whole body is like `return self.a.b`, with those names."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    found = {}
    for name, member in members.items():
        if type(member) is property:
            body = [item for item in _instructions_of([member]) if item.opname not in ("RESUME", "NOP")]
            is_path = len(body) > 2 and all(item.opname == "LOAD_ATTR" for item in body[1:-1])
            if is_path and body[0].opname.startswith("LOAD_FAST"):
                found[name] = [item.argval for item in body[1:-1]]
    return found


def _unwrapped(member: object) -> object:
    return inspect.unwrap(member) if inspect.isfunction(member) else member


def global_generators() -> Iterator[tuple[str, object]]:
    yield "torch.default_generator", torch.default_generator
    if torch.cuda.is_initialized():
        for number, generator in enumerate(torch.cuda.default_generators):
            yield f"torch.cuda.default_generators[{number}]", generator
    yield "random", vars(random)["_inst"]
    if numpy_random := sys.modules.get("numpy.random"):
        yield "numpy.random", numpy_random.mtrand._rand


def generator_state(generator: Any) -> object:
    """A tensor for torch's generators, as a script would save it. For the others a checksum."""
    state = get_state(generator)
    return state if isinstance(generator, torch.Generator) else combined(_with_lists(state))


def _with_lists(state: Any) -> object:
    """An array's repr leaves elements out."""
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
