"""Everything that was read from a checkpoint. The checks are pure functions of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...core.finding import Finding
from ...core.index import Index, Section
from ...formats.progress import RecordedProgress
from ...formats.salvage import is_whole
from ...formats.scalars import Scalars
from ...formats.underflow import Underflow
from ...formats.verify import Verification

REPAIR = "`ckpt-doctor repair SOURCE DESTINATION`"


@dataclass
class Evidence:
    index: Index
    scalars: Scalars = field(default_factory=Scalars)
    progress: RecordedProgress = field(default_factory=RecordedProgress)
    # These two come from the tensors' data, and are empty where it was not read.
    verification: Verification = field(default_factory=Verification)
    underflow: list[Underflow] = field(default_factory=list)

    @cached_property
    def broken(self) -> list[Section]:
        corrupt = self.verification.corrupt_storages
        return [section for section in self.index.sections if not is_whole(self.index, section, corrupt)]


Check = Callable[[Evidence], Iterator[Finding]]
