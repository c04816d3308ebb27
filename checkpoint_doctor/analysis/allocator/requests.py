"""What a program asked of the allocator, without the addresses that it got. It can be replayed under any limit."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Final, NamedTuple

from .cache import Cache, ExpandableCache
from .settings import Settings

# A request's kind is the trace's ALLOC, FREE or WAIT, or this one.
EMPTY_CACHE: Final = -1

# The kind, the allocation, its rounded size, its pool, and the position in the trace that the request belongs to.
Request = tuple[int, int, int, int, int]
_FIELDS = 5


class InheritedSegment(NamedTuple):
    rank: int
    nbytes: int
    pool: int
    # An allocation, its offset and its size.
    blocks: list[tuple[int, int, int]]


def packed(requests: Iterable[Request]) -> "array[int]":
    return array("q", chain.from_iterable(requests))


@dataclass(frozen=True)
class Requests:
    """Only `verify` and the edits make one, so every forecast rests on a trace that the model reproduced."""

    settings: Settings
    # Whether the older of two equal free blocks is taken, as in newer torch, or the one at the lower address.
    oldest_first: bool
    # An allocation that made a segment to that segment's place in the order of addresses. See `Cache`.
    ranks: Mapping[int, int] = field(repr=False)
    inherited: list[InheritedSegment] = field(repr=False)
    values: "array[int]" = field(repr=False)

    def __len__(self) -> int:
        return len(self.values) // _FIELDS

    def __iter__(self) -> Iterator[Request]:
        return self._rows(self.values)

    def part(self, start: int, stop: int) -> Iterator[Request]:
        return self._rows(self.values[start * _FIELDS : stop * _FIELDS])

    @staticmethod
    def _rows(flat: Iterable[int]) -> Iterator[Request]:
        values = iter(flat)
        return zip(values, values, values, values, values, strict=True)

    def replaced(self, requests: Iterable[Request]) -> "Requests":
        return replace(self, values=packed(requests))

    def new_cache(self) -> Cache:
        """The allocator as it is before the first request."""
        kind = ExpandableCache if self.settings.expandable else Cache
        cache = kind(self.settings, self.oldest_first, self.ranks)
        for segment in self.inherited:
            cache.adopt(*segment)
        return cache
