"""The address ranges that an allocator holds, followed through its segment events."""

from bisect import bisect_right

from .trace import SEGMENT_ALLOC, SEGMENT_MAP, Event


class Ranges:
    def __init__(self) -> None:
        # Segment events that do not overlap, in order of address.
        self.held: list[Event] = []

    def index_of(self, address: int) -> int | None:
        """Which of `held` contains the address."""
        index = self._after(address) - 1
        if index >= 0 and address < self.held[index].address + self.held[index].nbytes:
            return index
        return None

    def add(self, address: int, nbytes: int, stream: int, expandable: bool) -> None:
        index = self._after(address)
        self.held.insert(index, Event(SEGMENT_MAP if expandable else SEGMENT_ALLOC, address, nbytes, stream))
        self._join(index)
        self._join(index - 1)

    def remove(self, address: int, nbytes: int) -> None:
        """Takes out whatever is held of these bytes."""
        end = address + nbytes
        first, last = max(self._after(address) - 1, 0), self._after(end - 1)
        left = []
        for held in self.held[first:last]:
            below = held._replace(nbytes=min(held.nbytes, address - held.address))
            above = held._replace(address=end, nbytes=held.address + held.nbytes - end)
            left += [part for part in (below, above) if part.nbytes > 0]
        self.held[first:last] = left

    def _after(self, address: int) -> int:
        return bisect_right(self.held, address, key=lambda held: held.address)

    def _join(self, index: int) -> None:
        """Mapped pages that touch are one range. Separate segments stay separate, even where they touch."""
        if not 0 <= index < len(self.held) - 1:
            return
        low, high = self.held[index : index + 2]
        if low.kind == high.kind == SEGMENT_MAP and low.address + low.nbytes == high.address:
            self.held[index : index + 2] = [low._replace(nbytes=low.nbytes + high.nbytes)]
