"""Compares one rank of the fresh run with the same rank of the resumed one."""

import functools
from dataclasses import dataclass, field

from ...recording import state_events as events
from ...recording.reader import Process, Recording
from ...recording.state_events import Save, Stretch, WorkerDraws
from .. import step_diff
from ..step_diff import Difference, compare_steps, first_real
from ..training_state import State, TrackedRun, differs_in, first_steps, last_shared_states, track, tracked_ranks
from .causes import CauseFinder
from .idle import is_used, stale_modules
from .state import Mismatch, StateDiff, diff_states
from .suspects import was_carried, worth_a_trial

# With only these, the state is whole, though the run is not the same.
WHOLE_KINDS = ("rng", "data")
_NAMED_ROLES = (events.MODULE, events.OPTIMIZER, events.SCHEDULER, events.SCALER, events.GENERATOR, events.DATA)


@dataclass
class Unresolved:
    mismatch: Mismatch
    # What a value far from both runs' changed, if a trial showed anything.
    effect: str | None = None
    # Whether it is one of the many that differ where the runs diverge, which the trials did not get to.
    is_untried: bool = False


@dataclass
class RankCheck:
    rank: int
    fresh: TrackedRun
    resumed: TrackedRun
    saves: list[Save]
    # The generators that the workers of the fresh run's loaders draw from.
    drawn_in_workers: list[str] = field(default_factory=list)
    # The suspects that trials have shown to matter, each with the kind of its effect.
    confirmed: list[Mismatch] = field(default_factory=list)
    # The values that differ, and that were neither confirmed nor shown harmless.
    unresolved: list[Unresolved] = field(default_factory=list)
    # True once a trial has shown that the generators which differ change nothing.
    generators_are_idle: bool = False
    # Where the hash seed matters: the resumed run with another seed. `resumed` then had the fresh run's.
    reordered: TrackedRun | None = None

    @functools.cached_property
    def state_diff(self) -> StateDiff:
        diff = diff_states(self.fresh, self.resumed)
        diff.lost += [item for item in stale_modules(self.fresh, self.resumed) if is_used(item, self.resumed)]
        return diff

    @functools.cached_property
    def differences(self) -> list[Difference]:
        return compare_steps(self.fresh, self.resumed)

    @property
    def divergence(self) -> Difference | None:
        """The first difference that is more than rounding."""
        return first_real(self.differences)

    @functools.cached_property
    def finder(self) -> CauseFinder:
        return CauseFinder(self.fresh, self.resumed, self.saves)

    @property
    def generators(self) -> list[Mismatch]:
        """One that differs matters only once it has changed a result."""
        if self.generators_are_idle:
            return []
        results = (step_diff.INPUTS, step_diff.LOSS, step_diff.GRADIENTS)
        changed = any(item.what in results and not item.is_rounding for item in self.differences)
        batch_differs = any(item.in_batch for item in self.differences)
        found = self.state_diff.generators if changed else []
        loose_state = [item for item in self.confirmed if item.kind not in WHOLE_KINDS]
        if loose_state:
            # A lost counter or flag decides what is drawn, so one that was restored has only followed it.
            found = [item for item in found if not self.finder.restored_at(item.pairs[0])]
        if self.state_diff.positions if batch_differs else self.state_diff.lost or loose_state:
            # That explains the change. A loader draws a seed that it may never use, so only every step's draws count.
            return [item for item in found if self.fresh.changes_every_step(item.pairs[0].key)]
        return found

    @property
    def suspects(self) -> list[Mismatch]:
        if not self.divergence:
            return [item for item in self.lasting if self.differences and was_carried(item, self.fresh)]
        return worth_a_trial(self.state_diff.suspects, self.fresh, self.differences, bool(self.generators))

    @property
    def last_states(self) -> tuple[State, State]:
        return last_shared_states(self.fresh, self.resumed)

    @property
    def lasting(self) -> list[Mismatch]:
        """The suspects that still differ after the last step, in the user's own objects and variables."""
        suspects = (item for item in self.state_diff.suspects if item.pairs[0].fresh.holder.is_users)
        return [item for item in suspects if differs_in(item.pairs[0].key, *self.last_states)]


def pair_ranks(fresh: Recording, resumed: Recording) -> list[RankCheck]:
    fresh_ranks, resumed_ranks = tracked_ranks(fresh), tracked_ranks(resumed)
    saves = [save for process in fresh_ranks.values() for save in process.all(Save)]
    drawn = list(dict.fromkeys(name for item in fresh.all(WorkerDraws) for name in item.generators))
    checks = []
    for rank, process in sorted(fresh_ranks.items()):
        if (stretch := process.last(Stretch)) and rank in resumed_ranks:
            fresh_run = track(process, stretch)
            checks.append(RankCheck(rank, fresh_run, resumed_stretch(resumed_ranks[rank], fresh_run), saves, drawn))
    return checks


def resumed_stretch(process: Process, fresh: TrackedRun) -> TrackedRun:
    return TrackedRun(process, first_steps(process), fresh.reference)


def compared_names(fresh: State, resumed: State) -> list[str]:
    # A loss or a transform is a module too, with nothing to train.
    entries = (entry for key, entry in fresh.items() if key in resumed)
    holders = (entry.holder for entry in entries if not (entry.holder.role == events.MODULE and entry.value.incidental))
    named = {holder.name: _NAMED_ROLES.index(holder.role) for holder in holders if holder.role in _NAMED_ROLES}
    return sorted(named, key=named.__getitem__)
