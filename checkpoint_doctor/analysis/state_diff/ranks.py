"""Compares one rank of the fresh run with the same rank of the resumed one."""

import functools
from dataclasses import dataclass, field

from ...recording import state_events as events
from ...recording.reader import Process, Recording
from ...recording.state_events import Save, Stretch
from . import steps
from .causes import Evidence
from .followed import Followed, first_steps, follow, followed_ranks
from .naming import State
from .state import Subtraction, Unlike, differs_in, subtract
from .steps import Difference, compare_steps, first_real
from .suspects import was_carried, worth_a_trial

# With only these, the state is whole, though the run is not the same.
WHOLE_KINDS = ("rng", "data")
_NAMED_ROLES = (events.MODULE, events.OPTIMIZER, events.SCHEDULER, events.SCALER, events.GENERATOR, events.DATA)


@dataclass
class Unsettled:
    unlike: Unlike
    # What a value far from both runs' changed, if a trial showed anything.
    effect: str | None = None
    # Whether it is one of the many that differ where the runs diverge, which the trials did not get to.
    is_untried: bool = False


@dataclass
class RankCheck:
    rank: int
    fresh: Followed
    resumed: Followed
    saves: list[Save]
    # The suspects that trials have shown to matter, each with the kind of its effect.
    convicted: list[Unlike] = field(default_factory=list)
    # The values that differ, and that were neither convicted nor shown harmless.
    unsettled: list[Unsettled] = field(default_factory=list)
    # True once a trial has shown that the generators which differ change nothing.
    generators_are_idle: bool = False
    # Where the hash seed matters: the resumed run with another seed. `resumed` then had the fresh run's.
    reordered: Followed | None = None

    @functools.cached_property
    def subtraction(self) -> Subtraction:
        return subtract(self.fresh, self.resumed)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        return compare_steps(self.fresh, self.resumed)

    @functools.cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.fresh, self.resumed, self.saves)

    @property
    def generators(self) -> list[Unlike]:
        """One that differs matters only once it has changed a result."""
        if self.generators_are_idle:
            return []
        results = (steps.INPUTS, steps.LOSS, steps.GRADIENTS)
        changed = any(item.what in results and not item.is_rounding for item in self.differences)
        batch_differs = any(item.in_batch for item in self.differences)
        found = self.subtraction.generators if changed else []
        loose_state = [item for item in self.convicted if item.kind not in WHOLE_KINDS]
        if loose_state:
            # A lost counter or flag decides what is drawn, so one that was restored has only followed it.
            found = [item for item in found if not self.evidence.restored_at(item.pairs[0])]
        if self.subtraction.positions if batch_differs else self.subtraction.lost or loose_state:
            # That explains the change. A loader draws a seed that it may never use, so only every step's draws count.
            return [item for item in found if self.fresh.changes_every_step(item.pairs[0].key)]
        return found

    @property
    def suspects(self) -> list[Unlike]:
        if not first_real(self.differences):
            return [item for item in self.lasting if self.differences and was_carried(item, self.fresh)]
        return worth_a_trial(self.subtraction.suspects, self.fresh, self.differences, bool(self.generators))

    @property
    def last_states(self) -> tuple[State, State]:
        """Of both runs, after the last step that they share."""
        last = max(self.fresh.after.keys() & self.resumed.after.keys(), default=0)
        return self.fresh.after.get(last, {}), self.resumed.after.get(last, {})

    @property
    def lasting(self) -> list[Unlike]:
        """The suspects that still differ after the last step, in the user's own objects and variables."""
        suspects = (item for item in self.subtraction.suspects if item.pairs[0].fresh.holder.is_users)
        return [item for item in suspects if differs_in(item.pairs[0].key, *self.last_states)]


def pair_ranks(fresh: Recording, resumed: Recording) -> list[RankCheck]:
    fresh_ranks, resumed_ranks = followed_ranks(fresh), followed_ranks(resumed)
    saves = [save for process in fresh_ranks.values() for save in process.all(Save)]
    checks = []
    for rank, process in sorted(fresh_ranks.items()):
        if (stretch := process.last(Stretch)) and rank in resumed_ranks:
            followed = follow(process, stretch)
            checks.append(RankCheck(rank, followed, resumed_stretch(resumed_ranks[rank], followed), saves))
    return checks


def resumed_stretch(process: Process, fresh: Followed) -> Followed:
    return Followed(process, first_steps(process), fresh.reference)


def compared_names(fresh: State, resumed: State) -> list[str]:
    # A loss or a transform is a module too, with nothing to train.
    entries = (entry for key, entry in fresh.items() if key in resumed)
    holders = (entry.holder for entry in entries if not (entry.holder.role == events.MODULE and entry.value.incidental))
    named = {holder.name: _NAMED_ROLES.index(holder.role) for holder in holders if holder.role in _NAMED_ROLES}
    return sorted(named, key=named.__getitem__)
