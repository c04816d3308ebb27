"""Notes, in every step, what a resume from that step would need. No save need be known of, and none may come."""

import collections
import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...base.frames import frames, module_of
from ...checkpoints.live.generator_states import States, capture
from ...checkpoints.live.loaders.following import Cursor, Followed, Progress
from ...checkpoints.live.loaders.position import Position
from ...recording.places import is_ours
from .record import Fetch
from .script_generators import ScriptGenerators

# No loop is expected to fetch more batches than this ahead of its forward pass.
MOST_LEAD = 256
# A rank may be this many backward passes further on when it hears of another's save.
_KEPT_GAPS = 64
# A load that comes later is the run's own business, such as going back after a spike in the loss.
_WARM_UP_STEPS = 20


@dataclass(eq=False)
class Iteration:
    """The latest fetches of one iteration over a loader."""

    caller: str
    fetches: collections.deque[Fetch]
    first_gap: int
    count: int = 0
    # Of those, how many were made in the latest gap that had any.
    gap: int = -1
    in_gap: int = 0
    # Whether the latest was for an evaluation, as far as can be told.
    had_gradients: bool = True
    evaluations: int = 0

    def made_in(self, gap: "Gap") -> int:
        return self.in_gap if self.gap == gap.number else 0


@dataclass(eq=False)
class Feed:
    """How the loop uses one loader."""

    # How many batches it asks for before its first forward pass. It is 0 until the loader is seen to feed training.
    lead: int = 0
    # How many it asks for between a backward pass and the next forward pass, once that has been seen.
    between: int | None = None
    callers: set[str] = field(default_factory=set)
    # The iteration that fed the latest step.
    fed: Progress | None = None
    thread: int = 0


class LoaderView(NamedTuple):
    followed: Followed
    feed: Feed
    position: Position
    goes_on: bool
    fetches: tuple[Fetch, ...]


class Step(NamedTuple):
    """The start of a training forward pass."""

    # It is the same on every rank.
    label: tuple[int, int]
    states: States
    loaders: list[LoaderView]


@dataclass(eq=False)
class Gap:
    """From the end of a backward pass to the next training forward pass. Scripts save in one."""

    number: int
    # The generators as it began, and as the loop first asked for a batch of the epoch that was under way.
    at_start: States = field(default_factory=dict)
    at_fetch: States = field(default_factory=dict)
    # For a loop without a loader: the generators after the forward pass and the backward pass before it, and then
    # after its own latest evaluating forward pass.
    after_forward: States | None = None
    after_backward: States | None = None
    after_evaluation: States | None = None
    evaluations: int = 0
    # The same two at the save.
    at_save: States | None = None
    evaluations_at_save: int = 0
    step: Step | None = None
    # These are found out only where a save is known of, or looks likely.
    inputs: int | None = None
    epoch_at_save: int | None = None
    epoch_at_step: int | None = None
    is_inside_epoch: bool = False
    scalers: list[dict[str, float]] = field(default_factory=list)


