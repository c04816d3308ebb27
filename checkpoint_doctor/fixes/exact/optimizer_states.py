"""Finding an optimizer's state in what a script saves or loads. Only such a file is one to resume from."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from ...checkpoints.live.generator_states import attributes_of
from ...checkpoints.live.torch_internals import is_plain_strided, last_values, local_part

_MOST_DEPTH, _MOST_ITEMS, _MOST_OBJECTS, _SAMPLED_VALUES = 5, 200, 2000, 8


def optimizer_state_in(saved: object) -> list[Any]:
    """Each is a state dict, or an optimizer itself."""
    found, queue = [], collections.deque([(saved, 0)])
    for _ in range(_MOST_OBJECTS):
        if not queue:
            break
        value, depth = queue.popleft()
        if isinstance(value, torch.optim.Optimizer) or (isinstance(value, dict) and "param_groups" in value):
            found.append(value)
        elif depth < _MOST_DEPTH and not isinstance(value, torch.nn.Module | type):
            items = value if isinstance(value, list | tuple) else dict.values(_table(value))
            inner = (item for item in itertools.islice(items, _MOST_ITEMS) if not isinstance(item, torch.Tensor))
            queue.extend((item, depth + 1) for item in inner if not isinstance(item, int | float | str))
    return found


def _table(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(attributes_of(value))


def sample_of(state_dict: Mapping[str, Any]) -> list[torch.Tensor]:
    """A few values that change in every step. It does not wait for a GPU."""
    state = state_dict.get("state")
    entry = next(reversed(state.values()), None) if isinstance(state, dict) else None
    tensors = [item for item in entry.values() if isinstance(item, torch.Tensor)] if isinstance(entry, dict) else []
    dense = [local for item in tensors if is_plain_strided(local := local_part(item)) and local.numel()]
    return [last_values(item, _SAMPLED_VALUES) for item in dense]


def is_same_sample(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
    return sorted(repr(item.tolist()) for item in one) == sorted(repr(item.tolist()) for item in other)
