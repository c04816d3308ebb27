"""Finds where a value was lost, from what the save held and from what each line of the resume changed."""

import collections
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ...recording.events import Place
from ...recording.state_events import CHANGE, MODULE, OWNER_MARK, PICKLE_MARK, VARIABLE, FileUse, Inventory, Save, Value
from ..training_state import Key, NamedValue, TrackedRun, changes_of, differs_in
from ..values import is_rounded, sample_pairs
from .frameworks import framework_of
from .state import DETACHED, STALE, Mismatch, ValuePair
from .suspects import is_counting

NEVER_SAVED, NEVER_LOADED, SAVED_WRONGLY = "never-saved", "never-loaded", "saved-wrongly"
SAVED_NARROW, LOADED_NARROW, LOADED_WRONGLY = (
    "saved-with-less-precision",
    "loaded-with-less-precision",
    "loaded-wrongly",
)
OVERWRITTEN, CHANGED_AFTER_SAVE, CONVERTED = "overwritten", "changed-after-save", "converted"
MADE_DIFFERENTLY, HASH_ORDER, SHARED_BY_RANKS = "made-differently", "hash-order", "shared-by-ranks"
NOT_SEEN, NOT_RESTORED = "not-seen", "not-restored"
_PICKLES = (".pkl", ".pickle", ".zip")
# Any file may hold these by chance.
_COMMON_DIGESTS = frozenset({"0", "1", "-1", "True", "False", "None", "[]", "#0", "no data"})


@dataclass
class Cause:
    name: str
    # The value that shows it.
    pair: ValuePair
    place: Place
    # Where it was loaded before it was overwritten.
    loaded_at: Place | None = None
    # The narrower dtype, or the name of the value that took its place.
    detail: str = ""


@dataclass
class _Change:
    place: Place
    value: Value | None


