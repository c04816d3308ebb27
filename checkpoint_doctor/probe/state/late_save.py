"""Follows a fresh run that copies its state after one step, and writes the copy after a later one."""

import dataclasses

import torch

from ...recording.places import rank_of_process
from .saves import PendingSave
from .shared_folder import SharedFolder
from .tracker import OpenStretch, StateTracker

# The only one that it records.
_STRETCH = 1


class LateSaveTracker(StateTracker):
    """The steps after the copy are followed, and the files are kept when they come."""

    _has_files = False

    @property
    def _folder(self) -> SharedFolder:
        assert self.shared is not None
        return self.shared

    @property
    def awaits_save(self) -> bool:
        return self._updates > 0 and not self._has_files

    def _follow_pass(self) -> None:
        assert self.check is not None
        if gap := self._take_save() if self.awaits_save else None:
            self._write_final_save(gap)
            self._folder.note_save(self._updates)
            if rank_of_process().world_size == 1:
                self._has_files = self._has_kept_files(self._folder)
        if self.stretch is None:
            if self._updates == self.check.copied_after:
                self._begin_stretch(None, tentative=True)
        elif self.stretch.is_over:
            self._stop_if_done(self.stretch)
        else:
            self._continue_stretch(self.stretch)

    def _write_final_save(self, gap: PendingSave) -> None:
        # The state and the inputs around the write say nothing of the copy.
        self._last_inputs = []
        self._write_save(dataclasses.replace(gap, holders=None), _STRETCH)

    def _is_confirmed(self, stretch: OpenStretch) -> bool:
        self._commit(stretch, self._folder)
        return True

    def _stop_if_done(self, stretch: OpenStretch) -> None:
        if self._has_files:
            super()._stop_if_done(stretch)

    def update(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        if self.awaits_save and rank_of_process().world_size > 1:
            self._await_gradients(optimizer)
            self._has_files = self._has_kept_files(self._folder)
        super().update(optimizer, skipped)
