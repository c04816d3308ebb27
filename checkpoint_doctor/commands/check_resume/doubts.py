"""Chooses the values that differ with no effect so far, and says what would settle each.

One that the checkpoint holds, or that training changes, may act after the compared steps. It counts as harmless only
if the code that keeps it ran in those steps, and a value far from both runs' changed nothing.
"""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...analysis.state_diff.causes import OVERWRITTEN
from ...analysis.state_diff.ranks import RankCheck, Unresolved
from ...analysis.state_diff.state import Mismatch, ValuePair
from ...analysis.state_diff.suspects import LENGTH, UNKNOWN, holds_contents, is_batch, is_filled_slowly, was_carried
from ...analysis.state_diff.wording import contrast
from ...analysis.training_state import NamedValue, TrackedRun, differs_in
from ...base.findings import Finding, finding
from ...base.text import counted, quoted
from ...recording import state_events as events
from ...recording.events import ProcessStart
from ...recording.reader import Process

# A duration is no more than a float, so only its name tells it from the best loss so far.
_DURATIONS = frozenset({"time", "timer", "runtime", "elapsed", "duration", "seconds", "secs", "dt", "eta"})
_LOGS = frozenset({"loss", "losses", "meter", "metric", "metrics", "log", "logs", "history", "acc", "correct"})
_NUMBER = re.compile(r"-?\d[\d.]*(e[+-]?\d+)?|-?inf|nan")


@dataclass
class Doubt:
    mismatch: Mismatch
    # Whether it was saved and never loaded.
    is_unloaded: bool = False
    # Whether a trial with no effect would show it harmless.
    can_be_cleared: bool = False
    can_be_tried: bool = True
    # Whether the only question is if the other batches are made from it.
    is_buffer: bool = False

    @property
    def name(self) -> str:
        return self.mismatch.name

    def is_lost(self, effect: str | None) -> bool:
        """An effect alone is no proof: a count since the resume is meant to differ."""
        return effect == "data" if self.is_buffer else self.is_unloaded and effect not in (None, UNKNOWN)

    def is_harmless(self, effect: str | None) -> bool:
        return self.can_be_cleared and (effect is None or (self.is_buffer and effect != UNKNOWN))

    def was_cleared(self, harmless: set[str]) -> bool:
        """By an earlier trial, in which the far values of these names changed nothing."""
        return self.can_be_cleared and self.name in harmless

    def was_left(self, check: RankCheck, trial: TrackedRun) -> bool:
        """Whether a trial could not replace it. The two runs have already tried a container at two lengths."""
        pairs = [pair for pair in self.mismatch.pairs if not _is_container(pair.fresh)]
        return bool(pairs) and not any(differs_in(pair.key, check.resumed.first, trial.first) for pair in pairs)


def likelihood(item: Mismatch, check: RankCheck) -> int:
    """That it is what training depends on. It decides only the order of the trials."""
    pair, first = item.pairs[0], next(iter(check.differences), None)
    if _is_timer(pair.fresh):
        return -1
    signs = (
        # What first came out differently belongs to the same object.
        first is not None and any(holder == item.holder for holder, _ in first.keys),
        pair.fresh.is_count,
        not _is_container(pair.fresh) and not _LOGS.intersection(re.split(r"[\W_]+", item.name.lower())),
    )
    was_reset = check.finder.cause_of(item).name == OVERWRITTEN
    return 4 * (was_reset + was_carried(item, check.fresh)) + 2 * differs_in(pair.key, *check.last_states) + sum(signs)


def doubts_of(check: RankCheck) -> list[Doubt]:
    if not (check.fresh.updates and check.resumed.updates):
        return []
    if check.divergence:
        # Much differs only because the runs do.
        doubts = list(_saved_counts(check))
    else:
        doubts = [*_loose_values(check), *_counts_that_drift(check), *_never_used(check)]
    named = {item.name for item in check.confirmed}
    return [doubt for doubt in doubts if doubt.name not in named]


