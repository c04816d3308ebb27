"""What a fresh start would have recorded, forecast from a resumed run: the same run without its load.

It keeps nothing of the checkpoint, and its optimizer has no state until the first update. All else is taken to be the
same, so what a script does only on resuming, other than to load, is in the forecast too.
"""

import os
from dataclasses import replace

from ...recording.events import Evaluation, Load, Setup, Startup, StateLoad, Step
from ...recording.memory_events import (
    CHECKPOINT,
    EVALUATION,
    FIRST_STEP,
    OPTIMIZER_STATE,
    PARAMETERS,
    STARTUP,
    TRAINING,
    Entry,
    Ledger,
    TrainingConfig,
)
from ...recording.plan import FIRST_STEPS
from ...recording.reader import Process
from ..need.replayed import Forecast, replayed_without_loads
from ..processes import checkpoint_loads, highest, noticeable_bytes, steps_done
from .subtraction import bytes_in, entries_of, ledger_of


def resume_loads(process: Process) -> list[Load]:
    """Those that a fresh start would not make. The others are of pretrained weights.

    The file that gave an optimizer its state is the checkpoint, and those beside it are its other parts. If it has the
    model too, what was read before it is no part. Where no file gave such state, every load counts.
    """
    loads = checkpoint_loads(process)
    anchor = next((load for load in loads if load.restores_optimizer or _gave(process, load, "optimizer")), None)
    if anchor is None or anchor.path is None:
        return loads
    is_whole = _gave(process, anchor, "model")
    return [
        load
        for load in loads
        if load.path == anchor.path
        or (
            os.path.dirname(load.path or "") == os.path.dirname(anchor.path)
            and not (is_whole and load.number < anchor.number)
        )
    ]


def _gave(process: Process, load: Load, target: str) -> bool:
    return any(use.target == target and load.number in use.loads for use in process.all(StateLoad))


def _is_left_over(entry: Entry, loads: list[Load]) -> bool:
    return entry.category == CHECKPOINT and not entry.is_adopted and any(entry.load == load.number for load in loads)


def left_over_at(process: Process) -> set[str | None]:
    """The lines of the loads of which training keeps something that a fresh start would not have."""
    entries, loads = entries_of(process, TRAINING), resume_loads(process)
    kept = [(load, sum(entry.bytes for entry in entries if _is_left_over(entry, [load]))) for load in loads]
    return {load.location for load, nbytes in kept if nbytes >= noticeable_bytes(process)}


def forecast_fresh(process: Process) -> Forecast | None:
    """None for a run that did not get through its first steps."""
    training = ledger_of(process, TRAINING)
    if training is None or steps_done(process) < FIRST_STEPS:
        return None
    loads = resume_loads(process)
    steps = process.all(Step)

    def is_left_over(entry: Entry) -> bool:
        return _is_left_over(entry, loads)

    def left_over(span: str) -> int:
        return sum(entry.bytes for entry in (ledger_of(process, span) or training).entries if is_left_over(entry))

    state = min(bytes_in(process, TRAINING, OPTIMIZER_STATE), _state_at_start(process))
    forecast = Forecast()
    for event in [*process.all(Setup), *process.all(TrainingConfig)]:
        forecast.add(event)
    for startup in process.all(Startup):
        early = bytes_in(process, STARTUP, OPTIMIZER_STATE) if state else 0
        peak = _less(startup.peak_allocated_bytes, left_over(STARTUP) + early)
        forecast.add(
            replace(
                startup, peak_allocated_bytes=peak, peak_reserved_bytes=None, allocated_bytes=None, reserved_bytes=None
            )
        )
    for step in steps:
        is_first = step.step == 1
        held, lacking = left_over(FIRST_STEP if is_first else TRAINING), state if is_first else 0
        phases = {name: peak - held - (0 if name == "optimizer" else lacking) for name, peak in step.phases.items()}
        forecast.add(
            replace(
                step,
                phases=phases,
                peak_allocated_bytes=highest(phases.values()),
                evaluation_peak_bytes=_less(step.evaluation_peak_bytes, left_over(EVALUATION) + lacking),
                peak_reserved_bytes=None,
                evaluation_reserved_bytes=None,
                host_bytes=None,
            )
        )
    for last in process.all(Evaluation):
        peak = _less(last.peak_allocated_bytes, left_over(EVALUATION))
        forecast.add(replace(last, peak_allocated_bytes=peak, peak_reserved_bytes=None))
    stateless = {STARTUP, FIRST_STEP} if state else set()
    if state and steps[0].evaluation_peak_bytes == highest(step.evaluation_peak_bytes for step in steps):
        stateless.add(EVALUATION)
    for ledger in process.all(Ledger):
        lacks = OPTIMIZER_STATE if ledger.span in stateless else None
        entries = [entry for entry in ledger.entries if not is_left_over(entry) and entry.category != lacks]
        forecast.add(replace(ledger, entries=entries))
    kept_bytes = sum(entry.bytes for entry in training.entries if is_left_over(entry) and entry.lasts)
    forecast.replay = replayed_without_loads(process, loads, kept_bytes)
    return forecast


def _state_at_start(process: Process) -> int:
    """The most that the optimizer can have had on the device before its first update. Under `run` it has none."""
    startup = process.last(Startup)
    is_restored = any(use.entries for use in process.all(StateLoad)) or process.setup.steps_done_before
    at_start = (startup.allocated_bytes or 0) if startup and is_restored else 0
    return max(0, at_start - bytes_in(process, TRAINING, PARAMETERS))


def _less(nbytes: int | None, part: int) -> int | None:
    return None if nbytes is None else max(0, nbytes - part)
