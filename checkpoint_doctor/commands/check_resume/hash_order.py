"""Explains a resume that depends on the order of a set of strings, which is another in each process."""

from ...analysis.state_diff import causes
from ...analysis.state_diff.ranks import RankCheck
from ...analysis.state_diff.wording import Explained
from ...analysis.step_diff import INPUTS, Difference, compare_steps, differ_only_in_last_digits, first_real
from ...analysis.training_state import Key, NamedValue, TrackedRun, differs_in
from ...analysis.values import differs
from ...base.results import Lost
from ...base.text import quoted


def is_beyond_chance(first: Difference, run: TrackedRun) -> bool:
    """On a GPU, noise may pass for a real difference in the later steps of one run and not of the next."""
    return first.step == 1 or first.in_batch or not run.updates[0].on_gpu


def shows_another_order(check: RankCheck) -> bool:
    """Whether a list, a tensor or a numbering that training never changes is another in the resumed run."""
    return any(
        _is_renumbered(key, check.fresh, check.resumed)
        or ((entry.is_list or entry.value.shape) and differs(entry.value, other.value))
        for key, entry in check.fresh.first.items()
        if entry.value.incidental and (other := check.resumed.first.get(key)) and check.fresh.is_constant(key)
    )


def effect_of_order(one: TrackedRun, other: TrackedRun) -> str | None:
    """The kind of what differs between two resumed runs with different hash seeds. None for the order of a sum."""
    first = first_real(compare_steps(one, other))
    if first is None:
        return None
    if first.what == INPUTS and first.in_batch:
        return "attribute" if any(_is_renumbered(key, one, other) for key in one.first) else "data"
    return None if all(map(differ_only_in_last_digits, one.updates, other.updates)) else "attribute"


def lost_to_order(check: RankCheck) -> list[Explained]:
    kind = effect_of_order(check.resumed, check.reordered) if check.reordered else None
    if kind is None:
        return []
    names = [entry.name for entry in _reordered_tables(check)]
    shown = f" It decides {quoted(names)}." if names else ""
    message = (
        "Training depends on the order of a set of strings, or on their hash, which is another in each Python "
        f"process.{shown} The resumed run trains differently when only PYTHONHASHSEED is changed."
    )
    fix = "Use sorted(...) where a set becomes a list or gets numbered. Or save the result, and load it when resuming."
    name = names[0] if names else "PYTHONHASHSEED"
    lost = Lost(name, kind, None, "one order", "another order", causes.HASH_ORDER)
    code = "runs-diverge" if kind == "data" else "state-lost"
    return [Explained.of(lost, code, message, fix)]


def _reordered_tables(check: RankCheck) -> list[NamedValue]:
    """The lists and numberings that training never changes, and that the hash seed does."""
    assert check.reordered is not None
    same, other = check.resumed, check.reordered
    return [
        entry
        for key, entry in same.first.items()
        if entry.holder.is_users and check.fresh.is_constant(key)
        if _is_renumbered(key, same, other) or (entry.is_list and differs_in(key, same.first, other.first))
    ]


def _is_renumbered(key: Key, one: TrackedRun, other: TrackedRun) -> bool:
    return key in other.first and one.first[key].value.numbering != other.first[key].value.numbering
