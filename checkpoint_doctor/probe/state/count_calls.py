"""Finds the line that gives a scheduler its count. It may run only once an epoch, long after the followed steps."""

import linecache
import re
import sys
from collections.abc import Iterator

from ...base.frames import frames
from ...recording.places import is_users, label
from ...recording.state_events import SCHEDULER, Holder
from ..objects.edges import attributes_of

# The object's name, and the arguments, of a call such as `schedulers[0].step(epoch + 1)`.
_CALL = re.compile(r"\b(\w+)(?:\[\w+\])?\.step\(\s*([^\s)#][^)#]*)")
_METRIC = re.compile(r"loss|metric|acc(?!um)|score", re.IGNORECASE)


def count_calls(holders: list[Holder]) -> dict[str, str]:
    """By the name of each scheduler whose count is 0, the location of such a call in the user's source."""
    names = {holder.name: _names_of(holder) for holder in holders}
    anew = [holder.name for holder in holders if _begins_anew(holder)]
    found: dict[str, str] = {}
    for receiver, arguments, location in _calls() if anew else ():
        # A loop over the schedulers, or a hook, has a name of its own for them.
        is_any = "epoch" in arguments and not any(receiver in own for own in names.values())
        for name in anew:
            if is_any or receiver in names[name]:
                found.setdefault(name, location)
    return found


def _begins_anew(holder: Holder) -> bool:
    """One that waits for a plateau is given a metric, and no count."""
    values = holder.values or {}
    count = values.get(".last_epoch") if holder.role == SCHEDULER and ".num_bad_epochs" not in values else None
    return count is not None and count.digest in ("0", "-1")


def _names_of(holder: Holder) -> set[str]:
    return {word for name in (holder.name, *holder.aliases) for word in re.findall(r"[A-Za-z_]\w*", name)[-1:]}


def _calls() -> Iterator[tuple[str, str, str]]:
    files = [frame.f_code.co_filename for frame in frames()]
    imported = (attributes_of(module).get("__file__") for module in list(sys.modules.values()))
    files += [file for file in imported if type(file) is str and file.endswith(".py")]
    for file in filter(is_users, dict.fromkeys(files)):
        text = "".join(linecache.getlines(file))
        for call in _CALL.finditer(text) if ".step(" in text else ():
            before = text[: call.start()]
            if "#" not in before.rpartition("\n")[2] and not _METRIC.search(call[2]):
                yield call[1], call[2], label(file, before.count("\n") + 1)
