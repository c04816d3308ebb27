"""Judges one resume, over all its ranks."""

import dataclasses

from ...analysis.processes import on_ranks
from ...analysis.state_diff.causes import SHARED_BY_RANKS
from ...analysis.state_diff.ranks import WHOLE_KINDS, RankCheck, Unresolved, compared_names
from ...analysis.state_diff.suspects import comes_with_the_batch
from ...analysis.state_diff.wording import Explained
from ...analysis.step_diff import INPUTS, STATE, compare_steps, first_real
from ...analysis.training_state import TrackedRun
from ...base.findings import Finding, by_importance, finding
from ...base.results import Lost, ResumeCheck, StepLoss
from ...base.text import counted, first_sentences, quoted
from ...launch.recorded import Run
from .doubts import ended_early, explain_unresolved
from .failures import SEE_THE_ERROR, failure_finding, failure_of, first_error
from .ignored import Ignored
from .losses import losses_of, lost_over_ranks


def judge(
    checks: list[RankCheck], resumed: Run, repeats: bool, ignored: Ignored, misfits: list[Finding]
) -> ResumeCheck:
    """`repeats` is false if a second resumed run differed."""
    first, failure = checks[0], failure_of(resumed)
    saved_at = first.fresh.steps_done
    result = ResumeCheck(saved_at_step=saved_at, findings=list(misfits))
    result.steps_compared = min(_steps_compared(check) for check in checks)
    result.compared = compared_names(first.fresh.first or first.fresh.at_save, first.resumed.first)
    _gather(result, {check.rank: losses_of(check, checks) for check in checks})
    result.losses = _losses(first)
    has_accepted = ignored.leave_out(result)
    differences = [check.differences for check in checks]
    differences += [compare_steps(check.fresh, check.reordered) for check in checks if check.reordered]
    real = list(filter(None, map(first_real, differences)))
    if counting := real or [item for check in checks if check.confirmed for item in check.differences]:
        result.first_divergent_step = saved_at + min(difference.step for difference in counting)
    if failure:
        # A load that raised has said why.
        is_explained = misfits and not all(check.resumed.first for check in checks)
        result.findings += [] if is_explained else [_failure(checks, resumed, result)]
    elif real and not result.lost and not has_accepted:
        result.findings.append(_unexplained(checks, saved_at, repeats))
    for check in checks:
        check.unresolved = [item for item in check.unresolved if not ignored.covers(item.mismatch.name)]
    unresolved = _unresolved(result, checks)
    result.findings += [explain_unresolved(item, check) for check, item in unresolved if not item.is_untried]
    result.findings = by_importance(result.findings)
    result.exact, result.verdict = _conclusion(result, checks, failure, repeats)
    if result.exact:
        # Whatever did not fit, nothing that training uses was lost by it.
        result.findings = [dataclasses.replace(item, severity="info") for item in result.findings]
    if has_accepted and not result.lost and not failure and result.first_divergent_step:
        result.verdict = (
            f"The resume after step {saved_at:,} loses only what --ignore accepts. The runs diverge at step "
            f"{result.first_divergent_step:,}, which may hide other faults."
        )
    elif result.exact and ignored.met:
        result.verdict = f"Apart from {ignored.accepted}, t{result.verdict[1:]}"
    result.notes = _notes(result, checks, ignored)
    return result


def first_verdict(checks: list[RankCheck], ignored: Ignored) -> str:
    """What the first two runs show, which no further trial takes back."""
    saved_at = checks[0].fresh.steps_done
    lost = (item.lost for check in checks for item in losses_of(check, checks))
    if state := [item.name for item in lost if _is_state(item) and not ignored.covers(item.name)]:
        return _loses_state(saved_at, state) + "."
    if differences := [difference for check in checks if (difference := check.divergence)]:
        first = min(differences, key=lambda difference: difference.step)
        is_whole = not any(check.state_diff.lost for check in checks)
        restores = "restores the weights and the optimizer, but " if is_whole else ""
        generators = quoted(item.name for check in checks for item in check.generators)
        how = {STATE: "", INPUTS: ", which gets other inputs"}.get(first.what, f", first in the {first.what}")
        sentence = f"The resume after step {saved_at:,} {restores}diverges at step {saved_at + first.step:,}{how}."
        return f"{sentence} These generators differ: {generators}." if generators else sentence
    compared = counted(min(map(_steps_compared, checks)), "step")
    return f"The {compared} after step {saved_at:,} agree. Some values differ, and must yet be shown harmless."


