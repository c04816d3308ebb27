"""Files that have no descriptor, where each read is a request: those at a URL, and a caller's open file.

What costs is the number of requests. So small reads are served from pages that are kept, and a reader that knows
what it will read next says so, and gets it in a few large or parallel requests.
"""

import bisect
import itertools
import threading
from collections.abc import Iterable

from ...base.memory import CHUNK_BYTES
from ...base.text import MIB
from ..index import Source
from ..threads import in_parallel
from .paths import is_remote

# Where some bytes start, and where they end.
Range = tuple[int, int]

# s3fs keeps ten connections.
PARALLEL_REQUESTS = 8
_PAGE_BYTES = 4096
_KEPT_PAGES = 32 * MIB // _PAGE_BYTES
_MOST_PAGES_AHEAD = 256
_SMALL_READ_BYTES = 2**17
# Fetching this much that nobody wants is quicker than another request.
_GAP_BYTES = 2**14


def threads_for(path: str) -> int:
    """For work on each file of a folder, which at a URL is mostly waiting."""
    return PARALLEL_REQUESTS if is_remote(path) else 1


def joined_ranges(ranges: Iterable[Range], gap_bytes: int = _GAP_BYTES, most_bytes: float = CHUNK_BYTES) -> list[Range]:
    """In order, with neighbours made into one."""
    runs: list[Range] = []
    for start, end in sorted(ranges):
        if runs and start - runs[-1][1] <= gap_bytes and end - runs[-1][0] <= most_bytes:
            runs[-1] = runs[-1][0], max(runs[-1][1], end)
        else:
            runs.append((start, end))
    return runs


class FetchedSource(Source):
    # How many requests are worth making at once.
    threads = 1

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        self._pages: dict[int, bytes] = {}
        self._expected_pages: list[int] = []
        self._pages_ahead = 0
        self._lock = threading.Lock()

    def fetch(self, start: int, end: int) -> bytes:
        """One request, for bytes that the file has. Several threads may call it."""
        raise NotImplementedError

    def check_unchanged(self, fetched_bytes: int) -> None:
        """Called when a reader is done, with how much it fetched. Raises DamagedError if the file was replaced."""

    def expect(self, start: int, end: int) -> None:
        """Note a small read that may come. The more of them do come, the more of the rest are fetched ahead."""
        self._expected_pages.extend(_pages_of(start, min(end, self.size)))

    def read_small(self, start: int, end: int) -> tuple[bytes, int]:
        """The bytes, and how many had to be fetched for them."""
        wanted = _pages_of(start, end)
        fetched_bytes = 0
        with self._lock:
            if len(self._pages) > _KEPT_PAGES:
                self._pages.clear()
            if missing := [page for page in wanted if page not in self._pages]:
                fetched_bytes = self._fetch_pages(missing + self._expected_after(missing[0]))
            data = b"".join(self._pages[page] for page in wanted)
        skipped = start % _PAGE_BYTES
        return data[skipped : skipped + end - start], fetched_bytes

    def _expected_after(self, page: int) -> list[int]:
        expected = self._expected_pages
        expected.sort()
        at = bisect.bisect_left(expected, page)
        if expected[at : at + 1] != [page]:
            return []
        count, self._pages_ahead = self._pages_ahead, min(_MOST_PAGES_AHEAD, 2 * self._pages_ahead + 1)
        following = (later for later in expected[at + 1 :] if later not in self._pages)
        return list(itertools.islice(following, count))

    def _fetch_pages(self, pages: list[int]) -> int:
        runs = joined_ranges((page * _PAGE_BYTES, min(self.size, (page + 1) * _PAGE_BYTES)) for page in pages)
        fetched = in_parallel(lambda run: self.fetch(*run), runs, self.threads)
        for (start, _), data in zip(runs, fetched, strict=True):
            for at in range(0, len(data), _PAGE_BYTES):
                self._pages[(start + at) // _PAGE_BYTES] = data[at : at + _PAGE_BYTES]
        return sum(map(len, fetched))


def _pages_of(start: int, end: int) -> range:
    return range(start // _PAGE_BYTES, (end + _PAGE_BYTES - 1) // _PAGE_BYTES)


class FetchedFile:
    """What `file_bytes.opened` gives for such a source. It belongs to one thread, and holds one chunk at most."""

    def __init__(self, source: FetchedSource) -> None:
        self.source = source
        self.fetched_bytes = 0
        self._planned: list[Range] = []
        self._held_start, self._held = 0, b""

    def plan(self, ranges: Iterable[Range]) -> None:
        """Say what is about to be read, in the order of the file. Neighbours are then fetched together."""
        chunks = ((at, min(end, at + CHUNK_BYTES)) for start, end in ranges for at in range(start, end, CHUNK_BYTES))
        self._planned = joined_ranges(chunks)

    def read(self, start: int, nbytes: int) -> bytes | memoryview:
        """Up to `nbytes`: fewer where the file ends."""
        end = min(start + nbytes, self.source.size)
        if end <= start:
            return b""
        if not self._held_start <= start <= end <= self._held_start + len(self._held):
            run = self._planned_around(start, end)
            if run is None and end - start <= _SMALL_READ_BYTES:
                data, fetched_bytes = self.source.read_small(start, end)
                self.fetched_bytes += fetched_bytes
                return data
            self._hold(*run or (start, end))
        return memoryview(self._held)[start - self._held_start : end - self._held_start]

    def _planned_around(self, start: int, end: int) -> Range | None:
        at = bisect.bisect_right(self._planned, start, key=lambda run: run[0])
        if at and end <= self._planned[at - 1][1]:
            return self._planned[at - 1]
        return None

    def _hold(self, start: int, end: int) -> None:
        # The last chunk is let go before the next arrives.
        self._held = b""
        self._held_start, self._held = start, self.source.fetch(start, min(end, self.source.size))
        self.fetched_bytes += len(self._held)
