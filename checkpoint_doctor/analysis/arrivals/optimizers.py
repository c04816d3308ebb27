"""Where the state and the settings of each optimizer came from."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...recording.events import Place
from ...recording.places import short_path
from ...recording.resume_events import mark_of, mark_of_setting
from ...recording.state_events import OPTIMIZER, Holder
from ..advice import MOVE_FIRST_FIX
from ..state_diff import causes
from ..values import is_cast, is_far, is_telling, is_tensor
from . import outcomes
from .evidence import STATE, Evidence, Live
from .order import order_outcome
from .outcomes import Outcome, file_name, part_name
from .saved import Part, Saved


@dataclass
class Optimizer:
    holder: Holder
    values: dict[str, Live]
    # Its tensors of state that are not all zeros, before the first update.
    state: list[Live]
    # The shapes of those that it has some steps later, and whether it has any state then.
    later_shapes: list[tuple[int, ...]]
    keeps_state: bool
    # The saved optimizer that is this one's.
    part: Part | None = None

    @property
    def name(self) -> str:
        return self.holder.name

    def setting(self, group: int, key: str) -> Live | None:
        return self.values.get(f".param_groups[{group}][{key!r}]")


class OptimizerCheck:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.optimizers = [self._optimizer(holder, values) for holder, values in evidence.holders(OPTIMIZER)]
        self._free = evidence.saved(OPTIMIZER)
        # Those that have state choose first, and then those that step.
        self.optimizers.sort(key=lambda item: (not any(live.changes for live in item.state), not item.keeps_state))

    def _optimizer(self, holder: Holder, values: dict[str, Live]) -> Optimizer:
        state = [live for live in values.values() if live.value.kind == STATE and is_telling(live.value)]
        later = [
            entry.value
            for key, entry in self.evidence.later.items()
            if key[0] == holder.name and entry.value.kind == STATE
        ]
        is_idle = (
            bool(state)
            and bool(later)
            and not any(live.changes for live in values.values() if live.value.kind == STATE)
        )
        shapes = [tuple(value.shape or ()) for value in later if is_tensor(value)]
        return Optimizer(holder, values, state, shapes, any(value.shape is not None for value in later) and not is_idle)

    def outcomes(self) -> Iterator[Outcome]:
        # A pickled optimizer that never steps must not take the part from one that does.
        for optimizer in sorted(self.optimizers, key=lambda item: not item.keeps_state):
            if outcome := self._with_state(optimizer) if optimizer.state else self._without_state(optimizer):
                optimizer.part = None if outcome.cause in (causes.NEVER_LOADED, causes.OVERWRITTEN) else outcome.part
                self._free = [part for part in self._free if part is not outcome.part]
                yield outcome

    def _with_state(self, optimizer: Optimizer) -> Outcome | None:
        evidence, name = self.evidence, optimizer.name
        found = [saved for live in optimizer.state for saved in evidence.sources.get(live, [])[-1:]]
        if 2 * len(found) > len(optimizer.state):
            own = collections.Counter(saved.part for saved in found).most_common(1)[0][0]
            return self._restored(optimizer, own) if optimizer.keeps_state or own in self._free else None
        part = next((part for part in self._free if _shapes(part.state) == _shapes(optimizer.state)), None)
        if part is None:
            return Outcome(name, STATE, None, outcomes.NOT_COMPARED)
        by_shape = collections.defaultdict(list)
        for saved in part.state:
            by_shape[str(saved.value.shape)].append(saved.value)
        pairs = [(by_shape[str(live.value.shape)].pop(0), live.value) for live in optimizer.state]
        first = optimizer.state[0].value
        if narrow := next((saved.value for saved in part.state if is_cast(saved.value, first)), None):
            message = f"The load rounds the state of `{name}` from {narrow.dtype} to {first.dtype}."
            fix = "load_state_dict casts state to its parameter's dtype. Put the saved back, or use safe_resume()."
            location = evidence.loaded_at.get(mark_of(first), part.file).location
            outcome = Outcome(name, STATE, part, outcomes.CHANGED, message, fix, location)
            return outcome.lost_by(causes.LOADED_NARROW, narrow.dtype, first.dtype)
        if any(live.mark in evidence.loaded_at for live in optimizer.state):
            return Outcome(name, STATE, part, outcomes.NOT_COMPARED)
        if any(live.mark in evidence.made_in_place for live in optimizer.state) and not is_far(pairs):
            how = f"`{name}` got {part_name(part)}, and that state has changed a little by the first step."
            return outcomes.changed(name, STATE, part, how, evidence.removed_at(mark_of(part.state[0].value)))
        return self._lacking(optimizer, part, "")

    def _restored(self, optimizer: Optimizer, part: Part) -> Outcome:
        name, evidence = optimizer.name, self.evidence
        wide = (live for live in optimizer.state if live.value.dtype == "float32")
        if any(saved.value.dtype == "float16" for live in wide for saved in evidence.sources.get(live, ())):
            message = f"The state that `{name}` keeps in float32 was rounded to float16 for {part_name(part)}."
            fix = (
                "Save it in float32, where small second moments do not become zero. Casting back cannot mend this file."
            )
            outcome = Outcome(name, STATE, part, outcomes.CHANGED, message, fix, part.file.location)
            return outcome.lost_by(causes.SAVED_NARROW, "float16", "float32")
        devices = {live.value.device for live in evidence.trained}
        if not evidence.steps and (away := [live for live in optimizer.state if live.value.device not in devices]):
            now = away[0].value.device or ""
            message = (
                f"The state of `{name}` is on {now} and its parameters are not, and the first step did not finish."
            )
            location = evidence.loaded_at.get(away[0].mark, part.file).location
            outcome = Outcome(name, STATE, part, outcomes.CHANGED, message, MOVE_FIRST_FIX, location)
            return outcome.lost_by(causes.CONVERTED, resumed=now)
        # State that the steps had to make anew, though the part has some of those shapes to spare.
        had = [tuple(live.value.shape or ()) for live in optimizer.values.values() if live.value.kind == STATE]
        made = collections.Counter(optimizer.later_shapes) - collections.Counter(had)
        spare = [
            saved for saved in part.state if saved not in evidence.claimed and tuple(saved.value.shape or ()) in made
        ]
        if spare:
            return outcomes.never_loaded(
                name, STATE, part, f"That is so for {len(spare):,} of its {len(part.state):,} tensors."
            )
        return order_outcome(evidence, name, optimizer.values, part) or Outcome(name, STATE, part, outcomes.REACHED)

    def _without_state(self, optimizer: Optimizer) -> Outcome | None:
        evidence, name = self.evidence, optimizer.name
        later = set(optimizer.later_shapes)

        def fit(part: Part) -> int:
            shapes = set(_shapes(part.state))
            return len(later & shapes) - len(later ^ shapes) if shapes else 0

        part = max(
            (part for part in self._free if not evidence.claimed.intersection(part.state)), key=fit, default=None
        )
        if part and not part.state:
            has_arrived = self._has_settings(optimizer, part) or optimizer.keeps_state
            return Outcome(name, STATE, part, outcomes.REACHED if has_arrived else outcomes.NOT_FOUND)
        # One that has not stepped yet may be a wrapper, which has no state of its own.
        if part and (optimizer.keeps_state or len(self.optimizers) == len(evidence.saved(OPTIMIZER))):
            return self._lacking(optimizer, part, "It begins with none.")
        if not evidence.checkpoint or not (optimizer.keeps_state or self._steps_later(optimizer)):
            return None
        read = {file.path for file in evidence.files}
        for file in evidence.checkpoint:
            for path in sorted(set(file.files_beside) - read):
                if os.path.basename(path).startswith("optim"):
                    outcome = outcomes.never_loaded(name, STATE, Part(file, "", OPTIMIZER), resumed="empty")
                    message = f"`{name}` begins with no state: {file_name(file)} is read, but not {short_path(path)}."
                    return dataclasses.replace(outcome, part=None, message=message)
        outcome = outcomes.never_saved(name, STATE, evidence.checkpoint, resumed="empty")
        if not optimizer.keeps_state:
            outcome.message = (
                f"`{name}` gets no state from the checkpoint either. It had not stepped when the run was stopped."
            )
        return outcome

    def _steps_later(self, optimizer: Optimizer) -> bool:
        """As a generator's does, after several steps of its critic's. No optimizer at all was saved then."""
        others = [
            item
            for item in self.optimizers
            if item.keeps_state and item.holder.class_name == optimizer.holder.class_name
        ]
        return bool(others) and not self.evidence.saved(OPTIMIZER)

    def _has_settings(self, optimizer: Optimizer, part: Part) -> bool:
        live, saved = optimizer.setting(0, "lr"), part.value("param_groups", "0", "lr")
        return bool(
            live
            and saved
            and (saved.digest == live.value.digest or mark_of_setting(0, "lr", saved) in self.evidence.loaded_at)
        )

    def _lacking(self, optimizer: Optimizer, part: Part, detail: str) -> Outcome:
        marks = [mark_of(saved.value) for saved in part.state if mark_of(saved.value) in self.evidence.loaded_at]
        if not marks:
            return outcomes.never_loaded(optimizer.name, STATE, part, detail, resumed="empty" if detail else "differs")
        loaded: Place = self.evidence.loaded_at[marks[0]]
        if others := [item.name for item in self.optimizers if any(live.mark == marks[0] for live in item.state)]:
            detail = f"The state is in `{others[0]}`, which does not step."
        return outcomes.overwritten(optimizer.name, STATE, part, loaded, self.evidence.removed_at(marks[0]), detail)


def _shapes(state: Iterable[Live | Saved]) -> list[tuple[int, ...]]:
    return sorted(tuple(item.value.shape or ()) for item in state)
