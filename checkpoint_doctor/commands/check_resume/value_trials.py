"""Finds which of the loose values that a resume lost affect training, in as few runs as it can.

All suspects are put into one run. Only if that changes training are they split, the likeliest first. A part whose run
is the same as that of the whole clears the rest, and also shows that runs repeat.
"""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ...analysis.state_diff.ranks import RankCheck, Unresolved, resumed_stretch
from ...analysis.state_diff.state import Mismatch
from ...analysis.state_diff.suspects import LENGTH, UNKNOWN, comes_closer, effect_of, holds_contents
from ...analysis.step_diff import RATE, STATE, compare_steps, first_real
from ...analysis.training_state import TrackedRun, tracked_ranks
from ...launch.recorded import Run
from ...recording.state_events import FAR_VALUE, FRESH_VALUE
from .doubts import Doubt, buffers_of, doubts_of, likelihood
from .failures import failure_of
from .hash_order import effect_of_order, is_beyond_chance, shows_another_order
from .ignored import Ignored
from .runs import Overrides

# They are tried like a value. No variable can have such a name.
_HASH_SEED, _GENERATORS = "the hash seed", "the generators"
# By each name, how likely it is to matter.
_Ranking = dict[str, int]


@dataclass
class _Trial:
    # Each rank's check, with its steps in this run.
    ranks: list[tuple[RankCheck, TrackedRun]]
    has_failed: bool

    def effect(self, bit_for_bit: bool) -> str | None:
        effects = (effect_of(check.resumed, steps, bit_for_bit) for check, steps in self.ranks)
        effect = next(filter(None, effects), None)
        return UNKNOWN if self.has_failed and effect in (None, LENGTH) else effect

    def is_like(self, others: list[TrackedRun], bit_for_bit: bool) -> bool:
        if self.has_failed or len(others) != len(self.ranks):
            return False
        pairs = zip(others, (steps for _, steps in self.ranks), strict=True)
        return all(steps.updates and effect_of(other, steps, bit_for_bit) is None for other, steps in pairs)


