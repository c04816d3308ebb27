"""Puts a record back, at the points of the resumed run that match those at which it was noted."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from ...checkpoints.live.generator_states import States, is_global, is_just_seeded
from ...checkpoints.live.loaders.following import Cursor, Followed
from ...checkpoints.live.loaders.indices import counters_of, samplers_in
from ...checkpoints.live.loaders.position import Position, mark_of
from ...checkpoints.live.loaders.script_epoch import script_epoch
from ...checkpoints.live.loaders.stateful import change_in, obstacle_in
from .record import BATCH, EXIT, SAVE, STEP, UNSURE_EXIT, LoaderRecord, RankRecord, Record
from .timeline import Gap, Timeline, caller_of_loader

_INPUT_VALUES = 1024
_OUTCOMES = {
    STEP: "the random numbers and the data go on as in the saved run.",
    BATCH: "the random numbers and the data go on as in the saved run.",
    EXIT: (
        "the random numbers and the data go on from where the saved run ended. That is exact unless a longer run "
        "would have drawn random numbers there, as an evaluation after the save does."
    ),
    UNSURE_EXIT: (
        "the resume may not be exact, because the saved run drew random numbers between steps, as an evaluation does, "
        "and then ended. What a longer run would have drawn at that point cannot be told."
    ),
    SAVE: (
        "the resume may not be exact, because the saved run was stopped before its next step. The random numbers and "
        "the data go on from the save, and leave out what an evaluation after it would have drawn."
    ),
}
_TWO_STEPS = "A kill in the middle of a save leaves the files of two steps."
_SAME_EPOCH = (
    "the resume may not be exact, because the sampler's epoch is 0 again, and the saved run ended before another "
    "epoch. A longer run may have called set_epoch(1) there."
)


def mark_of_inputs(inputs: object) -> int:
    return mark_of(inputs, _INPUT_VALUES)


@dataclass(eq=False)
class _Plan:
    saved: LoaderRecord
    owner: Followed | None = None
    cursor: "weakref.ref[Cursor] | None" = None
    # Where that cursor was put, how many batches were skipped to get there, and how many it has been asked for.
    start: Position | None = None
    skipped: int = 0
    served: int = 0
    problem: str | None = None
    # For a script that counts its sampler's epochs from 0 again: its own next number, and the saved run's.
    epochs: dict[int, tuple[int, int]] = field(default_factory=dict)


class Resume:
    def __init__(
        self, name: str, record: Record, own: RankRecord, timeline: Timeline, say: Callable[[str, bool], None]
    ) -> None:
        """`say` is given a line, and whether it is one that every rank would say."""
        self.name, self.record, self._own, self._timeline, self._say = name, record, own, timeline, say
        self._plans = [_Plan(loader) for loader in own.loaders]
        # The gap that ends with the first step.
        self.gap: Gap | None = timeline.gap
        # Until the first forward pass.
        self.is_waiting = True
        self.is_over = False
        self._has_same_inputs = self._has_given_empty_epoch = False
        self._repeats_first_epoch = False
        # The generators that were to be set at the load, and were not there yet.
        self._late: list[str] = []
        self._evaluations = 0
        self._shapes: list[dict[str, object]] = []
        self._problem: str | None = None

    @property
    def unused_loaders(self) -> list[LoaderRecord]:
        return [LoaderRecord(plan.saved.shape, plan.saved.position) for plan in self._plans if plan.owner is None]

    def _set(self, states: States, followed: Followed | None = None) -> None:
        saved, live = f"cuda:{self._own.gpu}", f"cuda:{self._timeline.gpu}"
        if saved in states and self._timeline.gpu is not None:
            states = states | {live: states[saved]}
        self._timeline.generators.restore(states, followed.generators if followed else None)

    # Before the first step.

    def loaded(self) -> None:
        """A generator that the script has restored is left as it is."""
        self._timeline.generators.search()
        now, own = self._timeline.generators.capture(), self._own
        self._late = [name for name in own.again if name not in now and not is_global(name)]
        self._set({name: state for name, state in own.at_load.items() if now.get(name, 0) != own.at_save.get(name)})

    def saved_again(self) -> None:
        if self.is_waiting:
            self._set({name: state for name, state in self._own.at_load.items() if name in self._own.again})

    def evaluated(self) -> None:
        self._evaluations += 1
        if self._evaluations in self._own.evaluations:
            self.saved_again()

    def asked(self, cursor: Cursor) -> None:
        self._shapes.append(cursor.followed.shape)
        if (plan := self._claim(cursor.followed)) is None:
            return
        if plan.cursor is None or plan.cursor() is not cursor:
            self._begin(plan, cursor)
        elif plan.skipped and plan.served >= plan.saved.lead and plan.start:
            # It has thrown away what it was given, so the script is skipping to its position by itself.
            epoch = plan.start.epoch
            cursor.begin_at(Position(epoch, 0, None, epoch.workers), self._say_for_all)
            cursor.discard(plan.served)
            plan.skipped = 0
        plan.served += 1
        assert cursor.progress is not None
        epoch, batches = cursor.progress.position[:2]
        for position, states in plan.saved.fetches:
            if (position.epoch.number, position.batches) == (epoch.number, batches) and position.epoch.start:
                self._set(states, cursor.followed)

    def _claim(self, followed: Followed) -> _Plan | None:
        for plan in self._plans:
            if plan.owner is followed:
                return plan
        caller = caller_of_loader()
        free = [plan for plan in self._plans if plan.owner is None or (self.is_waiting and plan.owner.is_gone)]
        alike = [plan for plan in free if plan.saved.shape == followed.shape]
        fitting = [plan for plan in alike if caller in plan.saved.callers]
        # Two loaders can look alike. An evaluation's must not be taken for the one that feeds training.
        fitting += [plan for plan in alike if not plan.saved.fetches or not caller.endswith("without gradients")]
        if not fitting:
            return None
        plan = fitting[0]
        plan.owner, plan.cursor = followed, None
        feed = self._timeline.feed_of(followed)
        feed.lead = plan.saved.lead
        feed.callers.update(plan.saved.callers)
        return plan

    def _begin(self, plan: _Plan, cursor: Cursor) -> None:
        saved, followed = plan.saved, cursor.followed
        if not saved.fetches:
            if plan.start is None:
                self._go_to(plan, cursor, saved.position)
            elif cursor.progress is None:
                cursor.begin()
            return
        self._timeline.generators.search()
        later = [item for item, _ in saved.fetches if plan.start and item.epoch.number > plan.start.epoch.number]
        if later and followed.progress and followed.progress.is_exhausted:
            # The batches that it fetches ahead reach into the next epoch.
            self._go_to(plan, cursor, later[0])
            return
        if plan.skipped and followed.progress and followed.progress.is_exhausted and self._own.stage != STEP:
            plan.cursor, plan.skipped = weakref.ref(cursor), 0
            cursor.begin()
            return
        position, states = saved.fetches[0]
        is_the_loop = caller_of_loader() in saved.callers
        position = self._for_the_scripts_epoch(position, followed) if is_the_loop else position
        if position.epoch.start is None:
            self._set(self._without_new_seeds(states, saved, position, followed), followed)
        elif not is_the_loop:
            # This is not the loop that trains. It may be one that skips.
            position = Position(position.epoch, 0, None, position.epoch.workers)
        self._go_to(plan, cursor, position)

    def _for_the_scripts_epoch(self, position: Position, followed: Followed) -> Position:
        """Raises StopIteration for an epoch of which the saved run had trained on the last batch."""
        record, epoch = self.record, script_epoch()
        is_known = self._own.stage in (STEP, BATCH)
        saved = record.epoch_at_step if is_known else record.epoch_at_save
        if epoch is None or saved is None:
            return position
        if position.batches and epoch > saved:
            if self._own.stage == STEP:
                self._problem = (
                    f"the script goes on with epoch {epoch}, and the saved run had not finished epoch {saved}"
                )
            return position.next_epoch(followed.is_persistent)
        has_moved_on = saved > epoch or not is_known
        if not position.batches and position.epoch.number and epoch == record.epoch_at_save and has_moved_on:
            if record.is_inside_epoch and not self._has_given_empty_epoch:
                self._has_given_empty_epoch = True
                raise StopIteration
            if not record.is_inside_epoch and is_known:
                self._problem = f"the script runs epoch {epoch} again, which the saved run had finished"
        return position

    def _without_new_seeds(self, states: States, saved: LoaderRecord, position: Position, followed: Followed) -> States:
        """The saved run did not reach this epoch. If the script seeds each epoch, it has now done so itself."""
        now = self._timeline.capture_with(followed)
        seeded = [name for name in saved.seeded if name in now and is_just_seeded(now[name])]
        kept = {name for name in seeded if position.epoch.number > 1 or now[name] != saved.seeded[name]}
        return {name: state for name, state in states.items() if name not in kept}

    def _go_to(self, plan: _Plan, cursor: Cursor, position: Position) -> None:
        own = counters_of(cursor.sampler)
        for depth, sampler in enumerate(reversed(samplers_in(cursor.sampler))):
            key = f"{depth}.epoch"
            if hasattr(sampler, "set_epoch") and key in own and key in position.epoch.counters:
                saved = position.epoch.counters[key]
                plan.epochs[depth] = own[key] + 1, (saved if position.epoch.start else max(saved, own[key])) + 1
                # One epoch does not show whether the script counts them from 0 in each process, or never sets them.
                if plan.saved.fetches and position.epoch.start is None and saved == own[key] == 0:
                    self._repeats_first_epoch |= bool(getattr(sampler, "shuffle", True))
        arrival = cursor.begin_at(position, self._say_for_all)
        plan.cursor, plan.start, plan.skipped, plan.served = weakref.ref(cursor), position, arrival.skipped, 0
        plan.problem = obstacle_in(cursor, position) if plan.saved.fetches else None
        if plan.saved.fetches and not arrival.is_same_order:
            plan.problem = "the order of its data could not be repeated"
        elif plan.saved.fetches and arrival.skipped < position.batches and self._own.inputs is None:
            plan.problem = "its data begins with another batch than the saved epoch did, so none were skipped"

    def _say_for_all(self, text: str) -> None:
        self._say(f"{self.name}: {text}", True)

    # The first step.

    def training_begins(self, inputs: object) -> bool:
        """Whether this is the first step. A script may first run its model on a dummy."""
        if self._has_same_inputs:
            return False
        self._has_same_inputs = inputs is not None and mark_of_inputs(inputs) == self._own.inputs
        feeding = [plan for plan in self._plans if plan.saved.fetches]
        has_fetched = any(plan.start for plan in feeding) or (bool(feeding) and bool(self._shapes))
        is_likely = has_fetched or (not feeding and (self._own.inputs is None or inputs is None))
        if not self._has_same_inputs and not (self.is_waiting and is_likely):
            return False
        self._timeline.generators.search()
        self._set(self._own.at_step)
        self.is_waiting = False
        return True

    def starts_again(self, cursor: Cursor) -> bool:
        """Whether the passes so far were a warm-up on real batches: the loop leaves them before any update."""
        progress = cursor.followed.progress
        if self.is_over or progress is None or progress.is_exhausted:
            return False
        if not any(plan.owner is cursor.followed and plan.saved.fetches for plan in self._plans):
            return False
        self.gap, self.is_waiting, self._has_same_inputs = self._timeline.gap, True, False
        return True

    def report(self, mismatched_file: str | None) -> None:
        """At the first update, when it is known which passes were a warm-up."""
        self.gap, self.is_waiting, self.is_over = None, False, True
        problems = [self._problem, *(plan.problem for plan in self._plans)]
        if not self._has_same_inputs:
            problems += [
                self._why_unmatched(plan.saved) for plan in self._plans if plan.saved.fetches and not plan.start
            ]
            if self._own.inputs is not None:
                problems.append("its first step got other inputs than the saved run's next step did")
        if mismatched_file:
            self._say(f"{self.name}: the resume may not be exact, because {mismatched_file}. {_TWO_STEPS}", False)
        elif problem := next(filter(None, problems), None):
            self._say(f"{self.name}: the resume is not exact, because {problem}.", False)
        elif self._repeats_first_epoch:
            self._say_for_all(_SAME_EPOCH)
        elif self._late and not self._has_same_inputs and not any(plan.saved.fetches for plan in self._plans):
            self._say_for_all(f"the resume may not be exact, because `{self._late[0]}` was not there at the load.")
        else:
            is_unsure = any(isinstance(rank, dict) and rank.get("stage") == UNSURE_EXIT for rank in self.record.ranks)
            self._say_for_all(_OUTCOMES[UNSURE_EXIT if is_unsure else self._own.stage])

    def _why_unmatched(self, saved: LoaderRecord) -> str:
        nearest = min(self._shapes, key=lambda shape: len(shape.items() - saved.shape.items()), default=None)
        change = nearest and change_in(saved.shape, nearest)
        return (
            f"the data loader has changed: {change}" if change else "its first step did not use the saved data loader"
        )

    # After it.

    def iterated(self, cursor: Cursor) -> None:
        plan = self._claim(cursor.followed)
        if plan and plan.start is None:
            self._go_to(plan, cursor, plan.saved.position)
            return
        samplers = samplers_in(cursor.sampler)[::-1]
        for depth, (own, saved) in list(plan.epochs.items()) if plan else ():
            if plan and getattr(samplers[depth], "epoch", None) == own:
                samplers[depth].set_epoch(saved)
                plan.epochs[depth] = own + 1, saved + 1
        cursor.begin()
