"""A dry run of a checkpoint's pickle, to learn which storages can wait. It runs none of the pickle's code."""

import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from .containers import leaves

_TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3")


@dataclass
class Survey:
    # The device on which each storage was saved, by its key.
    locations: dict[str, str]
    # Storages that only ordinary tensors use, and those only in dicts, lists and tuples. No code sees these while
    # torch loads, and all their tensors can be found afterwards.
    in_plain_containers: set[str]
    # Whether it has the names of weights or of an optimizer's state.
    looks_like_checkpoint: bool


@dataclass(eq=False)
class _Storage:
    key: str


@dataclass(eq=False)
class _Tensor:
    key: str


class _DryRun(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.locations: dict[str, str] = {}
        # Whatever the pickle hands to a class or a function.
        self.given_to_code: list[object] = []
        given = self.given_to_code

        class Anything:
            def __new__(cls, *args: object, **kwargs: object) -> "Anything":
                given.append((args, kwargs))
                return super().__new__(cls)

            def take(self, *args: object) -> "Anything":
                given.append(args)
                return self

            __call__ = __setstate__ = __setitem__ = append = extend = add = take

        self._anything = Anything

    def persistent_load(self, saved_id: Any) -> _Storage:
        _, _, key, location, _ = saved_id
        self.locations[key] = location
        return _Storage(key)

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return self._tensor
        return self._anything

    def _tensor(self, storage: _Storage, *layout: object) -> object:
        _, _, _, requires_grad, hooks, *rest = layout
        # The rest is a dtype, and flags such as `conj`.
        if requires_grad or hooks or any(value and isinstance(value, dict) for value in rest):
            return self._anything(storage)
        return _Tensor(storage.key)


def survey(data: bytes) -> Survey | None:
    """None for a pickle that cannot be followed without its classes."""
    dry_run = _DryRun(data)
    try:
        found = list(leaves(dry_run.load()))
    except Exception:
        return None
    given = list(leaves(dry_run.given_to_code))
    plain = {value.key for value in found if isinstance(value, _Tensor)}
    plain -= {value.key for value in found if isinstance(value, _Storage)}
    plain -= {value.key for value in given if isinstance(value, _Storage | _Tensor)}
    return Survey(dry_run.locations, plain, any(map(is_checkpoint_key, found + given)))


def is_checkpoint_key(key: object) -> bool:
    return isinstance(key, str) and (key in ("param_groups", "weight") or key.endswith(".weight"))
