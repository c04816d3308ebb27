"""A run under `watch --fingerprint`. For diff, it records the first steps, and those after each of the first saves."""

from ...recording.plan import FIRST_STEPS
from .. import budgets
from ..recorder.observer import Target
from ..recorder.recorder import Recorder
from .tracker import StateTracker


class WatchedTracker(StateTracker):
    for_watch = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, FIRST_STEPS)

    @property
    def awaits_save(self) -> bool:
        return self.clock.updates > 0 and self._saves < budgets.FINGERPRINTED_SAVES

    def state_loaded(self, target: Target, state: object) -> None:
        if self._stretches <= 1 and self._is_resume(target) and (self.stretch is None or self._is_following):
            self._start_again()

    def _pass_begins(self) -> None:
        save = self._take_save()
        if save is None and self.stretch is not None:
            self._continue_stretch()
            return
        self._open_stretch(after_save=save is not None)
        if save:
            self._write_save(save, self._stretches)
        self._stretch_begins()
