"""Gives each save the record of its step: at once as far as that is known, and again as the run goes on."""

import collections
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...base.host import rank_and_world_size
from ...checkpoints.live.generator_states import States
from ...checkpoints.live.loaders.following import Cursor
from ...checkpoints.live.loaders.script_epoch import script_epoch
from . import anchors
from .optimizer_states import is_same_sample, optimizer_state_in, sample_of
from .ranks import Exchange, Label, Packed
from .record import BATCH, EXIT, SAVE, UNSURE_EXIT, Record, pack
from .resume import Resume, mark_of_inputs
from .saves import Save, Saves
from .scalers import Scalers
from .timeline import Gap, Timeline

# A script that takes its optimizer's state dict in more steps than this, with no save, does so to read it.
_IDLE_COPIES = 3
_KEPT_COPIES = 32


class Recorder:
    def __init__(self, timeline: Timeline, scalers: Scalers, say: Callable[[str], None]) -> None:
        self._timeline, self._scalers, self._say = timeline, scalers, say
        self.resume: Resume | None = None
        # The gaps in which the script took an optimizer's state dict, each with a sample of that.
        self._copies: collections.deque[tuple[Gap, list[torch.Tensor]]] = collections.deque(maxlen=_KEPT_COPIES)
        self._idle_copies = 0
        # Whether anything was drawn between an earlier save and the fetch after it, for saves inside an epoch and not.
        self._draws_after_saves: dict[bool, bool] = {}
        self._measured: Gap | None = None
        self._earlier_error = getattr(sys, "last_value", None)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also in a fork, which must not finish its parent's saves."""
        self.process, self.saves = os.urandom(8).hex(), Saves(self._timeline, self._say)
        self._exchange: Exchange | None = None
        self._has_left = False

    def _has_just_resumed(self, gap: Gap | None) -> bool:
        return self.resume is not None and gap is not None and self.resume.gap is gap

    def _has_trained(self, gap: Gap) -> bool:
        return gap.number > 0 and not self._has_just_resumed(gap)

    def _save_of(self, gap: Gap) -> Save | None:
        return next((save for save in list(self.saves.recent) if save.gap is gap), None)

    # The save.

    def copied(self, state_dict: Any) -> None:
        """The script has taken an optimizer's state dict. It may save that now, later, or never."""
        gap = self._timeline.gap
        if not self._copies or self._copies[-1][0] is not gap:
            self._idle_copies += 1
        # Before the first step, reading state that `run` has left on disk would move it to the GPU.
        self._copies.append((gap, sample_of(state_dict) if self._has_trained(gap) else []))
        if self._timeline.is_training_thread and gap.at_save is None:
            self._note_save(gap, is_likely=self._idle_copies <= _IDLE_COPIES)

    def _note_save(self, gap: Gap, is_likely: bool) -> None:
        timeline = self._timeline
        if is_likely:
            timeline.generators.search()
            gap.epoch_at_save = script_epoch()
            gap.is_inside_epoch = any(feed.fed and feed.fed.cursor() is not None for feed in timeline.feeds.values())
        if gap.step is None or gap.at_save is None:
            gap.at_save, gap.evaluations_at_save = timeline.generators.capture(), gap.evaluations

    def saving(self, saved: object, may_hide_optimizer: bool) -> Save | None:
        """The save that this object is part of, if it holds the optimizer's state of a step that is known."""
        timeline, states = self._timeline, optimizer_state_in(saved)
        if (gap := self._gap_of(states, may_hide_optimizer)) is None:
            if states and timeline.gap.number:
                self._say("a save got no side file, because the step of its optimizer's state could not be told.")
            return None
        with self.saves.lock:
            self._idle_copies = 0
            if (save := self._save_of(gap)) is None:
                self.saves.recent.append(save := Save(gap))
            if gap is timeline.gap and timeline.is_training_thread:
                self._note_save(gap, is_likely=True)
                gap.scalers = gap.scalers or self._scalers.states()
            self._join_ranks()
            if self.resume and self._has_just_resumed(gap):
                # Nothing has been trained since the checkpoint that was loaded.
                save.record, save.is_complete = self.resume.record, True
                self.resume.saved_again()
            elif not save.is_complete:
                if self._exchange:
                    self._exchange.ask(self._label_of(gap))
                if gap.step:
                    self._complete(save)
                else:
                    self._describe(save, SAVE)
        return save

    def _gap_of(self, states: list[Any], may_hide_optimizer: bool) -> Gap | None:
        present = self._timeline.gap if self._timeline.is_training_thread else None
        was_just_copied = bool(self._copies) and self._copies[-1][0] is present
        if not states:
            return present if may_hide_optimizer and was_just_copied else None
        if isinstance(states[0], torch.optim.Optimizer) or (
            was_just_copied and not self._has_trained(self._timeline.gap)
        ):
            return present
        sample = sample_of(states[0])
        gaps = [gap for gap, taken in list(self._copies) if is_same_sample(taken, sample)]
        # The script may have gathered the state from the ranks, or renamed it.
        is_rearranged = not gaps and was_just_copied and (may_hide_optimizer or self._exchange is not None)
        if present in gaps or is_rearranged:
            return present
        unsaved = {gap for gap in gaps if sample or self._save_of(gap) is None}
        gap = unsaved.pop() if len(unsaved) == 1 else None
        return gap if gap and (gap.step or gap is self._timeline.gap) else None

    def _label_of(self, gap: Gap) -> Label:
        return gap.step.label if gap.step else self._timeline.label

    # What follows it.

    def loader_used(self, cursor: Cursor) -> None:
        timeline, gap = self._timeline, self._timeline.gap
        if gap.at_save and gap is not self._measured and timeline.feed_of(cursor.followed).fed:
            self._measured = gap
            has_drawn = _has_drawn(gap.at_save, timeline.generators.capture())
            self._draws_after_saves[gap.is_inside_epoch] = self._draws_after_saves.get(gap.is_inside_epoch) or has_drawn

    def fetching(self, cursor: Cursor) -> None:
        """Workers can take long over an epoch's first batch, and a kill may come meanwhile."""
        timeline, gap = self._timeline, self._timeline.gap
        if not gap.at_save or gap.step or self._exchange or not (save := self._save_of(gap)) or save.is_complete:
            return
        feed, iteration = timeline.feed_of(cursor.followed), timeline.iteration_of(cursor.progress)
        is_new_epoch = feed.fed is not None and feed.fed is not cursor.progress
        if is_new_epoch and iteration and iteration.count == 1 and iteration.caller in feed.callers:
            gap.epoch_at_step = script_epoch()
            self._describe(save, BATCH)
            self.saves.refresh(save)

    def step_began(self, inputs: object) -> None:
        gap = self._timeline.gap
        self._join_ranks()
        save = self._save_of(gap) if gap.at_save else None
        if gap.at_save and (save or self._idle_copies <= _IDLE_COPIES):
            gap.inputs = None if inputs is None else mark_of_inputs(inputs)
            gap.epoch_at_step, gap.scalers = script_epoch(), self._scalers.states()
        if save:
            self._complete(save)
        elif self.saves.has_loose_ends:
            self.saves.settle()

    def _own_record(self, gap: Gap, stage: str, now: States | None = None) -> Packed:
        if gap.step:
            own = anchors.complete(self._timeline, gap, self.process)
        else:
            now = now or (gap.at_save if stage == SAVE else None) or self._timeline.generators.capture()
            own = anchors.so_far(self._timeline, self.process, stage, now)
        own.loaders += self.resume.unused_loaders if self.resume else []
        return pack(own)

    def _describe(
        self, save: Save, stage: str, now: States | None = None, others: list[Packed | None] | None = None
    ) -> None:
        gap, exchange = save.gap, self._exchange
        ranks = others or [None] * (exchange.world_size if exchange else 1)
        # Another thread cannot tell where the loop is. The step will.
        if gap.step or self._timeline.is_training_thread:
            ranks[exchange.rank if exchange else 0] = self._own_record(gap, stage, now)
        save.record = Record(ranks, gap.scalers, gap.epoch_at_save, gap.epoch_at_step, gap.is_inside_epoch)

    def _complete(self, save: Save, stage: str = SAVE, now: States | None = None) -> None:
        with self.saves.lock:
            if not save.is_complete:
                others = self._exchange.gather(self._label_of(save.gap)) if self._exchange else None
                self._describe(save, stage, now, others)
                save.is_complete = True
                self.saves.refresh(save)
            self.saves.settle()
            self.saves.tidy()

    # Ranks, and the end.

    def _join_ranks(self) -> None:
        if (self._exchange is None or self._has_left) and rank_and_world_size()[1] > 1:
            self._exchange, self._has_left = Exchange(self._record_for), False

    def _record_for(self, label: Label) -> Packed | None:
        gap = next((gap for gap in list(self._timeline.gaps)[::-1] if gap.step and gap.step.label == label), None)
        return self._own_record(gap, SAVE) if gap else None

    def _at_the_end(self) -> tuple[str, States | None]:
        """What a script does once its loop is over, a longer run would not have done at this point."""
        has_failed = getattr(sys, "last_value", None) is not self._earlier_error
        if has_failed or sys.exc_info()[0] not in (None, SystemExit):
            return SAVE, None
        gap, now = self._timeline.gap, self._timeline.generators.capture_last()
        at_save, earlier = gap.at_save or {}, self._draws_after_saves
        # Even the usual evaluation may have come only because the run was over.
        has_drawn = _has_drawn(gap.at_start, at_save) or _has_drawn(gap.at_start | at_save, now)
        # And the run may have left before it drew what it draws before each batch, or after each save.
        may_have_left_out = earlier.get(gap.is_inside_epoch) or any(
            _has_drawn(last.at_start, last.at_fetch) for last in list(self._timeline.gaps)[-2:-1]
        )
        stage = UNSURE_EXIT if has_drawn or may_have_left_out else EXIT
        return stage, at_save if at_save and earlier and not any(earlier.values()) else at_save | now

    def leave_ranks(self) -> None:
        if self._exchange and not self._has_left:
            self._has_left, gap, (stage, now) = True, self._timeline.gap, self._at_the_end()
            own = None if self._has_just_resumed(gap) else self._own_record(gap, stage, now)
            self._exchange.leave(self._timeline.label, own)
            if save := self._save_of(gap):
                self._complete(save, stage, now)
            self._exchange.wait_for_the_others()

    def close(self) -> None:
        self.leave_ranks()
        if save := self._save_of(self._timeline.gap):
            self._complete(save, *self._at_the_end())
        self.saves.settle()
        self.saves.tidy()
        if self.saves.has_no_place and rank_and_world_size()[0] == 0:
            self._say("no side file was kept, because no save was seen to reach a local file.")


def _has_drawn(before: States, after: States) -> bool:
    return any(after.get(name, state) != state for name, state in before.items())
