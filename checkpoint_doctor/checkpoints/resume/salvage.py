"""Restoring the whole sections of a checkpoint that is cut. Whatever is asked for and not whole refuses the call."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...base.errors import TruncatedError
from ...base.text import listing
from ..formats.reader import damage_error
from ..formats.readers.distributed_folder import ranks_with_metadata
from ..formats.salvage import holds_all, is_whole
from ..index import Index, Section
from ..live.targets import Target
from ..tree import storages
from .job import Job


@contextmanager
def salvaging(index: Index, targets: list[Target]) -> Iterator[None]:
    """Around the planning of a resume, so that a refusal names the damage."""
    if not index.damage:
        yield
        return
    # Each rank's own state is found through the header, or through that rank's metadata.
    if not targets or not holds_all(index, index.header) or ranks_with_metadata(index):
        raise damage_error(index)
    try:
        yield
    except TruncatedError:
        raise damage_error(index) from None


def require_whole(index: Index, section: Section | None) -> None:
    """A section that is not there may have been in a part that is lost."""
    if index.damage and not (section and is_whole(index, section) and holds_all(index, section.state)):
        raise TruncatedError("a part that is asked for is lost")


def report_salvage(job: Job, taken: list[Section], lost_extras: list[str], continues_run: bool) -> None:
    """A run goes on only where the damage is seen to lie in weights or optimizer state that nobody asked for."""
    index = job.index
    if not index.damage:
        return
    lost = [section for section in index.with_role("model", "ema", "optimizer") if not is_whole(index, section)]
    if continues_run and (lost_extras or not lost or index.incomplete):
        raise TruncatedError("a part that the run needs may be lost")
    text = f"{index.path} is damaged ({index.damage[0].message}), but has all of {listing(job.result.restored)}."
    if names := [*(section.key for section in lost), *lost_extras]:
        text += f" It has lost {listing(map(repr, names))}."
    if any(storage.crc32 is None for storage in storages([section.state for section in taken])):
        text += " It has no checksums to check the restored data against."
    job.warn(text)
