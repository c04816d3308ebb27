"""Whether the schedulers, the rates and the scalers go on from where the checkpoint has them."""

import math
from collections.abc import Iterator

from ...recording.events import Place
from ...recording.resume_events import mark_of_setting
from ...recording.state_events import SCALER, SCHEDULER, Holder, Value
from ..state_diff import causes
from ..state_diff.state import OTHER_OPTIMIZER, is_schedule
from ..values import number_of
from . import outcomes
from .evidence import Evidence, Live
from .optimizers import Optimizer
from .outcomes import Outcome, part_name
from .saved import COUNTER, Part

_SETTINGS = "optimizer-settings"
# A schedule moves a rate by less than this share in a step, unless it has come to a milestone.
_JUMP = 0.2


class ScheduleCheck:
    def __init__(self, evidence: Evidence, optimizers: list[Optimizer]) -> None:
        self.evidence, self._optimizers = evidence, {item.name: item for item in optimizers}
        found = [item for item in evidence.holders(SCHEDULER) if ".last_epoch" in item[1]]
        inside = tuple(f"{name}." for holder, _ in found for name in (holder.name, *holder.aliases))
        self._schedulers = [
            item for item in found if not any(name.startswith(inside) for name in (item[0].name, *item[0].aliases))
        ]
        self._free = evidence.saved(SCHEDULER)
        # By its optimizer's name, each scheduler's count and what became of it.
        self._driven: dict[str, tuple[Live, Outcome | None]] = {}

    def outcomes(self) -> Iterator[Outcome]:
        for holder, values in sorted(self._schedulers, key=lambda item: self._same(item[1][".last_epoch"]) is None):
            optimizer = self._optimizers.get(values[".optimizer"].value.digest) if ".optimizer" in values else None
            outcome = self._scheduler(holder, values, optimizer)
            if outcome and outcome.cause in (causes.NEVER_SAVED, causes.NEVER_LOADED) and optimizer:
                outcome = self._if_counted_later(outcome, values[".last_epoch"], optimizer) or outcome
            if optimizer:
                self._driven[optimizer.name] = values[".last_epoch"], outcome
            if outcome:
                self._free = [part for part in self._free if part is not outcome.part]
                yield outcome
        for optimizer in self._optimizers.values():
            if optimizer.part and (outcome := self._rates(optimizer, optimizer.part)):
                yield outcome
        yield from filter(None, (self._scaler(*item) for item in self.evidence.holders(SCALER)))

    def _same(self, count: Live) -> Part | None:
        counts = {count.value.digest}
        # Some scripts step the scheduler between the backward pass and the update.
        if count.early and _count(count.value) == _count(count.early) + 1:
            counts.add(count.early.digest)
        return next(
            (part for part in self._free if (saved := part.value("last_epoch")) and saved.digest in counts), None
        )

    def _scheduler(self, holder: Holder, values: dict[str, Live], optimizer: Optimizer | None) -> Outcome | None:
        name, count = holder.name, values[".last_epoch"]
        if part := self._same(count):
            return self._if_idle(name, values, part) or Outcome(name, "scheduler", part, outcomes.REACHED)
        now = min(_count(count.value), _count(count.first))
        if not self._free:
            return self._unsaved(name, count, optimizer) if now <= 0 else None
        part = self._free[0]
        saved = _count(part.value("last_epoch"))
        counts = f"`{count.name}` is {now:g}, and was saved as {saved:g}."
        if now <= 0 < saved and is_schedule(count) and not self._is_given_its_count(count):
            return outcomes.never_loaded(name, "scheduler", part, counts, f"{saved:g}", f"{now:g}")
        return outcomes.changed(name, "scheduler", part, counts, Place(), abs(now - saved) > 1 and is_schedule(count))

    def _if_idle(self, name: str, values: dict[str, Live], part: Part) -> Outcome | None:
        """As where a scheduler was pickled whole, and brought a copy of its optimizer."""
        driven = values.get(".optimizer")
        scheduled = {live.value.digest for live in self.evidence.live if live.path == ".optimizer"}
        stepping = [
            item
            for item in self._optimizers.values()
            if item.setting(0, "initial_lr")
            and item.name not in scheduled
            and (item.keeps_state or len(self._optimizers) == 2)
        ]
        if not (driven and driven.later and driven.later.drives is False and stepping):
            return None
        message = f"`{name}` sets the rates of `{driven.value.digest}`, but it is `{stepping[0].name}` that steps."
        fix = "Build the scheduler on the optimizer that steps, and give it the saved state with load_state_dict."
        outcome = Outcome(name, "structure", part, outcomes.CHANGED, message, fix, part.file.location)
        return outcome.lost_by(OTHER_OPTIMIZER)

    def _is_given_its_count(self, count: Live) -> bool:
        """As by `scheduler.step(epoch)`."""
        later, ranks = _count(count.later or count.first), self.evidence.world_size
        # The last step's own call is yet to come. Accelerate calls it once for each rank.
        most = (self.evidence.steps - (_count(count.value) == _count(count.first))) * ranks
        return later - _count(count.first) > max(0, most) or not later.is_integer()

    def _if_counted_later(self, lost: Outcome, count: Live, optimizer: Optimizer) -> Outcome | None:
        """It needs no state if it is given its count at the epoch's end, and the saved rate holds until then."""
        at_update, rate = self.evidence.at_update, optimizer.setting(0, "lr")
        location = (at_update.count_calls or {}).get(lost.name) if at_update else None
        saved = optimizer.part.value("param_groups", "0", "lr") if optimizer.part else None
        if not (location and rate and saved) or count.changes or rate.value.digest != saved.digest:
            return None
        message = f"`{count.name}` is 0, and the first step has the saved rate. The scheduler was not seen to step."
        fix = f"It needs no saved state if the call at {location} gives it its count, and came before the save."
        return Outcome(lost.name, "scheduler", lost.part, outcomes.NOT_COMPARED, message, fix, location)

    def _unsaved(self, name: str, count: Live, optimizer: Optimizer | None) -> Outcome | None:
        if not self.evidence.checkpoint or not is_schedule(count) or self._is_given_its_count(count):
            return None
        part = optimizer.part if optimizer else None
        saved, initial = (
            number_of(part.value("param_groups", "0", key)) if part else None for key in ("lr", "initial_lr")
        )
        rate = optimizer.setting(0, "lr") if optimizer else None
        rates = [number_of(value) for value in (rate.value, rate.later) if value] if rate else []
        jumps = any(_jumps(saved, other) for other in rates)
        has_counted = (
            count.changes
            or saved != initial
            or any(_count(item.values[0].value) for item in self.evidence.saved(COUNTER) if "epoch" in item.key)
        )
        # Its function may be constant, or add the saved step by itself.
        is_opaque = any(
            live.path.startswith(".lr_lambdas") for live in self.evidence.live if live.holder is count.holder
        )
        if not has_counted or (is_opaque and not jumps):
            return None
        return outcomes.never_saved(name, "scheduler", self.evidence.checkpoint, f"`{count.name}` begins at 0.", "0")

    def _rates(self, optimizer: Optimizer, part: Part) -> Outcome | None:
        """The first setting that the load gave the optimizer, and that its first step does not use."""
        count, scheduler = self._driven.get(optimizer.name, (None, None))
        for saved in sorted(part.values, key=lambda saved: saved.words[-1] != "lr"):
            group, key = saved.words[-2:] if saved.words[-3:-2] == ("param_groups",) else ("", "")
            live = optimizer.setting(int(group), key) if group.isdecimal() and key != "params" else None
            if (
                live is None
                or live.value.digest == saved.value.digest
                or (scheduler and scheduler.fate != outcomes.REACHED)
            ):
                continue
            mark = mark_of_setting(int(group), key, saved.value)
            is_as_new = mark_of_setting(int(group), key, live.value) in self.evidence.before_load
            return self._setting(
                live, saved.value, part, self.evidence.removed_at(mark), is_as_new, count if scheduler else None
            )
        return None

    def _setting(
        self, live: Live, saved: Value, part: Part, place: Place, is_as_new: bool, count: Live | None
    ) -> Outcome | None:
        before, now, later = number_of(saved), number_of(live.value), number_of(live.later)
        how = f"`{live.name}` is {_shown(live.value)} at the first step, and {_shown(saved)} in {part_name(part)}."
        is_rate = live.words[-1] == "lr"
        if (
            before is not None
            and now is not None
            and later is not None
            and abs(now - before) <= 2 * abs(later - now)
            and not _jumps(before, now)
        ):
            return None
        # The scheduler is where it was saved, and nothing else sets the rate as the steps go.
        is_owned = (
            count is not None and _count(count.value) == _count(count.first) and (count.changes or not live.changes)
        )
        warms_up_again = before and now is not None and later is not None and 10 * now < before and now < later < before
        if is_rate and ((is_owned and place.location) or warms_up_again):
            seen = f" It is set at {place.location}: `{place.source}`." if place.location else ""
            why = "The scheduler has not stepped since."
            fix = "Set the rate before the optimizer's state is loaded. Building a scheduler sets it too."
            if warms_up_again:
                why = "It rises from there, as in a warm-up that begins again."
                fix = "Work the rate out from the saved step."
            message = f"{how} {why}{seen}"
            outcome = Outcome(live.name, _SETTINGS, part, outcomes.OVERWRITTEN, message, fix, place.location)
            return outcome.lost_by(causes.OVERWRITTEN, _shown(saved), _shown(live.value))
        if is_suspect := is_rate and is_as_new and _jumps(before, now):
            how += " That is the rate that it had before the load."
        return outcomes.changed(live.name, _SETTINGS, part, how, place, is_suspect)

    def _scaler(self, holder: Holder, values: dict[str, Live]) -> Outcome | None:
        scale, growth = (values.get(f".state_dict()[{key!r}]") for key in ("scale", "_growth_tracker"))
        if scale is None or growth is None:
            return None
        parts = self.evidence.saved(SCALER)
        for part in parts:
            digests = [value and value.digest for value in (part.value("scale"), part.value("_growth_tracker"))]
            if digests == [scale.first.digest, growth.first.digest]:
                return Outcome(holder.name, "scaler", part, outcomes.REACHED)
        if growth.first.digest != "0" or not (scale.changes or growth.changes) or not self.evidence.checkpoint:
            return None
        now = _shown(scale.first)
        if parts and (saved := parts[0].value("scale")):
            scales = f"The scale is {now}, and was saved as {_shown(saved)}."
            return outcomes.never_loaded(holder.name, "scaler", parts[0], scales, _shown(saved), now)
        if self.evidence.is_saved(scale.first):
            return None
        return outcomes.never_saved(holder.name, "scaler", self.evidence.checkpoint, f"The scale begins at {now}.", now)


def _count(value: Value | None) -> float:
    return number_of(value) or 0.0


def _jumps(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and not math.isclose(a, b, rel_tol=_JUMP)


def _shown(value: Value) -> str:
    number = number_of(value)
    return value.digest if number is None else f"{number:.6g}"
