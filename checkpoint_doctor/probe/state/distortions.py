"""Makes values that are far from any that the compared steps have, so that what depends on them shows at once."""

import copy
import dataclasses
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from .. import budgets
from .values import is_numpy

# A count is multiplied by this. Other numbers move less, since a script may well take the exponential of a loss.
_FAR = 2**20
# A list of numbers that grows reaches this length in two steps. Most intervals divide it.
_LONG_LIST = 60_000
_MAX_DEPTH = 4


class FarCount(int):
    """A count that is past every threshold, at every milestone and at the end of every interval."""

    # How far the fresh run's count is ahead of the resumed run's, and what the resumed run would have had here.
    gap: int
    actual: int

    def __eq__(self, other: object) -> bool:
        # Zero is no milestone, but a guard against dividing by it.
        return type(other) is int and other != 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)

    def _with(self, operation: Callable[[Any, Any], Any], other: Any, gap: int) -> Any:
        if type(other) is not int:
            return operation(int(self), other)
        return _far_count(operation(int(self), other), operation(self.actual, other), gap)

    def __iadd__(self, other: Any) -> Any:
        return self._with(operator.add, other, self.gap)

    def __add__(self, other: Any) -> Any:
        # A count since the resume, added to the step of the resume, is the same in both runs.
        if type(other) is int and self.gap > 1 and other in (self.gap, self.gap + 1):
            return self.actual + other
        return self._with(operator.add, other, self.gap)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._with(operator.sub, other, self.gap)

    def __floordiv__(self, other: Any) -> Any:
        return self._with(operator.floordiv, other, 0)

    def __mod__(self, interval: Any) -> Any:
        if type(interval) is not int:
            return int(self) % interval
        # Runs that are whole intervals apart have the same remainder.
        return self.actual % interval if self.gap and self.gap % interval == 0 else _AnyRemainder(0)


class _AnyRemainder(int):
    def __eq__(self, other: object) -> bool:
        return type(other) is int

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return int, (0,)


def _far_count(value: int, actual: int, gap: int) -> FarCount:
    count = FarCount(value)
    count.actual, count.gap = actual, gap
    return count


def distorted_count(actual: int, gap: int) -> FarCount:
    return _far_count(_FAR * max(1, abs(actual), abs(actual + gap)), actual, gap)


def distorted(own: Any, fresh: Any, depth: int = 0) -> Any:
    """A new value in place of the resumed run's `own`. Where the fresh run's could not be copied, `fresh` is `own`."""
    cls = type(fresh)
    if cls is int and type(own) is int:
        return distorted_count(own, fresh - own)
    if cls in (int, float):
        return _further(fresh)
    if cls in (torch.Tensor, torch.nn.Parameter) or is_numpy(fresh):
        return _distorted_array(fresh, is_copy=fresh is not own, is_item=depth > 0)
    if depth >= _MAX_DEPTH:
        return fresh
    if isinstance(fresh, dict):
        kept = own if isinstance(own, dict) and own is not fresh else {}
        return {key: _distorted_item(item, depth) for key, item in fresh.items() if key not in kept} | kept
    if isinstance(fresh, list | tuple | deque):
        return _like(fresh, _distorted_items(own, fresh, depth))
    if dataclasses.is_dataclass(cls):
        record = copy.copy(fresh)
        for field in dataclasses.fields(cls):
            object.__setattr__(record, field.name, _distorted_item(getattr(fresh, field.name), depth))
        return record
    return fresh


def _further(number: Any) -> Any:
    is_count = isinstance(number, float) and number.is_integer() and number > 1
    return _FAR * number if is_count else 4 * abs(number) + 16


def _distorted_item(item: Any, depth: int) -> Any:
    """Whole numbers in a record are labels or indices, which must stay valid."""
    return item if type(item) is int else distorted(item, item, depth + 1)


def _distorted_items(own: Any, fresh: Any, depth: int) -> list[Any]:
    if own is not fresh and type(own) is type(fresh) and len(own) == len(fresh):
        pairs = zip(own, fresh, strict=True)
        return [a if type(a) in (int, float) and a == b else distorted(a, b, depth + 1) for a, b in pairs]
    items = [_distorted_item(item, depth) for item in fresh]
    # Its length may serve as the count of steps.
    if not depth and type(fresh) is list and all(type(item) in (int, float) for item in items):
        return list(itertools.islice(itertools.cycle(items), max(len(items), _LONG_LIST - 2)))
    return items


def _like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, deque):
        return deque(items, sequence.maxlen)
    if isinstance(sequence, list):
        return items
    return sequence._make(items) if hasattr(sequence, "_make") else tuple(items)


def _distorted_array(array: Any, is_copy: bool, is_item: bool) -> Any:
    if is_numpy(array):
        kind, size, limits = array.dtype.kind, array.size, sys.modules["numpy"].iinfo
    elif array.layout == torch.strided and not array.is_nested and not array.is_quantized:
        array, size, limits = array.detach(), array.numel(), torch.iinfo
        kind = "f" if array.is_floating_point() else "b" if array.dtype == torch.bool or array.is_complex() else "i"
    else:
        return array
    if array.nbytes > budgets.LOOSE_BYTES or kind not in "fiu":
        return array
    if kind == "f":
        return _further(array)
    if size == 1 and not is_item:
        return array * 0 + min(_FAR * max(1, abs(array.item())), limits(array.dtype).max // 2)
    # They may be indices, so the fresh run's are the safest others.
    return array if is_copy or is_item else array ^ 1
