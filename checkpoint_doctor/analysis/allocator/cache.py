"""The caching allocator itself: which block a request gets, and when memory comes from the driver or goes back.

Addresses here are made up. A segment has a *rank*, and lies at `rank << SPACE_BITS`. So segments never touch, and
their order, which decides between free blocks of equal size, is the order of their ranks.
"""

import copy
from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping

from .settings import BLOCK_UNIT, SMALL_REQUEST, SMALL_SEGMENT, Settings, round_up
from .trace import ReplayError

SPACE_BITS = 48
# Known ranks start here. Other segments get ranks that count down from here, or up where the oldest wins a tie.
FIRST_RANK = 2**23
# A free block is listed as one integer, its size above its address, so that sorting puts the best fit first.
_SIZE_SHIFT = SPACE_BITS + 25
_ADDRESS_MASK = (1 << _SIZE_SHIFT) - 1


def pool_of(stream: int, small: bool) -> int:
    """Pools share no memory. Each stream has two, and the odd one is for small blocks."""
    return 2 * stream + small


class Cache:
    """The allocator with ordinary segments."""

    def __init__(self, settings: Settings, oldest_first: bool, ranks: Mapping[int, int]) -> None:
        """`ranks` has, for an allocation that made a segment in the recorded run, that segment's rank."""
        self.settings = settings
        self.reserved = 0
        self.peak_reserved = 0
        # The largest total that was held against the limit and passed. Any limit from this up gives the same run.
        self.highest_passed = 0
        # An allocation to its address, size and pool.
        self.live: dict[int, tuple[int, int, int]] = {}
        # Allocations whose tensor is gone, and whose block waits for another stream.
        self.waiting: set[int] = set()
        self._ranks = ranks
        self._rank_step = 1 if oldest_first else -1
        self._last_rank = max(ranks.values(), default=FIRST_RANK) if oldest_first else FIRST_RANK
        self._free: dict[int, list[int]] = {}
        self._free_size_at: dict[int, int] = {}
        self._free_start_of: dict[int, int] = {}
        # A segment's address to its size and pool.
        self._segments: dict[int, tuple[int, int]] = {}
        self._large_split_bytes = SMALL_REQUEST + 1
        self._never_split_bytes = settings.max_split_bytes

    def copy(self) -> "Cache":
        other = copy.copy(self)
        other.live = self.live.copy()
        other.waiting = self.waiting.copy()
        other._free = {pool: blocks.copy() for pool, blocks in self._free.items()}
        other._free_size_at = self._free_size_at.copy()
        other._free_start_of = self._free_start_of.copy()
        other._segments = self._segments.copy()
        return other

    def allocate(self, allocation: int, size: int, pool: int, limit: int) -> int | None:
        """The address that a rounded request gets, or None if it runs out of memory under `limit`."""
        blocks = self._free.get(pool)
        if blocks is None:
            blocks = self._free[pool] = []
        index = self._best_fit(blocks, size)
        if index is None:
            if not self._make_room(size, pool, limit):
                return None
            address = self._grow(allocation, size, pool)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
            found = self._unlist(address, pool)
        else:
            # This path and `free` are most of a replay's time, so they do their own bookkeeping.
            address = blocks.pop(index) & _ADDRESS_MASK
            found = self._free_size_at.pop(address)
            del self._free_start_of[address + found]
        rest = found - size
        if rest >= (BLOCK_UNIT if pool & 1 else self._large_split_bytes) and size < self._never_split_bytes:
            insort(blocks, rest << _SIZE_SHIFT | address + size)
            self._free_size_at[address + size] = rest
            self._free_start_of[address + found] = address + size
            found = size
        self.live[allocation] = (address, found, pool)
        return address

    def free(self, allocation: int) -> None:
        block = self.live.pop(allocation, None)
        # A block that waited is already gone if the cache was emptied meanwhile.
        if block is not None:
            if self.waiting:
                self.waiting.discard(allocation)
            self._list(*block)

    def has_block(self, size: int, pool: int) -> bool:
        return self._best_fit(self._free.get(pool, []), size) is not None

    def empty(self) -> None:
        """What `empty_cache()` does, and what the allocator does before it gives up."""
        for allocation in list(self.waiting):
            self.free(allocation)
        self._release_unused()

    def adopt(self, rank: int, size: int, pool: int, blocks: Iterable[tuple[int, int, int]]) -> None:
        """Adds a segment that is already in use. Its blocks are an allocation, an offset and a size, by offset."""
        base = rank << SPACE_BITS
        self._segments[base] = (size, pool)
        self._free.setdefault(pool, [])
        self.reserved += size
        self.peak_reserved = self.reserved
        end = 0
        for allocation, offset, nbytes in blocks:
            if offset > end:
                self._list(base + end, offset - end, pool)
            self.live[allocation] = (base + offset, nbytes, pool)
            end = offset + nbytes
        if size > end:
            self._list(base + end, size - end, pool)

    def _list(self, address: int, size: int, pool: int) -> None:
        """Makes a range a free block, merged with its free neighbours."""
        blocks, size_at, start_of = self._free[pool], self._free_size_at, self._free_start_of
        end = address + size
        above = size_at.pop(end, 0)
        if above:
            del blocks[bisect_left(blocks, above << _SIZE_SHIFT | end)]
            end += above
        below = start_of.pop(address, 0)
        if below:
            del blocks[bisect_left(blocks, address - below << _SIZE_SHIFT | below)]
            address = below
        size_at[address] = end - address
        start_of[end] = address
        insort(blocks, end - address << _SIZE_SHIFT | address)

    def _unlist(self, address: int, pool: int) -> int:
        size = self._free_size_at.pop(address)
        del self._free_start_of[address + size]
        blocks = self._free[pool]
        del blocks[bisect_left(blocks, size << _SIZE_SHIFT | address)]
        return size

    def _best_fit(self, blocks: list[int], size: int) -> int | None:
        index = bisect_left(blocks, size << _SIZE_SHIFT)
        if index == len(blocks):
            return None
        found = blocks[index] >> _SIZE_SHIFT
        if found >= self.settings.max_split_bytes and self._wastes(found, size):
            return None
        return index

    def _wastes(self, oversize_block: int, size: int) -> bool:
        """A block of max_split_size_mb or more goes only to a request of nearly its size."""
        settings = self.settings
        return size < settings.max_split_bytes or oversize_block >= size + settings.max_non_split_rounding_bytes

    def _make_room(self, size: int, pool: int, limit: int) -> bool:
        wanted = self.settings.segment_bytes(size)
        if self.reserved + wanted > limit:
            if not self._release_oversize(size, pool) or self.reserved + wanted > limit:
                self.empty()
            if self.reserved + wanted > limit:
                return False
        self.highest_passed = max(self.highest_passed, self.reserved + wanted)
        return True

    def _new_base(self) -> int:
        self._last_rank += self._rank_step
        return self._last_rank << SPACE_BITS

    def _grow(self, allocation: int, size: int, pool: int) -> int:
        """Takes memory from the driver, and gives the address of a free block that fits."""
        rank = self._ranks.get(allocation)
        address = self._new_base() if rank is None else rank << SPACE_BITS
        nbytes = self.settings.segment_bytes(size)
        self._segments[address] = (nbytes, pool)
        self.reserved += nbytes
        self._list(address, nbytes, pool)
        return address

    def _release(self, address: int) -> int:
        """Gives a segment back if none of it is in use. The result is the bytes released."""
        size, pool = self._segments.get(address, (0, 0))
        if self._free_size_at.get(address) != size:
            return 0
        self._unlist(address, pool)
        del self._segments[address]
        self.reserved -= size
        return size

    def _release_unused(self) -> None:
        for address in self._segments.keys() & self._free_size_at.keys():
            self._release(address)

    def _release_oversize(self, size: int, pool: int) -> bool:
        """With max_split_size_mb, a few large blocks go back before the whole cache does."""
        blocks = self._free[pool]
        wanted = max(size, self.settings.max_split_bytes)
        index = bisect_left(blocks, wanted << _SIZE_SHIFT)
        if index < len(blocks):
            return self._release(blocks[index] & _ADDRESS_MASK) > 0
        released = 0
        for block in reversed(blocks[bisect_left(blocks, self.settings.max_split_bytes << _SIZE_SHIFT) :]):
            released += self._release(block & _ADDRESS_MASK)
            if released >= wanted:
                return True
        return False