def _loose_values(check: RankCheck) -> Iterator[Doubt]:
    fresh, last = check.fresh, check.last_states
    # On a GPU, what passed for rounding may be their doing.
    subtle = {item.name for item in check.suspects}
    for item in check.state_diff.suspects + check.state_diff.positions:
        lasting = [pair for pair in item.pairs if differs_in(pair.key, *last) and not _is_timer(pair.fresh)]
        unloaded = [pair for pair in lasting if _is_unloaded(pair, check)]
        own = [pair for pair in lasting if pair.fresh.holder.is_users and pair not in unloaded]
        changing = [pair for pair in own if fresh.changes_in_training(pair.key)]
        if unloaded:
            # A count that was worth saving may well be read only once in an epoch.
            is_clear = all(_was_exercised(pair, check) and not pair.fresh.is_count for pair in unloaded)
            yield Doubt(Mismatch(item.kind, unloaded), is_unloaded=True, can_be_cleared=is_clear)
        if changing:
            is_clear = all(_was_exercised(pair, check) for pair in changing)
            yield Doubt(Mismatch(item.kind, changing), can_be_cleared=is_clear)
        elif own and item.name in subtle:
            yield Doubt(Mismatch(item.kind, own), can_be_cleared=True)


def _counts_that_drift(check: RankCheck) -> Iterator[Doubt]:
    """They begin alike, as early stopping's patience does where only the best loss was forgotten."""
    fresh, resumed = check.last_states
    if check.differences:
        return
    for key, entry in check.fresh.first.items():
        is_own = entry.value.incidental and entry.holder.is_users and entry.is_count
        drifts = key in resumed and differs_in(key, fresh, resumed) and fresh[key].is_count
        if is_own and drifts and not differs_in(key, check.fresh.first, check.resumed.first):
            yield Doubt(Mismatch("attribute", [ValuePair(key, entry, check.resumed.first[key])]), can_be_cleared=True)


def _never_used(check: RankCheck) -> Iterator[Doubt]:
    """Nothing in the compared steps touched them, so no trial would show anything."""
    state_diff, finder = check.state_diff, check.finder
    # A DataLoader draws a seed as it starts, whether or not it has a use for it.
    has_loader = any("DataLoader" in entry.holder.class_name for entry in check.fresh.first.values())
    generators = [
        item
        for item in state_diff.idle_generators
        if check.fresh.changes_in_training(item.pairs[0].key) or finder.was_saved(item.pairs[0])
        if not (has_loader and item.name == "torch.default_generator")
    ]
    modules = [item for item in state_diff.unused if finder.was_saved(item.pairs[0])]
    constants = [item for item in state_diff.constants if _is_forgotten_constant(item.pairs[0], check)]
    return (Doubt(item, can_be_tried=False) for item in generators + modules + constants)


def _is_forgotten_constant(pair: ValuePair, check: RankCheck) -> bool:
    """As a seed that was drawn at the start is. The others are arguments, or say where the resume begins."""
    given = _numbers_given(check.fresh.process) ^ _numbers_given(check.resumed.process)
    if given or not pair.fresh.holder.is_users or _is_timer(pair.fresh) or pair.fresh.value.digest in ("0", "1"):
        return False
    return check.finder.was_saved(pair) and not check.finder.states_of(pair.key)


def _saved_counts(check: RankCheck) -> Iterator[Doubt]:
    for item in check.state_diff.suspects:
        pairs = [pair for pair in item.pairs if pair.fresh.is_count and _is_held(pair, check)]
        counts = Mismatch(item.kind, [pair for pair in pairs if not check.finder.restored_at(pair)])
        if counts.pairs and was_carried(counts, check.fresh):
            is_unloaded = all(_is_unloaded(pair, check) for pair in counts.pairs)
            yield Doubt(counts, is_unloaded, can_be_cleared=not is_unloaded)


def buffers_of(check: RankCheck) -> list[Doubt]:
    """The arrays of one replay buffer are lost together, and are tried together."""
    if not any(item.in_batch and not item.is_rounding for item in check.differences):
        return []
    by_holder: dict[str, Mismatch] = {}
    for item in check.state_diff.suspects:
        pair = item.pairs[0]
        # A framework's private tables of metrics fill slowly too.
        if pair.fresh.is_private and pair.fresh.value.shape is None:
            continue
        if is_batch(item, check.fresh) or not is_filled_slowly(item, check.fresh):
            continue
        # One that was restored differs only by what the first step has added.
        if not check.finder.restored_at(pair):
            pairs = item.pairs if pair.fresh.value.shape else [pair]
            by_holder.setdefault(item.holder, dataclasses.replace(item, pairs=[])).pairs += pairs
    # The first batch is drawn before a trial can put a value in.
    can_be_cleared = check.resumed.updates[-1].step > 1
    return [Doubt(item, can_be_cleared=can_be_cleared, is_buffer=True) for item in by_holder.values()]


