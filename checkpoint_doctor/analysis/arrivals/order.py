"""Whether each parameter has its own optimizer state. The file gives that a position, and only its weights a name."""

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..values import is_telling
from . import outcomes
from .evidence import STATE, Evidence, Live
from .outcomes import Outcome, part_name
from .saved import TENSORS, Part, Saved

# Other formats sort their keys.
_KEEP_ORDER = ("torch.load", "pickle.load")


class _Parameter(NamedTuple):
    # That of its state in the saved optimizer.
    position: int
    live: Live
    saved: Saved


def order_outcome(evidence: Evidence, name: str, values: dict[str, Live], part: Part) -> Outcome | None:
    """None where parameters of one shape have their state in the order of the saved weights."""
    sizes = [int(live.value.digest) for path, live in values.items() if path.endswith("]['params']")]
    ends = list(itertools.accumulate(sizes))
    alike = collections.defaultdict(list)
    for item in sorted(_parameters(evidence, values, part), key=lambda item: item.position):
        alike[bisect.bisect(ends, item.position), str(item.live.value.shape), item.saved.part].append(item)
    in_file = {saved: at for at, saved in enumerate(saved for part in evidence.parts for saved in part.values)}
    pairs = [
        (a, b) for items in alike.values() for a, b in itertools.pairwise(items) if in_file[a.saved] > in_file[b.saved]
    ]
    if not pairs:
        return None
    moved = next((pair for pair in pairs if _has_moved(evidence, *pair)), None)
    first, second = moved or pairs[0]
    a, b, weights = f"`{first.live.name}`", f"`{second.live.name}`", part_name(first.saved.part)
    rule = "load_state_dict pairs state with parameters by position, and these have the same shape."
    if moved:
        message = f"{a} may have the optimizer state of {b}. It comes first in the model and in `{name}`, "
        message += f"but later in {weights}. {rule}"
        fix = "Give the optimizer its parameters in the order that they had in the run that saved."
        return Outcome(name, STATE, part, outcomes.CHANGED, message, fix, part.file.location, is_suspect=True)
    message = f"`{name}` has the saved state, but lists {a} before {b}, unlike {weights}. {rule}"
    fix = "Each has its own only if the run that saved listed them in this order too, which a set does not ensure."
    return Outcome(name, STATE, part, outcomes.NOT_COMPARED, message, fix, part.file.location)


def _parameters(evidence: Evidence, values: dict[str, Live], part: Part) -> Iterator[_Parameter]:
    """Those whose state and whose weights can both be told from all others."""
    weights = {live.name: live for live in evidence.trained if is_telling(live.value)}
    parts = {item for item in evidence.saved(TENSORS) if item.file.kind in _KEEP_ORDER}
    for path, state in values.items():
        owner = path.removeprefix(".state[").rpartition("][")[0]
        keys = [saved.words[-2] for saved in evidence.sources.get(state, ()) if saved.part is part]
        if owner in weights and is_telling(state.value) and len(keys) == 1 and keys[0].isdecimal():
            live = weights.pop(owner)
            if saved := next((saved for saved in evidence.sources[live] if saved.part in parts), None):
                yield _Parameter(int(keys[0]), live, saved)


def _has_moved(evidence: Evidence, first: _Parameter, second: _Parameter) -> bool:
    """Whether the model has them in the optimizer's order, and so in another than at the save."""
    a, b = first.live, second.live
    keys = [".".join(saved.words) for saved in first.saved.part.values]
    # An inventory goes through a model level by level. A script may have sorted the keys that it saved.
    is_comparable = a.holder is b.holder and len(a.words) == len(b.words) and keys != sorted(keys)
    return is_comparable and evidence.live.index(a) < evidence.live.index(b)
