"""Runs a user's command again with each fix, and checks that it still trains as it did."""

from collections.abc import Callable
from dataclasses import dataclass

from ..analysis.comparability import outcome
from ..analysis.processes import is_on_gpu, training_processes
from ..analysis.step_diff import LOSS_NOISE, loss_gap
from ..fixes.fix import Fix
from ..launch.recorded import Run

# Losses may differ by this many times what two unchanged runs differ by.
_NOISE_FACTOR = 10
# GPU kernels add in any order, and two runs can agree to the last bit by chance.
_LEAST_GPU_NOISE = 1e-6


@dataclass
class Rerun:
    run: Run
    status: str
    reason: str | None
    # True for the very same losses. None where they are within the noise, or there are none to compare.
    same_losses: bool | None = None


class Reruns:
    def __init__(self, original: Run, start: Callable[[Fix | None], Run], steps: int, limit: int | None) -> None:
        """`start` runs the command once more, with a fix or with none."""
        self._original, self._start, self._steps, self._limit = original, start, steps, limit
        self._allowance: float | None = None

    def with_fix(self, fix: Fix) -> Rerun:
        run = self._start(fix)
        rerun = Rerun(run, *outcome(run.recording, run.failure, self._steps, self._limit))
        gap = loss_gap(self._original.recording, run.recording) if rerun.status == "ok" else None
        if gap == 0:
            rerun.same_losses = True
        elif gap and not (fix.changes_rounding and gap <= LOSS_NOISE) and gap > self._allowed_gap():
            rerun.same_losses = False
            rerun.status, rerun.reason = "failed", f"it changed the losses, by up to {gap:.2g} of their value"
        return rerun

    def _allowed_gap(self) -> float:
        """Finding it costs one more run, so that waits until some losses differ."""
        if self._allowance is None:
            noise = loss_gap(self._original.recording, self._start(None).recording) or 0
            if any(map(is_on_gpu, training_processes(self._original.recording))):
                noise = max(noise, _LEAST_GPU_NOISE)
            self._allowance = _NOISE_FACTOR * noise
        return self._allowance

    @property
    def notes(self) -> list[str]:
        if not self._allowance:
            return []
        return [
            f"The losses do not repeat exactly, so fixes were checked only to {self._allowance:.0e} of their value."
        ]