def _is_held(pair: ValuePair, check: RankCheck) -> bool:
    """Whether the checkpoint holds it. A framework saves much that it never means to load."""
    holder = pair.fresh.holder
    if pair.resumed is None or not check.finder.was_saved(pair):
        return False
    is_named_by_script = holder.name.isidentifier() and holder.role != events.SCHEDULER
    has_restarted = pair.fresh.is_count and not differs_in(pair.key, check.fresh.at_start, check.resumed.first)
    return holder.is_users or (is_named_by_script and has_restarted and check.fresh.changes_in_stretch(pair.key))


def _is_unloaded(pair: ValuePair, check: RankCheck) -> bool:
    return _is_held(pair, check) and not _another_has_the_count(pair, check)


def _another_has_the_count(pair: ValuePair, check: RankCheck) -> bool:
    """The saved number may be that of a count which agrees, or the start from which this one counts."""
    if pair.resumed is None or not (pair.fresh.is_count and pair.resumed.is_count):
        return False
    count = pair.fresh.value.digest
    gap = str(int(count) - int(pair.resumed.value.digest))
    keys = {key for save in check.saves for key in save.contents.get(count, ()) if events.OWNER_MARK not in key}
    # The other has an entry of its own.
    if pair.fresh.last_word in keys and len(keys) > 1:
        return False
    for key, entry in check.resumed.first.items():
        agrees = not differs_in(key, check.fresh.first, check.resumed.first)
        is_twin = agrees and entry.value.digest == count and check.fresh.changes_in_stretch(key)
        is_start = not agrees and entry.value.digest == gap and check.fresh.is_constant(key)
        if entry.value.kind == "attribute" and entry.holder.is_users and (is_twin or is_start):
            return True
    return False


def _was_exercised(pair: ValuePair, check: RankCheck) -> bool:
    """A list that grows once in an epoch is a log, and so is a text."""
    is_log = _is_container(pair.fresh) or pair.fresh.value.digest.startswith(("'", '"'))
    return is_log or check.fresh.changes_in_stretch(pair.key) or check.resumed.changes_in_stretch(pair.key)


def _is_container(entry: NamedValue) -> bool:
    return entry.is_list or (entry.value.shape is None and holds_contents(entry.value))


def _is_timer(entry: NamedValue) -> bool:
    is_fraction = entry.value.shape is None and _NUMBER.fullmatch(entry.value.digest) and not entry.is_count
    words = entry.last_word.lower().split("_")
    return bool(entry.value.is_clock or (is_fraction and _DURATIONS.intersection(words)))


def _numbers_given(process: Process) -> set[str]:
    words = (word.rpartition("=")[2] for start in process.all(ProcessStart) for word in start.argv)
    return set(filter(_NUMBER.fullmatch, words))


def ended_early(check: RankCheck) -> bool:
    """Whether the resumed run has fewer steps left than the fresh one, though no argument says so."""
    is_shorter = len(check.resumed.updates) < len(check.fresh.updates)
    return is_shorter and _numbers_given(check.resumed.process) <= _numbers_given(check.fresh.process)


def explain_unresolved(item: Unresolved, check: RankCheck) -> Finding:
    mismatch, pair, finder = item.mismatch, item.mismatch.pairs[0], check.finder
    steps = counted(max((update.step for update in check.resumed.updates), default=0), "step")
    message, fix = contrast(mismatch, pair), f"Save `{mismatch.name}`, and set it again when resuming."
    place = finder.save_place
    if not differs_in(pair.key, check.fresh.first, check.resumed.first):
        message = f"`{mismatch.name}` is the same in both runs as the first step begins, but not after {steps}."
        others = quoted(other.name for other in check.lasting)
        fix = "Save and restore what it is worked out from." + (f" These differ: {others}." if others else "")
    elif finder.was_saved(pair):
        message += " The checkpoint holds it."
        fix, place = f"Set `{mismatch.name}` from the checkpoint when resuming.", finder.load_place
    if item.effect:
        what = "when training ends" if item.effect == LENGTH else "training"
        message += f" Another value there changes {what}, so the runs may part after the {steps} that were compared."
    else:
        message += f" Whether training depends on it was not seen in the {steps} that were compared."
    return finding("runs-diverge", message, fix, None, place.location, mismatch.name)
