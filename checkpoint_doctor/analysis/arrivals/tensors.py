"""Where the weights, the buffers and the other tensors that training uses came from."""

import collections
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator

from ...checkpoints.formats.sections.roles import EMA_NAME
from ...recording.events import Place
from ...recording.memory_events import FilesRead
from ...recording.resume_events import LOADED, mark_of
from ...recording.state_events import MODULE, OPTIMIZER, VARIABLE
from ..advice import TIES_FIX
from ..names import shared_start
from ..state_diff import causes
from ..state_diff.state import TIES
from ..training_state import without_items
from ..values import is_cast, is_far, is_telling, is_tensor
from . import outcomes
from .evidence import Evidence, Live, is_trained
from .outcomes import Outcome, part_name
from .saved import TENSORS, Part, Saved, words_of

# What was seen of one tensor.
_SAME, _ROUNDED, _IGNORED, _LOST_AFTER, _OTHER_PART, _UNSAVED, _UNKNOWN = range(7)
_NOT_FOR_TRAINING = re.compile(rf"best|{EMA_NAME.pattern}")
_ARRAY_FILES = (".npy", ".npz", ".h5", ".hdf5", ".joblib", ".pkl", ".msgpack", ".bin", ".pt", ".pth", ".safetensors")

Pairs = list[tuple[Live, Saved | None]]