class ValueTrials:
    def __init__(
        self,
        checks: list[RankCheck],
        resume: Callable[[Overrides, bool], Run],
        runs_left: Callable[[], int],
        varies_hash_seed: bool,
        ignored: Ignored,
        harmless: set[str],
    ) -> None:
        """`resume` runs the resume command with other values, and with the fresh run's hash seed or not.

        The names in `harmless` are not tried, and those that are shown harmless are added to it.
        """
        self._harmless = harmless
        self.checks, self._resume, self._runs_left, self._ignored = checks, resume, runs_left, ignored
        self.notes: list[str] = []
        self._varies_hash_seed, self._keeps_hash_seed = varies_hash_seed, False
        # Whether two resumed runs are alike: bit for bit under True, and to within rounding under False.
        self._repeats: dict[bool, bool] = {}
        self._made: dict[tuple[str, frozenset[str]], _Trial] = {}
        self._ran_out = False

    @property
    def repeats(self) -> bool:
        return self._repeats.get(False, True)

    @property
    def _is_subtle(self) -> bool:
        """An effect as small as a GPU's rounding still shows, where the same run repeats bit for bit."""
        return not any(check.divergence for check in self.checks)

    def find_what_matters(self, keeps_runs: Callable[[], bool]) -> None:
        """`keeps_runs` says whether the runs that are left are just enough for a pair that settles the same doubts."""
        if not self._is_subtle:
            # First, since so much follows from a lost buffer that the trials may run out.
            self._settle_doubts([buffers_of(check) for check in self.checks])
            self._explain_divergence()
        doubts = [doubts_of(check) for check in self.checks]
        if self._is_subtle or any(doubt.is_unloaded for of_rank in doubts for doubt in of_rank) or not keeps_runs():
            self._settle_doubts(doubts)
        if self._ran_out:
            self.notes.append("The search stopped at --max-trials. With more trials it may name more.")

    # Where the runs diverge.

    def _explain_divergence(self) -> None:
        tried: set[str] = set()
        # What the first search finds may bring up other suspects.
        while not self._is_subtle and (ranking := {k: v for k, v in self._ranking().items() if k not in tried}):
            tried |= ranking.keys()
            effects = self._search(ranking, self._with_fresh_values, bit_for_bit=False)
            if _GENERATORS in ranking and not effects.pop(_GENERATORS, None):
                for check in self.checks:
                    check.generators_are_idle = True
            if effects.pop(_HASH_SEED, UNKNOWN) != UNKNOWN and self._keep_hash_seed():
                tried = {_HASH_SEED}
            else:
                self._confirm(effects)
        is_explained = any(check.state_diff.lost or check.generators or check.confirmed for check in self.checks)
        if not is_explained and not self._is_subtle and self._shown_to_repeat(bit_for_bit=False):
            self._try_constants()

    def _ranking(self) -> _Ranking:
        named = {pair.key for check in self.checks for item in check.confirmed for pair in item.pairs}
        ranking = {
            item.name: likelihood(item, check)
            for check in self.checks
            for item in check.suspects
            if all(pair.key not in named for pair in item.pairs)
        }
        first, last = max(ranking.values(), default=0) + 1, min(ranking.values(), default=0) - 1
        # A loader draws a seed that it may never use. The first batch is drawn before a trial can put a value in.
        steps = [difference.step for check in self.checks if (difference := check.divergence)]
        if any(check.generators for check in self.checks) and min(steps) > 1:
            ranking[_GENERATORS] = first
        if self._varies_hash_seed and not any(check.state_diff.lost for check in self.checks):
            ranking[_HASH_SEED] = first + 1 if any(map(shows_another_order, self.checks)) else last
        return ranking

    def _keep_hash_seed(self) -> bool:
        """Where the seed matters, all else is judged from the run that had the fresh one's."""
        trial = self._with_fresh_values([_HASH_SEED])
        if trial is None or trial.has_failed or len(trial.ranks) < len(self.checks):
            return False
        firsts = [(first_real(compare_steps(check.resumed, steps)), check.resumed) for check, steps in trial.ranks]
        if not any(first and is_beyond_chance(first, resumed) for first, resumed in firsts):
            return False
        if not any(effect_of_order(steps, check.resumed) for check, steps in trial.ranks):
            self.notes.append("The last digits depend on PYTHONHASHSEED, as those of a sum over a set of names do.")
            return False
        self._keeps_hash_seed, self._made = True, {}
        self.checks = [
            dataclasses.replace(check, resumed=steps, reordered=check.resumed, unresolved=[])
            for check, steps in trial.ranks
        ]
        return True

    def _try_constants(self) -> None:
        """Many are meant to differ, as the first epoch is. So one counts only if it brings the run closer."""
        # Other batches are reported as that, and not by the number of those to skip.
        if any(first.in_batch for check in self.checks if (first := check.divergence)):
            return
        ranking = {
            item.name: int(not item.pairs[0].fresh.is_count)
            for check in self.checks
            for item in check.state_diff.constants
        }
        names = _ranked(ranking)
        while len(names) > 1 and self._can_run():
            likely, others = _split(names, ranking)
            names = likely if self._brings_closer(likely) else others
        if len(names) == 1 and self._brings_closer(names):
            for check in self.checks:
                first = check.divergence
                kind = "scheduler" if first and first.what == RATE else "attribute"
                check.confirmed += [dataclasses.replace(item, kind=kind) for item in _suspects(check, names)]

    def _brings_closer(self, names: list[str]) -> bool:
        trial = self._with_fresh_values(names)
        return trial is not None and any(comes_closer(item.fresh, item.resumed, steps) for item, steps in trial.ranks)

    def _confirm(self, effects: dict[str, str]) -> None:
        for check in self.checks:
            for suspect in _suspects(check, list(effects)):
                effect, pair = effects[suspect.name], suspect.pairs[0]
                if effect == UNKNOWN:
                    check.unresolved.append(Unresolved(suspect, is_untried=True))
                elif effect == "attribute" or (effect == "data" and holds_contents(pair.fresh.value)):
                    check.confirmed.append(suspect)
                elif effect != LENGTH:
                    check.confirmed.append(dataclasses.replace(suspect, kind=effect))
                # A script may well count only the steps that are left, but it would not load that count first.
                elif check.finder.restored_at(pair):
                    check.confirmed.append(suspect)

    # Values that have had no effect so far.

    def _settle_doubts(self, doubts: list[list[Doubt]]) -> None:
        """Those of each rank. One run shows all of them harmless, and more are made only where one is not."""
        doubts = [[doubt for doubt in of_rank if not self._ignored.covers(doubt.name)] for of_rank in doubts]
        doubts = [[doubt for doubt in of_rank if not doubt.was_cleared(self._harmless)] for of_rank in doubts]
        ranking = {
            doubt.name: 100 * doubt.is_unloaded + likelihood(doubt.mismatch, check)
            for check, of_rank in zip(self.checks, doubts, strict=True)
            for doubt in of_rank
            if doubt.can_be_tried
        }
        # Where the runs have the same gradients, their kernels repeat.
        if is_steady := not any(item.what != STATE for check in self.checks for item in check.differences):
            self._repeats[True] = True
        untouched: set[str] = set()

        def with_far_values(names: list[str]) -> _Trial | None:
            chosen = [[doubt.mismatch for doubt in of_rank if doubt.name in names] for of_rank in doubts]
            if (trial := self._run(names, chosen, FAR_VALUE)) is None:
                return None
            for check, steps in trial.ranks:
                of_rank = doubts[self.checks.index(check)]
                untouched.update(item.name for item in of_rank if item.name in names and item.was_left(check, steps))
            # What a script does after its last step, such as a plot, need not survive these values.
            is_short = any(len(steps.updates) < len(check.resumed.updates) for check, steps in trial.ranks)
            return _Trial(trial.ranks, trial.has_failed and (is_short or len(trial.ranks) < len(self.checks)))

        effects = self._search(ranking, with_far_values, is_steady)
        self._harmless |= ranking.keys() - effects.keys() - untouched
        self._try_subtle_effects({name: ranking[name] for name in effects})
        for check, of_rank in zip(self.checks, doubts, strict=True):
            for doubt in of_rank:
                effect = effects.get(doubt.name) or (UNKNOWN if doubt.name in untouched else None)
                _settle(check, doubt, effect, self._ran_out)

    def _try_subtle_effects(self, candidates: _Ranking) -> None:
        """Those that training depends on may be what passed for rounding."""
        suspects = {suspect.name for check in self.checks for suspect in check.suspects if self._is_subtle}
        ranking = {name: rank for name, rank in candidates.items() if name in suspects}
        effects = self._search(ranking, self._with_fresh_values, bit_for_bit=True)
        self._confirm({name: effect for name, effect in effects.items() if effect != UNKNOWN})

    # The search.

    def _search(
        self, ranking: _Ranking, run: Callable[[list[str]], _Trial | None], bit_for_bit: bool
    ) -> dict[str, str]:
        """The effect of each name that has one. It is UNKNOWN where the runs do not repeat, or ran out."""

        def within(names: list[str], whole: _Trial | None) -> dict[str, str]:
            if whole is None:
                return dict.fromkeys(names, UNKNOWN)
            effect = whole.effect(bit_for_bit)
            if effect is None or whole.is_like([check.fresh for check in self.checks], bit_for_bit):
                self._repeats.setdefault(bit_for_bit, True)
            if effect is None:
                return {}
            if len(names) == 1:
                return {names[0]: effect if self._shown_to_repeat(bit_for_bit) else UNKNOWN}
            likely, others = _split(names, ranking)
            if (part := run(likely)) is None:
                return dict.fromkeys(names, UNKNOWN)
            if part.effect(bit_for_bit) is None:
                return within(likely, part) | within(others, whole)
            # A run that ended early does not show what the others would have done.
            if effect != LENGTH and not whole.has_failed and part.is_like([s for _, s in whole.ranks], bit_for_bit):
                self._repeats.setdefault(bit_for_bit, True)
                return within(likely, part)
            if not self._shown_to_repeat(bit_for_bit):
                return dict.fromkeys(names, UNKNOWN)
            return within(likely, part) | within(others, run(others))

        names = _ranked(ranking)
        return within(names, run(names) if self.repeats else None) if names else {}

    def _shown_to_repeat(self, bit_for_bit: bool) -> bool:
        """An effect proves nothing if the same run comes out differently each time."""
        if bit_for_bit not in self._repeats and (trial := self._with_fresh_values([])):
            self._repeats[bit_for_bit] = trial.effect(bit_for_bit) is None
        return self._repeats.get(bit_for_bit, False)

    def _with_fresh_values(self, names: list[str]) -> _Trial | None:
        chosen = [_suspects(check, names) + check.generators * (_GENERATORS in names) for check in self.checks]
        return self._run(names, chosen, FRESH_VALUE)

    def _can_run(self) -> bool:
        self._ran_out |= self._runs_left() < 1
        return not self._ran_out

    def _run(self, names: list[str], by_rank: list[list[Mismatch]], how: str) -> _Trial | None:
        """None once there are no more runs."""
        key = how, frozenset(names)
        if key not in self._made and self._can_run():
            overrides = {
                str(check.rank): [
                    [pair.resumed.holder.name, pair.resumed.path, pair.fresh.holder.name, pair.fresh.path, how]
                    for suspect in suspects
                    for pair in suspect.pairs
                    if pair.resumed
                ]
                for check, suspects in zip(self.checks, by_rank, strict=True)
            }
            # With none, the probe follows the load's lines, so that this run can take the first one's place.
            run = self._resume({} if names == [_HASH_SEED] else overrides, self._keeps_hash_seed or _HASH_SEED in names)
            ranks = tracked_ranks(run.recording)
            shared = [check for check in self.checks if check.rank in ranks]
            steps = [(check, resumed_stretch(ranks[check.rank], check.fresh)) for check in shared]
            self._made[key] = _Trial(steps, bool(failure_of(run)))
        return self._made.get(key)


