"""Tells what an object is to training, and reads the state of those kinds that do not keep it in attributes."""

import dis
import functools
import inspect
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ...checkpoints.tensors.digests import combined
from ...recording.state_events import DATA, GENERATOR, MODULE, OBJECT, OPTIMIZER, SCALER, SCHEDULER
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
    if issubclass(cls, _generator_classes()) and not issubclass(cls, random.SystemRandom):
        return GENERATOR
    if issubclass(cls, torch.optim.lr_scheduler.LRScheduler | torch.optim.lr_scheduler.ReduceLROnPlateau):
        return SCHEDULER
    if "schedul" in cls.__name__.lower() and issubclass(type(attributes.get("optimizer")), torch.optim.Optimizer):
        return SCHEDULER
    if issubclass(cls, _DATA_CLASSES) or cls.__name__.endswith(("Sampler", "Loader", "Dataset")):
        return DATA
    return OBJECT


@functools.lru_cache(maxsize=256)
def attributes_read_by(cls: type) -> frozenset[str]:
    """The names that the class's own methods read from any object."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = (member.fget if isinstance(member, property) else member for member in members)
    codes = [function.__code__ for function in map(_unwrapped, functions) if inspect.isfunction(function)]
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    instructions = (instruction for code in codes for instruction in dis.get_instructions(code))
    return frozenset(item.argval for item in instructions if item.opname in ("LOAD_ATTR", "LOAD_METHOD"))


def _unwrapped(member: object) -> object:
    return inspect.unwrap(member) if inspect.isfunction(member) else member


def _generator_classes() -> tuple[type, ...]:
    numpy_random = sys.modules.get("numpy.random")
    of_numpy = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return (torch.Generator, random.Random, *of_numpy)


def global_generators() -> Iterator[tuple[str, object]]:
    yield "torch.default_generator", torch.default_generator
    if torch.cuda.is_initialized():
        for number, generator in enumerate(torch.cuda.default_generators):
            yield f"torch.cuda.default_generators[{number}]", generator
    yield "random", vars(random)["_inst"]
    if numpy_random := sys.modules.get("numpy.random"):
        yield "numpy.random", numpy_random.mtrand._rand


def whole_state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)


def set_whole_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def generator_state(generator: Any) -> object:
    """A tensor for torch's generators, as a script would save it. For the others a checksum."""
    state = whole_state(generator)
    return state if isinstance(generator, torch.Generator) else combined(_with_lists(state))


def _with_lists(state: Any) -> object:
    """An array's repr leaves elements out."""
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