class TensorCheck:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._parts = set(evidence.checkpoint_parts)
        self._trained_marks = {live.mark for live in evidence.trained}
        self._later_marks = {mark_of(live.later) for live in evidence.trained if live.later}
        self._tensors = [live for live in evidence.sources if _may_be_state(live)]
        self._learning = {live.holder.name for live in evidence.trained}
        self._in_use = set(evidence.in_use)

    def outcomes(self) -> Iterator[Outcome]:
        groups: dict[tuple[str, int, Part | None], Pairs] = collections.defaultdict(list)
        for live in self._tensors:
            if seen := self._seen(live):
                case, saved = seen
                groups[_owner(live), case, saved.part if saved else None].append((live, saved))
        for (_, case, part), pairs in groups.items():
            yield self._outcome(case, part, pairs)
        yield from self._ties()
        yield from self._saved_as_average()

    # One tensor.

    def _seen(self, live: Live) -> tuple[int, Saved | None] | None:
        evidence, sources = self.evidence, self.evidence.sources[live]
        rival = self._rival(live)
        if sources:
            latest = [saved for saved in sources if saved.part.file is sources[-1].part.file]
            return self._with_source(live, min(latest, key=_is_not_for_training), rival)
        if live not in self._in_use and not (rival and _is_its_own(live, rival)):
            return None
        if rival and is_cast(rival.value, live.value):
            return _ROUNDED, rival
        if is_telling(live.value) and live.mark in evidence.loaded_at and not evidence.is_saved(live.value):
            # The script converted or sharded it on the way.
            return _UNKNOWN, None
        # The passes so far may have moved it.
        if live.changes and live.early is None and not is_trained(live):
            return None
        if rival and live.value.incidental and is_telling(live.first) and not live.is_average:
            # So may the script's own lines, as for the statistics of a rollout.
            return _UNKNOWN, None
        if rival:
            return self._lacking(rival)
        is_count_in_file = not is_tensor(live.value) and live.value.kind == "buffers" and evidence.is_saved(live.first)
        if not live.changes or live.value.incidental or is_count_in_file:
            return None
        return (_UNSAVED if self._is_nowhere(live) else _UNKNOWN), None

    def _lacking(self, saved: Saved) -> tuple[int, Saved]:
        is_filled_in_place = saved.part.file.kind == "dcp.load" and not saved.is_unread
        return (
            _LOST_AFTER if is_filled_in_place or mark_of(saved.value) in self.evidence.loaded_at else _IGNORED
        ), saved

    def _with_source(self, live: Live, source: Saved, rival: Saved | None) -> tuple[int, Saved | None] | None:
        if not is_telling(live.first):
            return None
        if source.part not in self._parts:
            return self._from_elsewhere(live, rival)
        if is_trained(live):
            is_wrong = (
                rival
                and rival.part.file is source.part.file
                and _is_not_for_training(source)
                and not _is_not_for_training(rival)
            )
            return (_OTHER_PART, rival) if is_wrong else (_SAME, source)
        sources = self.evidence.sources[live]
        own = [saved for saved in sources if _is_its_own(live, saved)]
        is_copy = mark_of(live.first) in self._trained_marks and len(sources) == 1 and not own
        if is_copy and rival and _is_its_own(live, rival):
            return self._lacking(rival)
        # An average that begins again as a copy of the weights, and then parts from them.
        parts_ways = live.changes and live.later and mark_of(live.later) not in self._later_marks
        if is_copy and parts_ways and (live.is_average or (live.holder.role == MODULE and not _trains(live))):
            return self._lacking(rival) if rival else (_UNSAVED, None)
        if source.part.role != TENSORS or _is_left_over(live, source):
            return None
        return _SAME, (own or [source])[-1]

    def _from_elsewhere(self, live: Live, rival: Saved | None) -> tuple[int, Saved | None] | None:
        """It has pretrained values, or a teacher's."""
        learns = live.holder.name in self._learning or (live.changes and live.value.kind == "weights")
        if rival and (learns or _is_its_own(live, rival)):
            return self._lacking(rival)
        is_left_out = live.changes and live.value.kind == "weights" and self._is_nowhere(live)
        return (_UNSAVED, None) if is_left_out else None

    def _rival(self, live: Live) -> Saved | None:
        """A tensor of its name and shape in the checkpoint, which training does not have."""
        if live.value.incidental and not (is_tensor(live.value) and (live.changes or live.is_average)):
            return None
        found = (saved for saved in self.evidence.namesakes(live) if saved.part in self._parts)
        free = [
            saved
            for saved in found
            if saved not in self.evidence.claimed and (saved.is_unread or is_telling(saved.value))
        ]
        free.sort(key=lambda saved: is_trained(live) and _is_not_for_training(saved))
        others = (saved for saved in free if saved not in self.evidence.sources[live])
        return next(others, self._by_shape.get(live))

    @functools.cached_property
    def _by_shape(self) -> dict[Live, Saved]:
        """Where a loader renames the keys, as peft does, a part may still be seen to be all the trained tensors."""
        evidence = self.evidence
        lacking = [live for live in evidence.trained if not evidence.sources[live] and is_tensor(live.value)]
        for part in evidence.saved(TENSORS) if not any(map(evidence.namesakes, lacking)) else ():
            free = [saved for saved in part.tensors if saved not in evidence.claimed]
            if sorted(map(_shape, free)) == sorted(map(_shape, lacking)):
                return dict(zip(sorted(lacking, key=_shape), sorted(free, key=_shape), strict=True))
        return {}

    def _is_nowhere(self, live: Live) -> bool:
        """Whether nothing that the run read can be this tensor in another form, as a whole is of its shard."""
        if not self._has_all_files or (is_trained(live) and live.holder.role == OPTIMIZER and self._has_masters):
            return False
        is_working_copy = _trains(live) and not is_trained(live)
        return not is_working_copy and self._spare_elements < math.prod(live.value.shape or ())

    @functools.cached_property
    def _spare_elements(self) -> int:
        evidence = self.evidence
        files = {id(file) for file in evidence.files if file.is_checkpoint and not evidence.is_pretrained(file)}
        parts = [
            part for part in evidence.parts if part.role == TENSORS and (id(part.file) in files or part in self._parts)
        ]
        spare = [saved.value for part in parts for saved in part.tensors if saved not in evidence.claimed]
        return sum(math.prod(value.shape or ()) for value in spare if is_telling(value))

    @functools.cached_property
    def _has_masters(self) -> bool:
        return any(_trains(live) and not is_trained(live) for live in self._tensors)

    @functools.cached_property
    def _has_all_files(self) -> bool:
        evidence = self.evidence
        known = {file.path for file in evidence.files}
        folders = {os.path.dirname(file.path) for file in evidence.checkpoint if file.path}
        read = (path for event in evidence.process.all(FilesRead) for path in event.sizes if path not in known)
        others = [path for path in read if path.endswith(_ARRAY_FILES) and os.path.dirname(path) in folders]
        return bool(evidence.checkpoint) and all(file.complete for file in evidence.checkpoint) and not others

    # A group of them.

    def _outcome(self, case: int, part: Part | None, pairs: Pairs) -> Outcome:
        lives = [live for live, _ in pairs]
        name = self._name_of(lives)
        kind = "buffers" if all(live.value.kind == "buffers" for live in lives) else "weights"
        kind = "attribute" if lives[0].value.incidental else kind
        if part is None:
            if case == _UNSAVED:
                return outcomes.never_saved(name, kind, self.evidence.checkpoint, self._instead(lives))
            return Outcome(name, kind, None, outcomes.NOT_COMPARED)
        if case == _SAME:
            return Outcome(_owner(lives[0]), kind, part, outcomes.REACHED)
        if case == _IGNORED:
            return outcomes.never_loaded(name, kind, part, self._instead(lives))
        if case == _ROUNDED:
            return self._rounded(name, kind, part, pairs)
        return self._replaced(case, name, kind, part, pairs)

    def _rounded(self, name: str, kind: str, part: Part, pairs: Pairs) -> Outcome:
        live, saved = pairs[0]
        assert saved is not None
        if not is_trained(live):
            return Outcome(name, kind, part, outcomes.REACHED)
        message = f"`{name}` trains in {live.value.dtype}, so {part_name(part)} is rounded from {saved.value.dtype}."
        fix = "Give the model the dtype that it trained in, or restore its master weights from the file."
        outcome = Outcome(name, kind, part, outcomes.CHANGED, message, fix, part.file.location)
        return outcome.lost_by(causes.LOADED_NARROW, saved.value.dtype, live.value.dtype)

    def _replaced(self, case: int, name: str, kind: str, part: Part, pairs: Pairs) -> Outcome:
        evidence, lives = self.evidence, [live for live, _ in pairs]
        marks = [mark_of(saved.value) for _, saved in pairs if saved]
        loaded = next((evidence.loaded_at[mark] for mark in marks if mark in evidence.loaded_at), None)
        place = next((place for place in map(evidence.removed_at, marks) if place.location), Place())
        if case == _OTHER_PART and loaded is None:
            outcome = outcomes.never_loaded(name, kind, part, self._instead(lives))
            outcome.cause = causes.LOADED_WRONGLY
            outcome.location = evidence.loaded_at.get(lives[0].mark, part.file).location
            return outcome
        is_as_new = any(is_telling(live.first) and mark_of(live.first) in evidence.before_load for live in lives)
        is_same_object = any(live.mark in evidence.made_in_place | set(marks) for live in lives) or loaded is None
        has_gone = is_far((saved.value, live.value) for live, saved in pairs if saved and live.value.kind != "buffers")
        is_from_elsewhere = any(evidence.sources[live] for live in lives)
        if is_from_elsewhere or is_as_new or has_gone or not is_same_object:
            return outcomes.overwritten(name, kind, part, loaded or part.file, place, self._instead(lives))
        return outcomes.changed(
            name, kind, part, f"`{name}` got {part_name(part)}, and has changed a little by the first step.", place
        )

    def _instead(self, lives: list[Live]) -> str:
        sources = [self.evidence.sources[live][-1] for live in lives if self.evidence.sources[live]]
        return f"It begins with the values of {part_name(sources[0].part)}." if sources else ""

    def _name_of(self, lives: list[Live]) -> str:
        """The innermost module or container that has them all."""
        if len(lives) == 1:
            return lives[0].name
        owner = _owner(lives[0])
        steps = [re.findall(r"\.\w+|\[[^\]]*\]", live.name.removeprefix(owner))[:-1] for live in lives]
        shared = "".join(shared_start(steps))
        return owner + shared if words_of(shared) else owner

    def _saved_as_average(self) -> Iterator[Outcome]:
        trained = [live for live in self.evidence.trained if is_telling(live.value) and live.changes]
        parts = [{saved.part for saved in self.evidence.sources[live]} for live in trained]
        in_all = sorted(set.intersection(*parts) if parts else (), key=lambda part: bool(EMA_NAME.search(part.key)))
        if len(in_all) > 1 and EMA_NAME.search(in_all[-1].key) and not EMA_NAME.search(in_all[0].key):
            message = (
                f"{part_name(in_all[0])} has the very weights of `{in_all[-1].key}`, so training goes on from those."
            )
            fix = "Unless the average was still a plain copy, it was swapped into the model for the save."
            yield Outcome(_owner(trained[0]), "weights", in_all[0], outcomes.REACHED, message, fix)

    def _ties(self) -> Iterator[Outcome]:
        for _, values in self.evidence.holders(MODULE):
            separate: dict[str, list[Live]] = collections.defaultdict(list)
            for live in values.values():
                if is_trained(live) and not live.value.tied_to and is_telling(live.value):
                    separate[live.mark].append(live)
            untied = (self._untied(lives[0], lives[1]) for lives in separate.values() if len(lives) > 1)
            yield from itertools.islice(filter(None, untied), 1)

    def _untied(self, first: Live, second: Live) -> Outcome | None:
        tied = (saved.part for saved in self.evidence.sources[first] if saved.value.tied_to)
        if (part := next((part for part in tied if part in self._parts), None)) is None:
            return None
        message = f"`{first.name}` and `{second.name}` are one tensor in {part_name(part)}, but train as two."
        location = self.evidence.loaded_at.get(first.mark, part.file).location
        outcome = Outcome(second.name, "structure", part, outcomes.CHANGED, message, TIES_FIX, location)
        return outcome.lost_by(TIES, "tied", "not tied")


