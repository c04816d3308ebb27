"""Chooses how many steps are compared. Some faults act only later, so both runs go on while that is quick."""

import dataclasses

from ...analysis.state_diff.ranks import pair_ranks
from ...analysis.training_state import inventories, tracked_ranks
from ...base.results import REACHED_STEPS
from ...launch.recorded import Run
from ...recording import state_events as events
from ...recording.events import Ending
from ...recording.reader import Process
from ...recording.state_events import Inventory, Raised, Stretch, Update
from .failures import failure_of


def steps_to_resume(fresh: Run, steps: int, most_steps: int | None) -> int | None:
    """How far the resumed run may go, if that is further than `steps`."""
    if most_steps is None or failure_of(fresh):
        return None
    finished = min(map(_finished_steps, tracked_ranks(fresh.recording).values()), default=0)
    if finished < steps:
        return None
    # Where the fresh run came to its end, so may the resumed one.
    return min(finished, most_steps) if fresh.reached_steps else most_steps


def is_worth_more_steps(fresh: Run, resumed: Run, steps: int) -> bool:
    """Only where the first steps agree bit for bit. Rounding grows, and would hide what more steps could show."""
    # What a script does after training may need files that the fresh run wrote after its save.
    is_shorter = len(resumed.recording.all(Update)) < len(fresh.recording.all(Update))
    ended_early = resumed.ending.status is not None and is_shorter
    if failure_of(resumed) and not ended_early:
        return False
    checks = pair_ranks(first_steps_of(fresh, steps).recording, first_steps_of(resumed, steps).recording)
    went_on = all(_finished_steps(check.resumed.process) >= steps for check in checks)
    return went_on and not any(check.state_diff.lost or check.differences for check in checks)


def first_steps_of(run: Run, steps: int, keeps_all: bool = False) -> Run:
    """The run as if it had been stopped after these steps, if it got further. `keeps_all` keeps a run that ended."""
    ranks = tracked_ranks(run.recording).values()
    if not ranks or min(map(_finished_steps, ranks)) < steps or (keeps_all and run.ending.status is not None):
        return run
    recording = dataclasses.replace(run.recording, processes=[_cut(item, steps) for item in run.recording.processes])
    return dataclasses.replace(run, recording=recording, ending=Ending(status=None, stopped_because=REACHED_STEPS))


def _last_updates(process: Process) -> list[Update]:
    stretch = process.last(Stretch)
    return [item for item in process.all(Update) if stretch and item.stretch == stretch.number]


def _finished_steps(process: Process) -> int:
    """Those after which another pass began."""
    passes = inventories(process, process.last(Stretch), events.FORWARD)
    updates = _last_updates(process)[: max((item.updates for item in passes), default=0)]
    return max((item.step for item in updates), default=0)


def _cut(process: Process, steps: int) -> Process:
    updates = _last_updates(process)
    kept = next((number for number, item in enumerate(updates) if item.step > steps), len(updates))
    dropped = set(map(id, updates[kept:]))
    updates = [item for item in process.all(Update) if id(item) not in dropped]
    states = [item for item in process.all(Inventory) if item.updates <= kept and item.point != events.FAILURE]
    return Process({**process.events, Update: [*updates], Inventory: [*states], Raised: []})