class ExpandableCache(Cache):
    """Each pool is one range of addresses. Its pages are mapped when needed, and unmapped with `empty`."""

    def __init__(self, settings: Settings, oldest_first: bool, ranks: Mapping[int, int]) -> None:
        super().__init__(settings, oldest_first, ranks)
        # The start of each unmapped range to its end. The last one of a pool runs to the end of its addresses.
        self._holes: dict[int, int] = {}
        self._bases: dict[int, int] = {}
        self._large_split_bytes = BLOCK_UNIT
        self._never_split_bytes = 2**SPACE_BITS

    def copy(self) -> "Cache":
        other = super().copy()
        assert isinstance(other, ExpandableCache)
        other._holes = self._holes.copy()
        other._bases = self._bases.copy()
        return other

    def _page_bytes(self, pool: int) -> int:
        return SMALL_SEGMENT if pool & 1 else self.settings.large_segment_bytes

    def _reach(self, block: int) -> int:
        """A free block's size, with the unmapped range that it could grow into."""
        address = block & _ADDRESS_MASK
        end = address + (block >> _SIZE_SHIFT)
        return self._holes.get(end, end) - address

    def _best_fit(self, blocks: list[int], size: int) -> int | None:
        index = bisect_left(blocks, size << _SIZE_SHIFT)
        if index == len(blocks):
            return None
        # A block that can grow is passed over for a somewhat larger one that cannot.
        if (blocks[index] & _ADDRESS_MASK) + (blocks[index] >> _SIZE_SHIFT) in self._holes:
            while index + 1 < len(blocks) and self._reach(blocks[index + 1]) < self._reach(blocks[index]):
                index += 1
        found = blocks[index] >> _SIZE_SHIFT
        if found >= self.settings.max_split_bytes and self._wastes(found, size):
            return None
        return index

    def _lowest_room(self, size: int, pool: int) -> int:
        """The lowest address from which free blocks and unmapped ranges together are large enough."""
        if pool not in self._bases:
            base = self._bases[pool] = self._new_base()
            self._holes[base] = base + 2**SPACE_BITS - 1
        rank = self._bases[pool] >> SPACE_BITS
        for hole in sorted(hole for hole in self._holes if hole >> SPACE_BITS == rank):
            start = end = self._free_start_of.get(hole, hole)
            while end - start < size and (end in self._holes or end in self._free_size_at):
                end = self._holes.get(end) or end + self._free_size_at[end]
            if end - start >= size:
                return start
        raise ReplayError("Nothing is forecast for this run, because it uses up the addresses of an expandable pool.")

    def _grow(self, allocation: int, size: int, pool: int) -> int:
        address = self._lowest_room(size, pool)
        while (mapped := self._free_size_at.get(address, 0)) < size:
            hole = address + mapped
            hole_end = self._holes.pop(hole)
            nbytes = min(round_up(size - mapped, self._page_bytes(pool)), hole_end - hole)
            if hole + nbytes < hole_end:
                self._holes[hole + nbytes] = hole_end
            self.reserved += nbytes
            self._list(hole, nbytes, pool)
        return address

    def _release_oversize(self, size: int, pool: int) -> bool:
        return False

    def _release_unused(self) -> None:
        # Ordinary segments are left where the setting was turned on after the first allocation.
        super()._release_unused()
        hole_ending_at = {end: start for start, end in self._holes.items()}
        for pool, base in list(self._bases.items()):
            page, blocks = self._page_bytes(pool), self._free[pool]
            for block in blocks[bisect_left(blocks, page << _SIZE_SHIFT) :]:
                start = block & _ADDRESS_MASK
                end = start + (block >> _SIZE_SHIFT)
                first, last = base + round_up(start - base, page), end - (end - base) % page
                if first >= last or start >> SPACE_BITS != base >> SPACE_BITS:
                    continue
                self._unlist(start, pool)
                for low, high in ((start, first), (last, end)):
                    if low < high:
                        self._list(low, high - low, pool)
                self.reserved -= last - first
                first, last = hole_ending_at.pop(first, first), self._holes.pop(last, last)
                self._holes[first] = last
                hole_ending_at[last] = first
            if self._holes.get(base) == base + 2**SPACE_BITS - 1:
                # torch gives up the addresses of a pool that has nothing mapped, and takes others later.
                del self._holes[base], self._bases[pool]
