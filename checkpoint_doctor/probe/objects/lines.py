"""The lines of the user's code that allocated a storage, or that add to a holder."""

import contextlib
import linecache
import re
import sys
from collections import Counter
from collections.abc import Iterable

from ...recording.places import first_users, frames, is_users, label
from ..memory.cpu_meter import Allocation
from .search import Slot

# Looking a stack's lines up is slow, and the largest allocations settle the matter.
_MOST_ALLOCATIONS = 50


def allocated_at(allocations: Iterable[Allocation]) -> str | None:
    """The line that made most of these bytes."""
    sizes: Counter[tuple[str, int]] = Counter()
    for allocation in sorted(allocations, key=lambda allocation: -allocation.nbytes)[:_MOST_ALLOCATIONS]:
        if place := first_users((frame.filename, frame.line) for frame in allocation.stack):
            sizes[place] += allocation.nbytes
    return label(*sizes.most_common(1)[0][0]) if sizes else None


def stored_at(holder: Slot) -> str | None:
    """The line that adds to the holder, where the user's source has exactly one that could."""
    # A cache around a function fills itself.
    if callable(holder.value):
        return None
    name = re.escape(str(holder.key).rpartition(".")[2])
    adds = re.compile(
        rf"^[^#]*\b{name}\b\s*(\+=|(\[.*\])?\.(append|appendleft|extend|insert|add|update|put)\(|\[.*\]\s*\+?=[^=]|=[^=].*\b{name}\b(?!\.\w+\s*$))"
    )
    files = {frame.f_code.co_filename for frame in frames()}
    with contextlib.suppress(AttributeError, KeyError):
        files.add(sys.modules[type(holder.parent.value).__module__].__file__ or "")  # type: ignore[union-attr]
    found = [
        label(file, number)
        for file in filter(is_users, files)
        for number, line in enumerate(linecache.getlines(file), 1)
        if adds.match(line)
    ]
    return found[0] if len(found) == 1 else None
