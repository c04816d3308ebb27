"""Random generators in the form that a checkpoint keeps them."""

import copy
import random
from typing import Any

import numpy as np
import torch

from ...base.errors import MismatchError
from .generator_states import BIT_GENERATORS, get_state, set_state

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def capture(device: torch.device | None, one_gpu: bool) -> dict[str, Any]:
    """With `one_gpu`, only this rank's own CUDA generator."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state(device or "cuda") if one_gpu else torch.cuda.get_rng_state_all()
    return state


def bit_generator_for(state: dict[str, Any]) -> np.random.BitGenerator:
    """A new one of the kind that NumPy's saved state names. Raises ValueError for any but NumPy's own."""
    if state["bit_generator"] not in BIT_GENERATORS:
        raise ValueError("not one of NumPy's bit generators")
    made: np.random.BitGenerator = getattr(np.random, state["bit_generator"])(0)
    return made


class StatefulGenerator:
    """Gives a generator the two methods by which any object is saved and restored."""

    def __init__(self, name: str, generator: Generator) -> None:
        self._name, self._generator = name, generator

    def state_dict(self) -> dict[str, object]:
        return {"generator_state": get_state(self._generator)}

    def load_state_dict(self, state: object) -> None:
        """Also takes the bare state, which is what a script saves by itself."""
        if isinstance(state, dict) and "generator_state" in state:
            state = state["generator_state"]
        elif isinstance(state, Generator):
            state = get_state(state)
        set_state(self._generator, state)

    def check(self, state: object) -> None:
        """Raises if it is not the state of a generator like this one. It is tried on another of the same kind."""
        own = self._generator
        spare = torch.Generator(own.device) if isinstance(own, torch.Generator) else copy.deepcopy(own)
        try:
            StatefulGenerator(self._name, spare).load_state_dict(state)
        except (TypeError, ValueError, LookupError, OverflowError, RuntimeError) as error:
            raise MismatchError(
                f"What was saved is not the state of a generator like {self._name} ({error}). Make it of the same "
                "kind, and on the same kind of device, as when saved."
            ) from None