def _loses_state(saved_at: int, names: list[str]) -> str:
    return f"The resume after step {saved_at:,} loses state: {quoted(names)}"


def _losses(check: RankCheck) -> list[StepLoss]:
    fresh, resumed = _loss_by_step(check.fresh), _loss_by_step(check.resumed)
    steps = sorted(fresh.keys() | resumed.keys()) if resumed else []
    return [StepLoss(check.fresh.steps_done + step, fresh.get(step), resumed.get(step)) for step in steps]


def _loss_by_step(run: TrackedRun) -> dict[int, float]:
    """The sum over each step's backward passes, without a gradient scaler's factor."""
    losses: dict[int, float] = {}
    for number, update in enumerate(run.updates):
        state = run.after.get(number) or run.after.get(number - 1, {})
        scales = (item.value for item in state.values() if (item.value.kind, item.last_word) == ("scaler", "scale"))
        scale = next((float(value.digest) for value in scales), 1.0) or 1.0
        if update.losses:
            losses[update.step] = losses.get(update.step, 0.0) + sum(update.losses) / scale
    return losses


def _is_state(lost: Lost) -> bool:
    return lost.kind not in WHOLE_KINDS or lost.cause == SHARED_BY_RANKS


def _unresolved(result: ResumeCheck, checks: list[RankCheck]) -> list[tuple[RankCheck, Unresolved]]:
    """Each once, and none that is named as lost."""
    found = {item.mismatch.name: (check, item) for check in reversed(checks) for item in check.unresolved}
    return [item for name, item in found.items() if all(lost.name != name for lost in result.lost)]


def _steps_compared(check: RankCheck) -> int:
    return max((one.step for one, _ in zip(check.fresh.updates, check.resumed.updates, strict=False)), default=0)


def _gather(result: ResumeCheck, by_rank: dict[int, list[Explained]]) -> None:
    result.lost = lost_over_ranks({rank: [item.lost for item in losses] for rank, losses in by_rank.items()})
    findings = {id(item.lost): item.findings for losses in by_rank.values() for item in losses}
    for lost in result.lost:
        result.findings += [on_ranks(item, lost.ranks, by_rank) for item in findings[id(lost)]]


def _failure(checks: list[RankCheck], resumed: Run, result: ResumeCheck) -> Finding:
    raised = first_error(resumed)
    if state := [item.name for item in result.lost if _is_state(item)]:
        fix = f"Put `{state[0]}` right first. It differed from the fresh run's when this happened."
    elif raised and raised.message.startswith("UnpicklingError:"):
        fix = (
            "If the checkpoint holds objects of your own classes, allow them with add_safe_globals, "
            "or load with weights_only=False. `ckpt-doctor inspect` lists them."
        )
    elif raised and raised.message.startswith("FileNotFoundError:"):
        fix = "Check that the resume reads only files that exist by the time of the fresh command's save."
    elif raised and raised.location and not checks[0].resumed.first:
        fix = f"It failed at {raised.location}, before its first step. Make what is loaded there fit what was saved."
    else:
        fix = f"No state that was compared explains this. {SEE_THE_ERROR}"
    return failure_finding(resumed, fix)


def _unexplained(checks: list[RankCheck], saved_at: int, repeats: bool) -> Finding:
    difference = min(filter(None, (check.divergence for check in checks)), key=lambda item: item.step)
    what = f"`{''.join(difference.keys[0])}`" if difference.keys else f"the {difference.what}"
    message = (
        f"The runs diverge at step {saved_at + difference.step:,}, first in {what}, though no state that was "
        "compared explains it."
    )
    if not repeats:
        message += " Two runs of the resume command also differ from each other."
        return finding("runs-diverge", message, "Seed every generator, and turn on deterministic algorithms.")
    labels = [item for check in checks for item in check.state_diff.suspects if comes_with_the_batch(item, check.fresh)]
    if labels:
        name = labels[0].name
        message += f" `{name}`, which comes with each batch, differs."
        return finding("runs-diverge", message, f"Look at how `{name}` is made, and at any numbering of classes.")
    fix = (
        "Look at the labels, at arguments that differ between the two commands, and at state that is held in a "
        "generator function, an iterator, a worker process or compiled code."
    )
    return finding("runs-diverge", message, fix)