def _may_be_state(live: Live) -> bool:
    return live.value.kind in ("weights", "buffers") or (
        bool(live.value.incidental) and is_tensor(live.value) and live.value.kind != "data"
    )


def _is_left_over(live: Live, source: Saved) -> bool:
    """Such as the loaded dict itself, or the variable of a loop over it."""
    if live.holder.role != VARIABLE:
        return live.value.kind == LOADED and not live.changes
    is_whole_part = not live.path and len(source.part.tensors) == 1
    return live.path.count("[") > 1 or not (live.changes or is_whole_part)


def _is_not_for_training(saved: Saved) -> bool:
    return bool(_NOT_FOR_TRAINING.search(saved.part.key))


def _trains(live: Live) -> bool:
    return bool(live.value.trainable and live.holder.ran)


def _owner(live: Live) -> str:
    if live.value.incidental:
        return without_items(live.name)
    return without_items(live.value.known_as) if live.value.known_as else live.holder.name


def _is_its_own(live: Live, saved: Saved) -> bool:
    """Whether the part is named after the tensor's owner, as `ema` is for `ema_model`."""
    are_averages = live.is_average and bool(EMA_NAME.search(".".join(saved.words)))
    return are_averages or words_of(_owner(live))[-1:] == words_of(saved.part.key)[-1:]


def _shape(item: Live | Saved) -> list[int]:
    return item.value.shape or []
