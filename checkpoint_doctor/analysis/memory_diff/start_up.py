"""What a run had at the peak of its start-up that training does not need."""

from ...base.text import format_size
from ...recording.memory_events import CHECKPOINT, OPTIMIZER_STATE, STARTUP, Entry, OptimizerLoad
from ...recording.reader import Process
from ..processes import noticeable_bytes
from .subtraction import entries_of
from .wording import itemise


def replaced_state(process: Process) -> OptimizerLoad | None:
    """The load that replaced the most state that an optimizer already had."""
    loads = [load for load in process.all(OptimizerLoad) if load.replaced_bytes]
    return max(loads, key=lambda load: load.replaced_bytes, default=None)


def state_twice(process: Process, load: OptimizerLoad) -> str:
    old = entries_of(process, STARTUP, OPTIMIZER_STATE)
    made = next((f", made at {entry.location}," for entry in old if entry.location and not entry.lasts), "")
    return (
        f"the optimizer's state existed twice during the load: {format_size(load.replaced_bytes)} of it{made} was "
        f"already there when load_state_dict at {load.location} brought the saved state"
    )


def gone_after_startup(process: Process) -> list[Entry]:
    """What was alive at start-up's peak, and is not any more."""
    return [entry for entry in entries_of(process, STARTUP) if not entry.lasts]


def state_beside_loaded(process: Process) -> list[Entry]:
    """Optimizer state that start-up made while a checkpoint's was alive. torch's optimizers adopt the loaded one."""
    if not any(entry.optimizer_states for entry in entries_of(process, STARTUP, CHECKPOINT)):
        return []
    made = [entry for entry in entries_of(process, STARTUP, OPTIMIZER_STATE) if entry.lasts and entry.load is None]
    return [entry for entry in made if entry.bytes > noticeable_bytes(process)]


def second_state(copies: list[Entry], process: Process) -> str:
    return f"the optimizer has state of its own beside the loaded one: {itemise(copies, process)}"