def _ranked(ranking: _Ranking) -> list[str]:
    return sorted(ranking, key=lambda name: -ranking[name])


def _split(names: list[str], ranking: _Ranking) -> tuple[list[str], list[str]]:
    """The likeliest of ranked names, but no more than half, and the others."""
    likeliest = list(itertools.takewhile(lambda name: ranking[name] == ranking[names[0]], names))
    count = min(len(likeliest), len(names) // 2)
    return names[:count], names[count:]


def _suspects(check: RankCheck, names: list[str]) -> list[Mismatch]:
    return [item for item in check.state_diff.suspects + check.state_diff.constants if item.name in names]


def _settle(check: RankCheck, doubt: Doubt, effect: str | None, ran_out: bool) -> None:
    if any(item.name == doubt.name for item in check.confirmed):
        return
    if doubt.is_lost(effect):
        kind = "scheduler" if effect == "scheduler" else "buffers" if doubt.mismatch.kind == "buffers" else "attribute"
        check.confirmed.append(dataclasses.replace(doubt.mismatch, kind=kind))
    elif not doubt.is_harmless(effect):
        # Where the runs diverge, much differs. What no trial got to is worth only a note.
        is_untried = effect == UNKNOWN and ran_out and check.divergence is not None and not doubt.is_unloaded
        check.unresolved.append(Unresolved(doubt.mismatch, None if effect == UNKNOWN else effect, is_untried))