def _conclusion(
    result: ResumeCheck, checks: list[RankCheck], failure: str | None, repeats: bool
) -> tuple[bool | None, str]:
    after = f"after step {result.saved_at_step:,}"
    state = [item.name for item in result.lost if _is_state(item)]
    if state:
        fails = ", and the resumed run fails" if failure else ""
        return False, f"{_loses_state(result.saved_at_step or 0, state)}{fails}."
    if failure:
        why = f" {first_sentences(result.findings[0].message)}." if result.findings[0].code != "state-lost" else ""
        return False, f"The resume {after} fails.{why}"
    if not result.steps_compared:
        return (
            None,
            f"The weights and the optimizer's state are restored {after}. Whether the resume is exact cannot be told.",
        )
    unresolved = quoted(item.mismatch.name for _, item in _unresolved(result, checks))
    doubt = f"Not shown to be harmless: the difference in {unresolved}."
    if result.lost:
        kinds = {item.kind for item in result.lost}
        what = " and ".join(text for kind, text in (("data", "batches"), ("rng", "random numbers")) if kind in kinds)
        if unresolved:
            return False, f"The run is not the same {after}: it gets other {what}. {doubt}"
        return False, f"The state is whole {after}, but the run is not the same: it gets other {what}."
    if step := result.first_divergent_step:
        sentence = f"The state that was compared is whole {after}, but the runs diverge at step {step:,}."
        return (False if repeats else None), f"The runs diverge at step {step:,}. {doubt}" if unresolved else sentence
    if unresolved:
        return None, f"Whether the resume {after} is exact cannot be told. {doubt}"
    if any(map(ended_early, checks)):
        ends = f"It ends after {counted(result.steps_compared, 'step')}, where the fresh run goes on."
        return None, f"Whether the resume {after} is exact cannot be told. {ends}"
    following = counted(result.steps_compared, "step")
    if any(check.differences for check in checks):
        return (
            True,
            f"The resume is exact: the state {after} agrees bit for bit, and the next {following} to within rounding.",
        )
    return True, f"The resume is exact: the state {after} and the next {following} agree bit for bit."


def _notes(result: ResumeCheck, checks: list[RankCheck], ignored: Ignored) -> list[str]:
    notes = []
    first = checks[0]
    if not first.fresh.updates:
        notes.append(
            "The fresh command ended with its save, so no step could be compared, nor the generators, the data or "
            "loose values. Let it train past a save."
        )
    if first.fresh.first and first.resumed.first:
        named = {item.name for item in result.lost} | {item.mismatch.holder for item in first.unresolved}
        named |= {item.mismatch.name for item in first.unresolved}
        lasting = [item for item in first.lasting if item.name not in named and not ignored.covers(item.name)]
        if lasting and result.steps_compared and not first.divergence:
            notes.append(
                f"These differ too, but changed nothing in {counted(result.steps_compared, 'step')}: "
                f"{quoted((item.name for item in lasting), 8)}."
            )
        other_batch = any(item.in_batch and item.step == 1 and not item.is_rounding for item in first.differences)
        if other_batch and result.lost and all(map(_is_state, result.lost)):
            notes.append(
                "The first resumed step also gets other inputs, which may be made from what was lost. Check again "
                "once that is restored."
            )
        if unused := [item.holder for item in first.state_diff.unused if item.holder not in named]:
            notes.append(f"These modules differ, but neither ran nor changed: {quoted(unused)}.")
    if untried := [item.mismatch.name for _, item in _unresolved(result, checks) if item.is_untried]:
        notes.append(f"These differ too, and it could not be told whether they affect training: {quoted(untried, 8)}.")
    if any(item.is_rounding for check in checks for item in check.differences) and result.exact:
        notes.append(
            "The later steps differ by rounding, as they do between any two runs whose kernels add in no fixed order."
        )
    partial = [entry for entry in first.fresh.first.values() if entry.value.is_partial]
    if partial:
        names = quoted(entry.name for entry in partial)
        notes.append(f"These are so large that only their size and their beginning were compared: {names}.")
    if not all(check.fresh.is_complete and check.resumed.is_complete for check in checks):
        notes.append("The script holds more objects than the search follows, so some loose values were not compared.")
    return notes