class CauseFinder:
    def __init__(self, fresh: TrackedRun, resumed: TrackedRun, saves: list[Save]) -> None:
        """`saves` are those of all ranks."""
        self.fresh, self.resumed, self.saves = fresh, resumed, saves
        self.save_place: Place = fresh.save or next(iter(saves), Place())
        # The one that made the save, if any did.
        self.framework = framework_of(self.save_place.via, [file for save in saves for file in save.files])
        self.load_place: Place = next((use for use in resumed.process.all(FileUse) if use.is_saved), Place())

    @functools.cached_property
    def _history(self) -> dict[Key, list[_Change]]:
        """Each value as the first file was opened, and then each change."""
        history: dict[Key, list[_Change]] = {}
        snapshots = [item for item in self.resumed.process.all(Inventory) if item.point == CHANGE]
        for snapshot, values in changes_of(snapshots, self.fresh.reference):
            for key, value in values.items():
                changes = history.setdefault(key, [] if snapshot is snapshots[0] else [_Change(snapshots[0], None)])
                if not changes or changes[-1].value != value:
                    changes.append(_Change(_place_of(snapshot, changes), value))
        # What the first step found is the last word. No line was seen to make it so.
        for key, entry in self.resumed.first.items():
            last = history[key][-1].value if key in history else None
            if last and last.digest != entry.value.digest:
                history[key].append(_Change(Place(), entry.value))
        return history

    @property
    def saw_every_line(self) -> bool:
        return self.resumed.stretch is not None and self.resumed.stretch.called_from is not None

    def last_change(self, key: Key, aspect: Callable[[Value | None], object] = lambda value: value) -> Place | None:
        steps = itertools.pairwise(self._history.get(key, []))
        places = [after.place for before, after in steps if aspect(before.value) != aspect(after.value)]
        return places[-1] if places else None

    def first_seen(self, key: Key) -> Place:
        """The line after which a value was there, unless it was before the first load."""
        changes = self._history.get(key, [])
        return changes[1].place if changes[1:] and changes[0].value is None else Place()

    def restored_at(self, pair: ValuePair) -> Place | None:
        """The line after which the value was right, if it ever was."""
        right = {pair.fresh.value.digest, self._at_save(pair).digest}
        changes = self._history.get(pair.key, [])[1:]
        return next((change.place for change in changes if change.value and change.value.digest in right), None)

    def set_to_other_saved_value(self, pair: ValuePair) -> Place | None:
        """The line that gave it a value from the save, though not its own."""
        changes = self._history.get(pair.key, [])[1:]
        saved = (item for item in changes if item.value and self._is_saved(item.value, pair.fresh))
        return next((change.place for change in saved), None)

    def _began_right(self, pair: ValuePair) -> bool:
        first = self._history[pair.key][0].value
        return first is not None and first.digest == pair.fresh.value.digest

    def _changed_after_it_was_built(self, key: Key) -> bool:
        return len({change.value.digest for change in self._history.get(key, []) if change.value}) > 1

    def _loaded_at(self, pair: ValuePair) -> Place | None:
        """Like `restored_at`, but an object may just as well be built with the right number."""
        place = self.restored_at(pair)
        if place is None or pair.fresh.holder.role == VARIABLE or pair.fresh.value.digest.startswith("#"):
            return place
        earlier = itertools.takewhile(lambda change: change.place is not place, self._history[pair.key])
        return place if any(change.value for change in earlier) else None

    def changed_in_the_step(self, pair: ValuePair) -> bool:
        """Whether it is a setting that was right until the first pass, and wrong by the update."""
        is_setting = pair.fresh.value.kind == "optimizer-settings" and pair.key in self.fresh.first
        return is_setting and not differs_in(pair.key, self.fresh.first, self.resumed.first)

    def _at_save(self, pair: ValuePair) -> Value:
        return self.fresh.at_save.get(pair.key, pair.fresh).value

    def was_saved(self, pair: ValuePair) -> bool:
        """A count is often saved as that of the next step."""
        values = [self._at_save(pair), *([pair.fresh.value] if pair.fresh.value.digest.isdecimal() else [])]
        return any(self._is_saved(value, pair.fresh) for value in values)

    def states_of(self, key: Key) -> set[str]:
        """The digests that the resumed run gave a value, from its first load until its first step."""
        return {change.value.digest for change in self._history.get(key, [])[1:] if change.value}

    def _is_in_the_save(self, value: Value) -> bool:
        return any(value.digest in save.contents for save in self.saves)

    def _is_saved(self, value: Value, entry: NamedValue) -> bool:
        places = [key.rpartition(OWNER_MARK) for save in self.saves for key in save.contents.get(value.digest, ())]
        is_rare = value.digest not in _COMMON_DIGESTS
        if value.digest.startswith("#") and is_rare:
            return bool(places)
        # Adam's count of steps is not the script's own.
        keys = [key.lower().strip("_") for owner, _, key in places if owner in ("", entry.holder.role)]
        word = entry.last_word.lower().strip("_")
        # The saved `step` is that of the live `step`, and not also that of `local_step`.
        keys = [key for key in keys if key == word or (key, value.digest) not in self._agreeing]
        return any(_are_alike(word, key) if key else is_rare for key in keys)

    @functools.cached_property
    def _agreeing(self) -> set[tuple[str, str]]:
        """The name and the saved digest of each of the script's own values that is the same in both runs."""
        return {
            (entry.last_word.lower().strip("_"), self.fresh.at_save.get(key, entry).value.digest)
            for key, entry in self.fresh.first.items()
            if entry.value.kind == "attribute" and entry.holder.is_users and entry.last_word
            if not differs_in(key, self.fresh.first, self.resumed.first)
        }

    def cause_of(self, mismatch: Mismatch) -> Cause:
        """The one that most of its values have. Tensors are surer evidence than numbers."""
        tensors = [pair for pair in mismatch.pairs if pair.fresh.value.digest.startswith("#")]
        causes = [self._cause(pair) for pair in tensors or mismatch.pairs]
        most_common = collections.Counter(cause.name for cause in causes).most_common(1)[0][0]
        return max((cause for cause in causes if cause.name == most_common), key=lambda cause: underflows(cause.pair))

    def went_on_counting(self, pair: ValuePair) -> bool:
        """Whether it is a count that both runs have raised from its saved value, only not equally far."""
        saved, resumed = self._at_save(pair).digest, pair.resumed_value
        if resumed is None or saved in ("0", pair.fresh.value.digest) or not is_counting([saved, resumed.digest]):
            return False
        return self.was_saved(pair) or self.restored_at(pair) is not None

    def was_set_back(self, pair: ValuePair) -> bool:
        """Whether it is a count that was seen to have its saved value, and is now lower."""
        saved, resumed = self._at_save(pair).digest, pair.resumed_value
        is_lower = resumed is not None and resumed.digest != saved and is_counting([resumed.digest, saved])
        return is_lower and self.restored_at(pair) is not None

    @property
    def bypasses_framework(self) -> bool:
        """Whether the resume reads a framework's checkpoint, but not by the call that restores all of it."""
        fresh, resumed = ({entry.value.kind for entry in run.first.values()} for run in (self.fresh, self.resumed))
        return "optimizer-state" in fresh - resumed or self.load_place.via != self.save_place.via

    def is_partly_restored(self, mismatch: Mismatch) -> bool:
        """Whether other trained values under the same name did arrive."""
        inside = (f"{mismatch.name}.", f"{mismatch.name}[")
        return any(
            entry.value.stepped and entry.name.startswith(inside) and self.fresh.changes_in_training(key)
            for key, entry in self.fresh.first.items()
            if not differs_in(key, self.fresh.first, self.resumed.first)
        )

    def spoiled_source(self, mismatch: Mismatch) -> Mismatch | None:
        """The container from which the fresh run took these values after its save, if the resume damaged that."""
        taken = [pair for pair in mismatch.pairs if self._at_save(pair).digest != pair.fresh.value.digest]
        digests = {pair.fresh.value.digest for pair in taken} - _COMMON_DIGESTS
        pairs = [
            ValuePair(key, entry, self.resumed.first[key])
            for key, entry in self.fresh.at_save.items()
            if entry.value.incidental and entry.value.shape and entry.value.digest in digests
            if key in self.resumed.first and differs_in(key, self.fresh.at_save, self.resumed.first)
        ]
        source = Mismatch(mismatch.kind, [pair for pair in pairs if pair.key[0] == pairs[0].key[0]])
        return source if pairs and self.cause_of(source).name == OVERWRITTEN else None

    def _cause(self, pair: ValuePair) -> Cause:
        at_save, resumed = self._at_save(pair), pair.resumed_value
        changed_at = self.last_change(pair.key, lambda value: value and value.digest)
        restored_at, loaded_at = self.restored_at(pair), self._loaded_at(pair)
        was_saved = self._is_saved(at_save, pair.fresh)
        if twin := self._bound_anew(pair):
            return Cause(DETACHED, pair, self.last_change(twin) or self.load_place)
        if resumed and resumed.digest == at_save.digest != pair.fresh.value.digest and (was_saved or restored_at):
            return Cause(CHANGED_AFTER_SAVE, pair, loaded_at or self.save_place, loaded_at)
        if resumed and resumed.digest == pair.fresh.value.digest:
            return Cause(CONVERTED, pair, self.last_change(pair.key) or self.load_place)
        if restored_at:
            seen_at = None if changed_at is restored_at or self.changed_in_the_step(pair) else changed_at
            return Cause(OVERWRITTEN, pair, seen_at or Place(), loaded_at)
        if resumed and (cause := self._wrong_value(pair, resumed, changed_at, was_saved)):
            return cause
        if self.changed_in_the_step(pair):
            return Cause(OVERWRITTEN, pair, Place())
        if changed_at and self._began_right(pair):
            return Cause(OVERWRITTEN, pair, changed_at)
        if resumed and not resumed.shape and self.fresh.is_constant(pair.key) and resumed.kind == "attribute":
            return Cause(MADE_DIFFERENTLY, pair, changed_at or Place())
        if was_saved and (elsewhere := self._loaded_elsewhere(pair)):
            return elsewhere
        if self.was_saved(pair):
            return self._never_loaded(pair, changed_at)
        if changed_at and pair.fresh.value.kind == "optimizer-settings":
            return Cause(LOADED_WRONGLY, pair, changed_at)
        # A number may be saved under any key, and only its load would show that.
        if not self.saw_every_line and not at_save.digest.startswith("#") and self._is_in_the_save(at_save):
            return Cause(NOT_SEEN, pair, Place())
        if at_save.incidental and pair.fresh.last_word != "training" and self._has_pickles:
            return Cause(NOT_RESTORED, pair, self.load_place)
        return Cause(NEVER_SAVED, pair, self.save_place)

    @functools.cached_property
    def _has_pickles(self) -> bool:
        """As files, or as bytes in a file. Of what plain pickle writes, only tensors are seen."""
        in_files = (file.endswith(_PICKLES) for save in self.saves for file in save.files)
        return any(in_files) or any(digest.startswith(PICKLE_MARK) for save in self.saves for digest in save.contents)

    def _never_loaded(self, pair: ValuePair, changed_at: Place | None) -> Cause:
        """It may as well have been loaded and changed again, by lines that were not followed."""
        if not self.saw_every_line or (changed_at and not changed_at.location):
            return Cause(NOT_SEEN, pair, Place())
        return Cause(NEVER_LOADED, pair, self.load_place)

    def _bound_anew(self, pair: ValuePair) -> Key | None:
        """Where a trained tensor's name now leads to the right values, in a tensor that its optimizer does not have."""
        name, right = pair.fresh.value.known_as, {pair.fresh.value.digest, self._at_save(pair).digest}
        loose = ((key, entry) for key, entry in self.resumed.first.items() if name and entry.value.incidental)
        return next((key for key, entry in loose if entry.name == name and entry.value.digest in right), None)

    def _wrong_value(self, pair: ValuePair, resumed: Value, changed_at: Place | None, was_saved: bool) -> Cause | None:
        narrow = next((save.narrow[resumed.digest] for save in self.saves if resumed.digest in save.narrow), None)
        # Samples that are all alike say nothing of how the rest differs.
        is_unlike = any(a != b for a, b in sample_pairs(self._at_save(pair), resumed))
        if resumed.digest.startswith("#") and is_unlike and is_rounded(self._at_save(pair), resumed):
            if narrow and (original := self._in_a_running_module(resumed.digest)):
                # Master weights that the resume makes anew from the model's.
                return Cause(NEVER_SAVED, pair, self.save_place, detail=original.name)
            if narrow:
                return Cause(SAVED_NARROW, pair, self.save_place, detail=narrow)
            if was_saved:
                return Cause(LOADED_NARROW, pair, changed_at or self.load_place, detail=resumed.dtype or "")
        if resumed.digest in _COMMON_DIGESTS or not self._is_saved(resumed, pair.fresh):
            return None
        # A value that no line changed may be in the file by chance: an EMA begins as a copy of the initial weights.
        if self._history and not changed_at:
            return None
        others = (
            entry for entry in (self.fresh.at_save or self.fresh.first).values() if entry.value.digest == resumed.digest
        )
        other = next((entry for entry in others if entry.value.kind == resumed.kind and resumed.shape), None)
        if was_saved and self._has_read_every_file:
            return Cause(LOADED_WRONGLY, pair, changed_at or self.load_place, detail=other.name if other else "")
        if other and not was_saved and self.fresh.is_constant(pair.key):
            return Cause(MADE_DIFFERENTLY, pair, changed_at or Place(), detail=other.name)
        if other and not was_saved and not self._was_saved_in_its_place(other, pair):
            return Cause(NEVER_SAVED, pair, self.save_place, detail=other.name)
        return Cause(SAVED_WRONGLY, pair, self.save_place, detail=other.name if other else "")

    def _in_a_running_module(self, digest: str) -> NamedValue | None:
        running = {
            key for key, entry in self.fresh.at_update.items() if entry.holder.role == MODULE and entry.holder.ran
        }
        return next(
            (entry for key, entry in self.fresh.first.items() if key in running and entry.value.digest == digest), None
        )

    def _was_saved_in_its_place(self, other: NamedValue, pair: ValuePair) -> bool:
        """As an average is for the model, or one model for both. Otherwise the resume only copies the other's entry."""
        if pair.fresh.value.stepped and not other.value.stepped:
            return True
        key_lists = (save.contents.get(other.value.digest, []) for save in self.saves)
        return any(len(set(keys)) < len(keys) for keys in key_lists)

    @property
    def _has_read_every_file(self) -> bool:
        """Saved values are not recorded by file, so only then is one sure to have been loaded."""
        read = {use.path for use in self.resumed.process.all(FileUse) if use.is_saved}
        suffixes = {path.rpartition(".")[2] for path in read}
        return all(file in read for save in self.saves for file in save.files if file.rpartition(".")[2] in suffixes)

    def _loaded_elsewhere(self, pair: ValuePair) -> Cause | None:
        """Into an object that was then replaced under another name, or into the wrong one."""
        value = self._at_save(pair)
        if not value.digest.startswith("#") or value.digest in _COMMON_DIGESTS or pair.fresh.holder.role == VARIABLE:
            return None
        for key, change in self._by_digest.get(value.digest, ()):
            own, other = self.fresh.first.get(key), self.resumed.first.get(key)
            if key[0] == pair.key[0] or not change.value or change.value.kind != value.kind:
                continue
            names = [other.holder.name, *other.holder.aliases] if other else [key[0]]
            # What only the resume has, in a container, is the checkpoint itself.
            name = next((name for name in names if own or not ("[" in name or value.incidental)), None)
            if name is None or (own and own.value.digest == value.digest):
                continue
            if other and other.value.digest == value.digest and not self._changed_after_it_was_built(pair.key):
                return Cause(
                    STALE if other.holder.role == MODULE and not own else NEVER_LOADED, pair, change.place, detail=name
                )
            return Cause(OVERWRITTEN, pair, self.last_change(pair.key) or Place(), change.place)
        return None

    @functools.cached_property
    def _by_digest(self) -> dict[str, list[tuple[Key, _Change]]]:
        found: dict[str, list[tuple[Key, _Change]]] = {}
        for key, changes in self._history.items():
            for change in changes[1:]:
                if change.value:
                    found.setdefault(change.value.digest, []).append((key, change))
        return found


def _place_of(snapshot: Inventory, earlier: list[_Change]) -> Place:
    """After lines that were not looked at, only one that was seen to change this value before can be named."""
    if not snapshot.missed or snapshot.missed == [snapshot.location]:
        return snapshot
    return earlier[-1].place if earlier[1:] and earlier[-1].place.location in snapshot.missed else Place()


def _are_alike(name: str, key: str) -> bool:
    """A letter or two are in any word."""
    shorter, longer = sorted((name, key), key=len)
    return shorter in (longer if len(shorter) > 2 else [longer, *longer.split("_")])


def underflows(pair: ValuePair) -> int:
    """How many of the sampled elements became zero."""
    return sum(a != 0 and b == 0 for a, b in sample_pairs(pair.fresh.value, pair.resumed_value))
