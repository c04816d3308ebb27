"""Measures the script's saves, with the copies that it makes for them."""

from collections.abc import Callable

from ...base.text import MIB
from ...recording.events import Event
from ...recording.memory_events import SAVE, SavePeak
from ...recording.places import here
from ..objects.storages import known_storages
from ..recorder.phases import EVALUATION, Phases
from ..recorder.sampling import Sampling
from ..tensors import bytes_on, storages_in
from .allocation_sites import allocated_at

# On the CPU, this many are measured even in a step that is not. Each takes a search.
_ALWAYS_MEASURED = 3


class Saves:
    def __init__(self, write: Callable[[Event], None], phases: Phases, sampling: Sampling) -> None:
        self.write, self.phases, self.sampling = write, phases, sampling
        self._count = self._highest = 0
        self._is_saving = False

    def begin(self, state: object, step: int) -> Callable[[], None] | None:
        """Gives what to call once `state` is written. None for a save that is not measured."""
        phases, given = self.phases, storages_in(state)
        if not step or self._is_saving or bytes_on(given.values(), phases.device) < MIB:
            return None
        self._count, self._is_saving = self._count + 1, True
        if self._count <= _ALWAYS_MEASURED:
            self.sampling.meter_from_here()
        if phases.counts_storages:
            phases.counter.add_storages(given.values())
        known = known_storages(phases.training, phases.files.all)
        unknown = list(known.unclaimed(given).values())
        unknown_bytes, interrupted = bytes_on(unknown, phases.device), phases.current
        # After an evaluation they may be an EMA's, and a peak that has passed is then the evaluation's own.
        phases.switch(SAVE, made_for_it=min(unknown_bytes, MIB) if interrupted == EVALUATION else unknown_bytes)
        before = phases.last.allocated or 0
        peak_before = phases.peaks.get(SAVE, 0)
        added = max(before, peak_before) - bytes_on(known.storages.values(), phases.device) - phases.standing
        copied = max(0, min(unknown_bytes, added))
        allocations = phases.counter.allocations_of(unknown) if copied else []

        def end() -> None:
            # The copies are still alive, so the phase then lasts until the next one begins.
            phases.switch(SAVE if copied >= MIB else interrupted)
            self._is_saving = False
            inside = phases.last.peak_allocated or 0
            if (peak := max(inside, peak_before)) > self._highest:
                self._highest = peak
                event = SavePeak(
                    step=step,
                    location=here().location,
                    peak_allocated_bytes=peak,
                    copied_bytes=copied + inside - before,
                    made_at=allocated_at(allocations),
                )
                self.write(event)

        return end
