"""A ledger's entries and a run's loads, in words."""

from ...base.text import counted, format_size
from ...recording.events import Load
from ...recording.memory_events import (
    ACTIVATIONS,
    CHECKPOINT,
    GRADIENTS,
    OPTIMIZER_STATE,
    PARAMETERS,
    TEMPORARIES,
    Entry,
    LoadOrigin,
)
from ...recording.reader import Process

_NAMES = {
    PARAMETERS: "parameters",
    GRADIENTS: "gradients",
    OPTIMIZER_STATE: "optimizer state",
    CHECKPOINT: "the checkpoint",
    ACTIVATIONS: "activations",
    TEMPORARIES: "temporaries",
}


def load_numbered(process: Process, number: int | None) -> Load | None:
    return next((load for load in process.all(Load) if load.number == number), None)


def where_loaded(process: Process, load: Load) -> str:
    """Such as "at train.py:12 (by lightning)". Where one line makes several loads, its callers tell them apart."""
    origins = {origin.load: origin for origin in process.all(LoadOrigin)}
    own = origins.get(load.number)
    details = []
    others = [origins.get(other.number) for other in process.all(Load) if other.location == load.location]
    for depth, caller in enumerate(own.callers if own else ()):
        if any(other is None or other.callers[depth : depth + 1] != [caller] for other in others):
            details.append(f"called from {caller}")
            break
    if load.via:
        details.append(f"by {load.via}" + (f", in {own.library[0]}" if own and own.library else ""))
    return f"at {load.location or 'an unknown line'}" + (f" ({', '.join(details)})" if details else "")


def location_of(entry: Entry, process: Process) -> str | None:
    load = load_numbered(process, entry.load)
    return load.location if load else entry.location


def where_made(entry: Entry, process: Process) -> str:
    """Empty, or with a space before it."""
    if load := load_numbered(process, entry.load):
        return f" loaded {where_loaded(process, load)}"
    if not entry.location:
        return ""
    return f" made at {entry.location}" + (f" (in {entry.library[0]})" if entry.library else "")


def describe(entry: Entry, process: Process) -> str:
    """Such as "tensors made at train.py:30, held by the global `cache`"."""
    made = where_made(entry, process)
    text = _NAMES.get(entry.category, "tensors") + made
    if entry.description:
        text += f"{',' if made else ''} held by {entry.description}"
    if entry.optimizer_states > 1:
        text += f", with {counted(entry.optimizer_states, 'optimizer state')} in it"
    return text


def itemise(entries: list[Entry], process: Process, most: int = 3) -> str:
    """The largest few, each with its size. One that is small beside the largest is left out."""
    ranked = sorted(entries, key=lambda entry: -entry.bytes)[:most]
    shown = [entry for entry in ranked if 20 * entry.bytes >= ranked[0].bytes > 0]
    return "; ".join(f"{format_size(entry.bytes)} of {describe(entry, process)}" for entry in shown)
