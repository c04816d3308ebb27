"""Choosing one step at which all ranks save, or stop, when only one of them has seen the clock or the signal.

No rank waits for another after a step. They share one value in the store, which each swaps atomically. The first rank
to finish a step settles what happens there, so one that is behind can only ask for the step after that. Where no
further step will end, they vote on saving the last one.
"""

import time
from dataclasses import astuple, dataclass, replace

import torch.distributed as dist

from ...base.errors import CheckpointError
from ..live.ranks import RankGroup

_KEY = "plan"
_VOTE_SECONDS = 10


@dataclass(frozen=True)
class Plan:
    # The latest step that any rank has finished.
    reached: int = 0
    save_at: int = 0
    # The signal that makes that save the last, or 0.
    stop_signal: int = 0


class SharedPlan:
    def __init__(self, ranks: RankGroup) -> None:
        self._store = ranks.own_store() if ranks.together else None
        self._steps = 0
        self._last_seen = ""
        self._ranks = ranks
        self._votes = 0

    @property
    def is_shared(self) -> bool:
        return self._store is not None

    def open_vote(self) -> int:
        """The signal for which another rank asks to save the last finished step, or 0."""
        try:
            key = f"{self._undecided()}/signal"
            return int(self._store.get(key)) if self._store is not None and self._store.check([key]) else 0
        except RuntimeError:
            return 0

    def vote(self, proposal: str | None, stop_signal: int) -> bool:
        """Whether all ranks make this proposal within a few seconds. Each that asks gets the same answer."""
        store = self._store
        assert store is not None
        try:
            vote = self._undecided()
            store.set(f"{vote}/signal", str(stop_signal))
            outcome = "no"
            if proposal and store.compare_set(f"{vote}/proposal", "", proposal).decode() == proposal:
                if store.add(f"{vote}/ayes", 1) == self._ranks.world_size:
                    outcome = "yes"
                else:
                    deadline = time.monotonic() + _VOTE_SECONDS
                    while not store.check([f"{vote}/outcome"]) and time.monotonic() < deadline:
                        time.sleep(0.02)
            return store.compare_set(f"{vote}/outcome", "", outcome) == b"yes"
        except RuntimeError:
            # The rank that hosts the store has gone.
            return False

    def _undecided(self) -> str:
        while self._store is not None and self._store.check([f"vote {self._votes}/outcome"]):
            self._votes += 1
        return f"vote {self._votes}"

    def after_step(self, wants_save: bool, stop_signal: int) -> tuple[bool, int]:
        """Whether all ranks save now, and the signal on which they then stop, or 0."""
        if self._store is None:
            return wants_save or bool(stop_signal), stop_signal
        self._steps += 1
        while True:
            plan = self._with_wishes(Plan(*map(int, self._last_seen.split())), wants_save, stop_signal)
            proposed = " ".join(map(str, astuple(plan)))
            try:
                self._last_seen = self._store.compare_set(_KEY, self._last_seen, proposed).decode()
            except dist.DistError as error:
                raise CheckpointError(f"This rank lost its connection to the other ranks: {error}") from error
            if self._last_seen == proposed:
                is_now = plan.save_at == self._steps
                return is_now, plan.stop_signal if is_now else 0

    def _with_wishes(self, plan: Plan, wants_save: bool, stop_signal: int) -> Plan:
        first_open_step = max(self._steps, plan.reached + 1)
        # A planned save stays until every rank has been there, which the save itself sees to.
        if (wants_save or stop_signal) and plan.save_at < self._steps:
            plan = replace(plan, save_at=first_open_step, stop_signal=stop_signal)
        elif stop_signal and not plan.stop_signal and plan.save_at >= first_open_step:
            plan = replace(plan, stop_signal=stop_signal)
        return replace(plan, reached=max(plan.reached, self._steps))
