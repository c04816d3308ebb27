"""Which steps get the costly detail: a census of the variables, and each phase split by category."""

import time

from ...base.text import MIB
from ...recording.events import Step
from ...recording.plan import FIRST_STEPS
from .. import budgets


class _Level:
    """Notices a rise whenever it starts. Each must be larger than the last, so a long leak brings few samples."""

    def __init__(self, least_bytes: int, least_share: float) -> None:
        self._least_bytes, self._least_share = least_bytes, least_share
        self.now = self._first = self._sampled = 0

    @property
    def has_risen(self) -> bool:
        least = max(self._least_bytes, self._least_share * self._first, (self._sampled - self._first) / 2)
        return bool(self._first) and self.now - self._sampled >= least

    def note_sample(self) -> None:
        self._first = self._first or self.now
        self._sampled = max(self._sampled, self.now)


class Schedule:
    """Samples thin out as a run goes on. On CUDA they pause while the counters show nothing new to explain."""

    def __init__(self, last_step: int | None) -> None:
        self.last_step = last_step
        self._step = self._last_change = self._last_census = self._last_split = 0
        self._on_cpu = True
        self._counters: object = None
        self._host = self._allocated = self._allocated_at_census = self._allocated_at_split = 0
        self._tensors, self._host_level = _Level(MIB, 0.005), _Level(32 * MIB, 0.02)
        self._rose_unmeasured = False
        self._spent = self._census_seconds = 0.0
        self._began = time.perf_counter()

    def note_step(self, step: Step, on_cpu: bool, was_split: bool) -> None:
        self._step, self._on_cpu, self._allocated = step.step, on_cpu, step.allocated_bytes or 0
        counters, host = [step.phases, step.allocated_bytes, step.peak_reserved_bytes], step.host_bytes
        self._tensors.now, self._host_level.now = self._allocated, host or 0
        self._rose_unmeasured = bool(step.unmeasured_rise_bytes)
        # Without counters, nothing shows that a run is steady.
        if on_cpu or not self._allocated or not host or counters != self._counters or host > self._host + MIB:
            self._last_change, self._counters, self._host = self._step, counters, host or 0
        if was_split:
            self._last_split, self._allocated_at_split = self._step, max(self._allocated_at_split, self._allocated)

    def note_census(self, seconds: float) -> None:
        self._last_census, self._census_seconds, self._spent = self._step, seconds, self._spent + seconds
        self._allocated_at_census = max(self._allocated_at_census, self._allocated)
        self._tensors.note_sample()
        self._host_level.note_sample()

    @property
    def has_doubled(self) -> bool:
        return self._step > 1 and _is_power_of(self._step, 2)

    @property
    def lists_heap(self) -> bool:
        """That finds the iterators of running loops, and takes longer than the rest of a census."""
        return self._last_change > budgets.ROUTINE_CENSUSES_UNTIL or self._step == self.last_step

    def wants_census(self, saw_growth: bool) -> bool:
        step = self._step
        if step in (1, self.last_step):
            return step == self.last_step
        has_changed = self._last_change > self._last_census
        # Two are needed to see a graph grow, which can leave every counter as it is.
        if self.has_doubled and (step <= budgets.ROUTINE_CENSUSES_UNTIL or saw_growth or has_changed):
            return True
        if self._tensors.has_risen or self._host_level.has_risen:
            return True
        # Once something grows, its shape over time is worth more than the time.
        rose = not self._on_cpu and self._allocated > self._allocated_at_census
        allowed = budgets.CENSUS_ALLOWANCE_SECONDS + budgets.CENSUS_TIME_SHARE * (time.perf_counter() - self._began)
        is_affordable = self._spent + self._census_seconds < allowed
        return step >= budgets.CENSUS_SPACING * self._last_census and (
            saw_growth or rose or (has_changed and is_affordable)
        )

    def splits_next_step(self, saw_growth: bool) -> bool:
        following = self._step + 1
        if following <= FIRST_STEPS or following == self.last_step:
            return True
        if self._on_cpu:
            follows_growth = saw_growth and following >= budgets.CENSUS_SPACING * self._last_census
            return _is_power_of(following, 2) or follows_growth or self._rose_unmeasured
        if self._allocated > self._allocated_at_split + MIB and following >= budgets.CENSUS_SPACING * self._last_split:
            return True
        return _is_power_of(following, 4) and (saw_growth or self._last_change > self._last_split)

    def can_afford_meter(self, operators: int) -> bool:
        """`operators` is how many the CPU's meter has seen since training began."""
        allowed = budgets.METER_ALLOWANCE_SECONDS + budgets.METER_TIME_SHARE * (time.perf_counter() - self._began)
        return operators * budgets.SECONDS_AN_OPERATOR < allowed


def _is_power_of(number: int, base: int) -> bool:
    while number > 1 and number % base == 0:
        number //= base
    return number == 1