class Timeline:
    def __init__(self) -> None:
        self.generators = ScriptGenerators()
        self.gaps = collections.deque([Gap(0)], _KEPT_GAPS)
        self.feeds: weakref.WeakKeyDictionary[Followed, Feed] = weakref.WeakKeyDictionary()
        # The thread that trains, and its GPU, once they are known.
        self.thread: int | None = None
        self.gpu: int | None = None
        # A script that has resumed by itself may have skipped batches before its first step.
        self.doubts_leads = False
        self._iterations: weakref.WeakKeyDictionary[Progress, Iteration] = weakref.WeakKeyDictionary()
        self._updates = self._steps_since_update = 0
        self._has_fed = self._has_stranger = False
        self._after_forward: States | None = None

    @property
    def gap(self) -> Gap:
        return self.gaps[-1]

    @property
    def label(self) -> tuple[int, int]:
        """That of the coming step, or of the one under way."""
        return self.gap.step.label if self.gap.step else (self._updates, self._steps_since_update)

    @property
    def is_warming_up(self) -> bool:
        return self.gap.number <= _WARM_UP_STEPS

    @property
    def is_training_thread(self) -> bool:
        return self.thread is None or self.thread == threading.get_ident()

    def note_gpu(self, param: torch.Tensor | None) -> None:
        if param is not None and param.is_cuda:
            self.gpu = param.device.index

    def feed_of(self, followed: Followed) -> Feed:
        if followed not in self.feeds:
            self.feeds[followed] = Feed()
        return self.feeds[followed]

    def iteration_of(self, progress: Progress | None) -> Iteration | None:
        return self._iterations.get(progress) if progress else None

    def capture_with(self, followed: Followed) -> States:
        states = self.generators.capture()
        return states | capture(followed.generators) if followed.generators else states

    # What the hooks report.

    def asked(self, cursor: Cursor) -> None:
        progress, feed, gap = cursor.progress, self.feed_of(cursor.followed), self.gap
        assert progress is not None
        if (iteration := self._iterations.get(progress)) is None:
            fetches = collections.deque(self._carried_over(feed), feed.lead + 1 if feed.lead else MOST_LEAD)
            iteration = self._iterations[progress] = Iteration(caller_of_loader(), fetches, gap.number)
        iteration.fetches.append(Fetch(progress.position, self.capture_with(cursor.followed)))
        if progress is feed.fed and gap.step is None:
            gap.at_fetch = gap.at_fetch or iteration.fetches[-1].states
        iteration.count, iteration.in_gap, iteration.gap = iteration.count + 1, iteration.made_in(gap) + 1, gap.number
        iteration.had_gradients, iteration.evaluations = torch.is_grad_enabled(), gap.evaluations
        feed.thread = threading.get_ident()
        self._has_stranger |= feed.fed is None

    def _carried_over(self, feed: Feed) -> list[Fetch]:
        """A loop that fetches ahead from an endless cycle still has batches of the last epoch."""
        earlier = self.iteration_of(feed.fed)
        if earlier is None or feed.fed is None or not feed.fed.is_exhausted:
            return []
        return [fetch for fetch in earlier.fetches if fetch.position is not feed.fed.position]

    @property
    def awaits_step(self) -> bool:
        return self.gap.step is None or self._has_stranger

    def training_begins(self) -> bool:
        """Whether this forward pass begins a step. One that has had no batch, as a GAN's sample, does not."""
        gap, has_new_feed = self.gap, self._has_stranger and self._meet_feeds()
        if gap.step is not None and not has_new_feed:
            return False
        active = [
            (progress, feed, iteration)
            for followed, feed in self.feeds.items()
            if feed.fed and (progress := followed.progress) and (iteration := self.iteration_of(progress))
        ]
        if active and not any(self._has_a_batch(*item) for item in active):
            return False
        for progress, feed, iteration in active:
            if feed.fed is not progress:
                feed.lead = min(feed.lead, iteration.count) if self.doubts_leads else feed.lead
            elif iteration.first_gap < gap.number:
                feed.between = max(feed.between or 0, iteration.made_in(gap))
            feed.fed = None if _is_over(progress) else progress
            feed.callers.add(iteration.caller)
            progress.has_trained = True
        self._has_fed, label = bool(active), self.label
        gap.step = Step(label, self.generators.capture(), self.views())
        self._steps_since_update = label[1] + 1
        return True

    def _has_a_batch(self, progress: Progress, feed: Feed, iteration: Iteration) -> bool:
        return not _is_over(progress) and (not feed.between or iteration.made_in(self.gap) > 0)

    def _meet_feeds(self) -> bool:
        self._has_stranger, has_met = False, False
        for followed, feed in self.feeds.items():
            progress = followed.progress
            iteration = self.iteration_of(progress)
            if feed.fed or not progress or not iteration or not iteration.made_in(self.gap):
                continue
            was_for_evaluation = not iteration.had_gradients and iteration.evaluations < self.gap.evaluations
            if progress.cursor() is not None and not was_for_evaluation and feed.thread == threading.get_ident():
                feed.lead, feed.fed, has_met = feed.lead or min(iteration.count, MOST_LEAD), progress, True
                iteration.fetches = collections.deque(iteration.fetches, feed.lead + 1)
        return has_met

    def views(self) -> list[LoaderView]:
        views = []
        for followed, feed in self.feeds.items():
            progress = followed.progress
            if progress is None:
                continue
            iteration = self.iteration_of(progress)
            spans_steps = iteration is not None and (feed.fed is not None or iteration.first_gap < iteration.gap)
            goes_on = spans_steps and progress.cursor() is not None and not progress.is_exhausted
            fetches = tuple(iteration.fetches)[-feed.lead :] if iteration and feed.fed else ()
            views.append(LoaderView(followed, feed, progress.position, goes_on, fetches))
        return views

    def forward_ended(self, is_training: bool) -> None:
        gap = self.gap
        if not is_training and gap.step is None:
            gap.evaluations += 1
        if not self._has_fed and is_training:
            self._after_forward = self.generators.capture()
        elif not self._has_fed and gap.step is None:
            gap.after_evaluation = self.generators.capture()

    def backward_ended(self) -> None:
        now = self.generators.capture()
        after_backward = None if self._has_fed else now
        self.gaps.append(Gap(self.gap.number + 1, now, {}, self._after_forward, after_backward))
        self._after_forward = None

    def updated(self) -> None:
        self._updates, self._steps_since_update = self._updates + 1, 0


def _is_over(progress: Progress) -> bool:
    """A loop that fetches ahead still has the iterator while it trains on the last batch."""
    return progress.is_exhausted and progress.cursor() is None


def caller_of_loader() -> str:
    outside = (item for item in frames() if not is_ours(item.f_code.co_filename))
    frame = next((item for item in outside if not module_of(item).startswith("torch.")), None)
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}" if frame else ""
    return place if torch.is_grad_enabled() else f"{place} without gradients"
