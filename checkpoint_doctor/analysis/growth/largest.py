"""One variable that is most of the peak."""

from collections.abc import Iterator
from typing import NamedTuple

from ...base.findings import Finding, finding
from ...base.results import Rank
from ...base.text import MIB, capitalised, format_size
from ...recording.events import Census, Holding
from ...recording.reader import Process
from ..processes import is_on_gpu, training_peak

_LEAST_BYTES = 16 * MIB


class Largest(NamedTuple):
    description: str
    holding: Holding
    share: float


def largest_holder(process: Process, least_share: float = 1 / 2) -> Largest | None:
    """The variable that held the most at any census, if that is this share of the training peak."""
    rows = [row for census in process.all(Census) for row in census.holders.items()]
    if not rows or not (peak := training_peak(process)):
        return None
    description, holding = max(rows, key=lambda row: row[1].bytes)
    if holding.bytes < max(_LEAST_BYTES, least_share * peak):
        return None
    return Largest(description, holding, min(1, holding.bytes / peak))


def most_of_the_peak(process: Process, rank: Rank) -> Iterator[Finding]:
    """One that grew has a finding already."""
    largest = largest_holder(process)
    if largest is None or rank.growth.keys() & {largest.holding.name, largest.holding.grows_in}:
        return
    move = "keep it on the host and move a batch at a time" if is_on_gpu(process) else "map it from a file"
    yield finding(
        "bounded-growth",
        f"{capitalised(largest.description)} holds {format_size(largest.holding.bytes)}, which is "
        f"{largest.share:.0%} of the peak. It does not grow.",
        f"This is no leak. If memory is short, make it smaller, or {move}.",
        largest.holding.bytes,
        largest.holding.made_at,
        largest.holding.name,
    )
