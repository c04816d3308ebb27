"""Finds which of the loose values that a resume lost affect training."""

import dataclasses
import os
from collections.abc import Callable

from ...analysis.state_diff.ranks import RankCheck, Unresolved, resumed_stretch
from ...analysis.state_diff.state import Mismatch
from ...analysis.state_diff.suspects import LENGTH, UNKNOWN, comes_closer, effect_of, holds_contents
from ...analysis.step_diff import RATE, STATE, compare_steps, first_real
from ...analysis.training_state import TrackedRun, tracked_ranks
from ...launch.recorded import Run
from ...recording.state_events import FAR_VALUE, FRESH_VALUE
from .doubts import Doubt, buffers_of, doubts_of
from .hash_order import effect_of_order, is_beyond_chance
from .runs import ResumeRuns, failure_of

_MOST_TRIALS = 12
_Trials = list[tuple[RankCheck, TrackedRun]]


class ValueTrials:
    """Resumes again with other values put in, and halves them until each culprit stands alone."""

    def __init__(self, runs: ResumeRuns, checks: list[RankCheck]) -> None:
        self.runs, self.checks = runs, checks
        self.notes: list[str] = []
        self._left = _MOST_TRIALS
        # None until a second resumed run has shown it.
        self._repeats: bool | None = None

    @property
    def repeats(self) -> bool:
        return self._repeats is not False

    @property
    def _is_subtle(self) -> bool:
        """An effect as small as a GPU's rounding still shows, where the same run repeats bit for bit."""
        return not any(check.divergence for check in self.checks)

    def find_what_matters(self) -> None:
        self._try_hash_seed()
        if not self._is_subtle:
            # First, since so much follows from a lost buffer that the trials may run out.
            self._settle_doubts([buffers_of(check) for check in self.checks])
            self._explain_divergence()
        self._settle_doubts([doubts_of(check) for check in self.checks])

    def _explain_divergence(self) -> None:
        self._try_generators()
        named = {pair.key for check in self.checks for item in check.confirmed for pair in item.pairs}
        suspects = (suspect for check in self.checks for suspect in check.suspects)
        names = list(dict.fromkeys(item.name for item in suspects if all(pair.key not in named for pair in item.pairs)))
        effect = self._effect(names) if names else None
        is_explained = any(check.state_diff.lost or check.generators for check in self.checks)
        # An effect proves nothing if the same run comes out differently each time.
        if self._repeats is None and (effect or not (names or is_explained)):
            self._repeats = self._effect([]) is None
        if effect and self.repeats:
            self._confirm(self._narrow_down(names, effect, self._effect))
        elif effect:
            self._confirm(dict.fromkeys(names, UNKNOWN))
        if self.repeats and not is_explained and not any(check.confirmed for check in self.checks):
            self._try_constants()

    def _settle_doubts(self, doubts: list[list[Doubt]]) -> None:
        """Those of each rank. One run shows all of them harmless, and more are made only where one is not."""
        names = list(dict.fromkeys(doubt.name for of_rank in doubts for doubt in of_rank if doubt.can_be_tried))
        # Where the runs have the same gradients, their kernels repeat.
        is_steady = not any(item.what != STATE for check in self.checks for item in check.differences)
        untouched: set[str] = set()

        def far_effect(names: list[str]) -> str | None:
            chosen = [[doubt.mismatch for doubt in of_rank if doubt.name in names] for of_rank in doubts]
            trials, has_failed = self._run_with(chosen, FAR_VALUE)
            for check, trial in trials:
                of_rank = doubts[self.checks.index(check)]
                untouched.update(item.name for item in of_rank if item.name in names and item.was_left(check, trial))
            # What a script does after its last step, such as a plot, need not survive these values.
            is_short = len(trials) < len(self.checks) or any(len(b.updates) < len(a.resumed.updates) for a, b in trials)
            return _first_effect(trials, has_failed and is_short, bit_for_bit=is_steady)

        effects: dict[str, str] = {}
        if names and (effect := far_effect(names) if self.repeats else UNKNOWN):
            if self._repeats is None and not is_steady:
                self._repeats = self._effect([], bit_for_bit=False) is None
            effects = self._narrow_down(names, effect, far_effect) if self.repeats else dict.fromkeys(names, UNKNOWN)
        self._try_subtle_effects(list(effects))
        for check, of_rank in zip(self.checks, doubts, strict=True):
            for doubt in of_rank:
                _settle(check, doubt, effects.get(doubt.name) or (UNKNOWN if doubt.name in untouched else None))

    def _try_subtle_effects(self, candidates: list[str]) -> None:
        """Those that training depends on may be what passed for rounding."""
        suspects = {suspect.name for check in self.checks for suspect in check.suspects}
        names = [name for name in candidates if name in suspects and self._is_subtle]
        if names and (effect := self._effect(names)) and self._effect([]) is None:
            self._confirm(self._narrow_down(names, effect, self._effect))

    def _try_hash_seed(self) -> None:
        """Where the seed matters, all else is judged from the run that had the fresh one's."""
        if self._is_subtle or "PYTHONHASHSEED" in os.environ or any(check.state_diff.lost for check in self.checks):
            return
        run = self.runs.resume_with_the_fresh_hash_seed()
        ranks = self._ranks_in(run)
        if failure_of(run) or len(ranks) < len(self.checks):
            return
        firsts = [(first_real(compare_steps(check.resumed, trial)), check.resumed) for check, trial in ranks]
        if not any(first for first, _ in firsts):
            self._repeats = True
        if not any(first and is_beyond_chance(first, resumed) for first, resumed in firsts):
            return
        self._repeats = self._effect([]) is None
        if not self.repeats:
            return
        if any(effect_of_order(trial, check.resumed) for check, trial in ranks):
            self.runs.keep_the_fresh_hash_seed()
            self.checks = [dataclasses.replace(check, resumed=trial, reordered=check.resumed) for check, trial in ranks]
        else:
            self.notes.append("The last digits depend on PYTHONHASHSEED, as those of a sum over a set of names do.")

    def _try_generators(self) -> None:
        """A loader draws a seed that it may never use. The first batch is drawn before a trial can put a value in."""
        names = [item.name for check in self.checks for item in check.generators]
        differences = [difference for check in self.checks if (difference := check.divergence)]
        if names and all(difference.step > 1 for difference in differences) and self._effect(names) is None:
            for check in self.checks:
                check.generators_are_idle = True

    def _try_constants(self) -> None:
        """Many are meant to differ, as the first epoch is. So one counts only if it brings the run closer."""
        # Other batches are reported as that, and not by the number of those to skip.
        if any(first.in_batch for check in self.checks if (first := check.divergence)):
            return
        names = list(dict.fromkeys(item.name for check in self.checks for item in check.state_diff.constants))
        while len(names) > 1 and self._left > 1:
            half = names[: len(names) // 2]
            names = half if self._brings_closer(half) else names[len(half) :]
        if len(names) == 1 and self._left > 0 and self._brings_closer(names):
            for check in self.checks:
                first = check.divergence
                kind = "scheduler" if first and first.what == RATE else "attribute"
                check.confirmed += [dataclasses.replace(item, kind=kind) for item in self._suspects(check, names)]

    def _suspects(self, check: RankCheck, names: list[str]) -> list[Mismatch]:
        differing = check.state_diff.suspects + check.state_diff.generators + check.state_diff.constants
        return [item for item in differing if item.name in names]

    def _brings_closer(self, names: list[str]) -> bool:
        return any(comes_closer(check.fresh, check.resumed, trial) for check, trial in self._trial(names)[0])

    def _effect(self, names: list[str], bit_for_bit: bool = True) -> str | None:
        return _first_effect(*self._trial(names), bit_for_bit=bit_for_bit and self._is_subtle)

    def _trial(self, names: list[str]) -> tuple[_Trials, bool]:
        return self._run_with([self._suspects(check, names) for check in self.checks], FRESH_VALUE)

    def _run_with(self, by_rank: list[list[Mismatch]], how: str) -> tuple[_Trials, bool]:
        """Each rank with its steps in the trial, and whether the trial failed."""
        self._left -= 1
        overrides = {
            str(check.rank): [
                [pair.resumed.holder.name, pair.resumed.path, pair.fresh.holder.name, pair.fresh.path, how]
                for suspect in suspects
                for pair in suspect.pairs
                if pair.resumed
            ]
            for check, suspects in zip(self.checks, by_rank, strict=True)
        }
        run = self.runs.resume(overrides)
        return self._ranks_in(run), bool(failure_of(run))

    def _ranks_in(self, run: Run) -> _Trials:
        ranks = tracked_ranks(run.recording)
        return [
            (check, resumed_stretch(ranks[check.rank], check.fresh)) for check in self.checks if check.rank in ranks
        ]

    def _narrow_down(self, names: list[str], effect: str, trial: Callable[[list[str]], str | None]) -> dict[str, str]:
        """The effect of each name that has one, given that of all together."""
        if len(names) == 1:
            return {names[0]: effect}
        if self._left < 2:
            return dict.fromkeys(names, UNKNOWN)
        first, second = names[: len(names) // 2], names[len(names) // 2 :]
        first_effect = trial(first)
        effects = self._narrow_down(first, first_effect, trial) if first_effect else {}
        # If the first half did nothing, the effect came from the second.
        second_effect = trial(second) if first_effect else effect
        return effects | (self._narrow_down(second, second_effect, trial) if second_effect else {})

    def _confirm(self, effects: dict[str, str]) -> None:
        for check in self.checks:
            for suspect in self._suspects(check, list(effects)):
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


def _first_effect(trials: _Trials, has_failed: bool, bit_for_bit: bool) -> str | None:
    effects = (effect_of(check.resumed, trial, bit_for_bit) for check, trial in trials)
    effect = next(filter(None, effects), None)
    return UNKNOWN if has_failed and effect in (None, LENGTH) else effect


def _settle(check: RankCheck, doubt: Doubt, effect: str | None) -> None:
    if any(item.name == doubt.name for item in check.confirmed):
        return
    if doubt.is_lost(effect):
        kind = "scheduler" if effect == "scheduler" else "buffers" if doubt.mismatch.kind == "buffers" else "attribute"
        check.confirmed.append(dataclasses.replace(doubt.mismatch, kind=kind))
    elif not doubt.is_harmless(effect):
        check.unresolved.append(Unresolved(doubt.mismatch, None if effect == UNKNOWN else effect))
