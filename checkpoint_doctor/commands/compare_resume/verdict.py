"""The verdict, findings and recommendation of compare-resume, for a workload and for a user's commands alike."""

import dataclasses
from collections.abc import Container, Iterator

from ...analysis.config_diff import NEEDED_LATER
from ...analysis.memory_diff.host import EXTRA_HOST_MEMORY, OR_RUN
from ...analysis.need.crash import crash_sentences, last_crash
from ...analysis.need.replayed import why_not_replayed
from ...analysis.run.killed import KILLED_WHILE_LOADING
from ...analysis.tolerance import NOT_OF_RESUMING, cost, tolerance
from ...base.findings import Finding, by_importance, finding, other_losses
from ...base.results import Cause, Comparison, Trial
from ...base.strategies import AS_WRITTEN
from ...base.text import first_sentences, format_size, listing
from ...fixes.release import Release
from ...fixes.run import Run
from .causes import LAYOUT, against_fresh, cause_findings, with_causes
from .evidence import Evidence

_CPU_NOTE = "Measured on the CPU: sizes are tensor bytes. Reserved memory and allocator layout exist only on a GPU."
_MAKE_COMPARABLE = (
    "Make both commands train on batches of the same size. If both ask for the same, see whether the resume takes its "
    "settings from the checkpoint. The other findings hold as they are."
)
# Their fix is about the comparison itself, and is nothing that a trial could test.
_PROCEDURAL = ("trial-failed", "not-comparable", "nothing-recorded")
# Whatever the causes say, these are gone once the gap is.
_OF_THE_GAP = ("out-of-memory", KILLED_WHILE_LOADING, "checkpoint-retained", "load-peak")
_HOST_COPIES = "host-copies"
_NOT_FORECAST = "Not seen: a fresh start, and so whether the resume sets the model up in another way."
_SUGGESTION = "A suggestion, not tried: "


def judge(evidence: Evidence) -> Comparison:
    fresh = against_fresh(evidence.fresh, evidence.fresh)
    explained = [with_causes(measured, evidence.fresh) for measured in evidence.resumes]
    resumes = [trial for trial, _ in explained]
    fixes = [with_causes(measured, evidence.fresh)[0] for measured in evidence.fixes]
    result = Comparison(
        device=evidence.device,
        workload=evidence.workload,
        trials=[fresh, *resumes, *fixes],
        memory_limit_bytes=evidence.memory_limit_bytes,
        environment=dict(evidence.environment),
        notes=[*evidence.notes, *_cache_notes(fresh, resumes)],
    )
    if evidence.device == "cpu" and fresh.status != "skipped":
        result.notes.append(_CPU_NOTE)
    for measured in [evidence.fresh, *evidence.resumes][:2]:
        if reason := why_not_replayed(measured.process):
            result.notes.append(f"{measured.trial.strategy}: {reason} Reserved memory stands in for it.")
    # A fix that does not fit is only one that did not help.
    trials = [*resumes, *(fix for fix in fixes if fix.status != "oom")]
    was_killed = any(item.code == KILLED_WHILE_LOADING for item in evidence.findings)
    findings = [*_failures(fresh, trials[1:] if was_killed else trials), *evidence.findings]
    if fresh.status != "ok" and not fresh.is_forecast:
        what = "runs out of memory" if fresh.status == "oom" else "failed"
        result.verdict = f"The fresh start itself {what}, so there is nothing to compare resuming with."
    elif evidence.not_comparable:
        caveat = f"The two runs are not comparable: {'; '.join(evidence.not_comparable)}."
        costly = [trial for trial in resumes if trial.status == "ok" and cost(trial) > tolerance(fresh)]
        if costly:
            caveat += f" With that, resuming {_gap(costly[0], fresh)} more {memory_name(evidence.device)}."
        findings += cause_findings(evidence, fresh, explained)
        serious = [item for item in by_importance(findings) if item.severity != "info"]
        result.verdict = " ".join([caveat, *_first_of(serious)])
        extra_bytes = cost(costly[0]) if costly else None
        findings.append(finding("not-comparable", caveat, _MAKE_COMPARABLE, extra_bytes))
    else:
        costly = [trial for trial in resumes if trial.removes_extra is False]
        subject = min(costly, key=lambda trial: bool(trial.caveat), default=None)
        result.subject = subject.strategy if subject else None
        findings += cause_findings(evidence, fresh, explained)
        result.verdict = _verdict(evidence, fresh, resumes, subject, by_importance(findings))
        best = _best(fresh, resumes, fixes)
        if best and best[0].strategy != AS_WRITTEN:
            result.recommended, result.fix = best[0].strategy, best[0].code
            result.tied = [trial.strategy for trial in best[1:]]
        elif fixes and not resumes[0].removes_extra:
            was_tried = any(fix.status != "skipped" for fix in fixes)
            result.notes.append("No fix that was tried helped." if was_tried else "No fix could be tried.")
    result.findings = by_importance(findings)
    return result


def memory_name(device: str) -> str:
    return "tensor memory" if device == "cpu" else "GPU memory"


def _best(fresh: Trial, resumes: list[Trial], fixes: list[Trial]) -> list[Trial]:
    """The trials that tie on device memory, the one to recommend first. A trial that loses state is never one."""
    sound = [
        trial
        for trial in [*resumes, *fixes]
        if trial.status == "ok" and trial.state_matches is not False and not trial.caveat
    ]
    least = min(map(cost, sound), default=0)
    level = [trial for trial in sound if trial.removes_extra]
    level = level or [trial for trial in sound if cost(trial) <= least + tolerance(fresh)]
    if fixes:
        # They are already in order of what they ask of the user.
        return level
    return sorted(level, key=lambda trial: (trial.host_peak_bytes or 0, trial.load_seconds or 0))


def _verdict(
    evidence: Evidence, fresh: Trial, resumes: list[Trial], subject: Trial | None, findings: list[Finding]
) -> str:
    is_own_command = any(trial.strategy == AS_WRITTEN for trial in resumes)
    memory = memory_name(evidence.device)
    resuming = "Forecast: resuming" if fresh.is_forecast else "Resuming"
    sentences = _failure_sentences(evidence, fresh, resumes, is_own_command)
    if subject:
        how = "" if is_own_command else f" by {subject.strategy} ({subject.summary})"
        sentences.append(f"{resuming}{how} {_gap(subject, fresh)} more {memory} than a fresh start.")
    serious = [item for item in findings if item.severity != "info"]
    asides = _asides(resumes[0], findings) if is_own_command else []
    if sentences:
        # The gap's own causes follow the verdict.
        said = {"out-of-memory", *_PROCEDURAL, *(cause.code for cause in (subject.causes if subject else ()))}
        others = [item for item in serious if is_own_command and item.code not in said]
        if others:
            sentences += [f"{first_sentences(others[0].message)}.", *other_losses(others[0], others)]
        return " ".join(dict.fromkeys([*sentences, *asides]))
    if not any(trial.status == "ok" for trial in resumes):
        return "No way of resuming could be measured."
    no_more = f"needs no more {memory} than a fresh start"
    found = _first_of(serious)
    found += [aside for aside in asides if not any(message.startswith(aside) for message in found)]
    is_clean = not serious and not any(item.code == EXTRA_HOST_MEMORY for item in findings)
    if fresh.is_forecast and is_clean:
        return f"No problem found in the load: by a forecast, it adds no {memory}. {_NOT_FORECAST}"
    if fresh.is_forecast:
        return " ".join([*found, f"Apart from that, the load is forecast to add no {memory}."])
    if not is_clean:
        return " ".join([f"Resuming {no_more}.", *found])
    if is_own_command:
        return " ".join([f"No problem found: resuming {no_more}.", *found])
    return f"No problem found: no measured way of resuming needs more {memory} than a fresh start."


def _first_of(findings: list[Finding]) -> list[str]:
    return [findings[0].message, *other_losses(findings[0], findings)] if findings else []


def _failure_sentences(evidence: Evidence, fresh: Trial, resumes: list[Trial], is_own_command: bool) -> list[str]:
    sentences = []
    if ran_out := [trial.strategy for trial in resumes if trial.status == "oom"]:
        how = "" if is_own_command else f" by {listing(ran_out, 8)}"
        opening = "Resuming" if fresh.is_forecast else "A fresh start fits, but resuming"
        sentences.append(f"{opening}{how} runs out of memory.")
    if is_own_command and ran_out and (crash := last_crash(evidence.resumes[0].process)):
        sentences.append(crash_sentences(crash))
    if is_own_command and resumes[0].status == "failed":
        sentences.append(f"The resume command failed: {(resumes[0].reason or '').rstrip('.')}.")
    return sentences


def _asides(written: Trial, findings: list[Finding]) -> list[str]:
    """Of the memory that the resumed run has, and that is no part of the gap."""

    def first_of(*codes: str) -> list[str]:
        return [f"{first_sentences(item.message)}." for item in findings if item.code in codes][:1]

    later = first_of(*NOT_OF_RESUMING)
    if written.needed_later_bytes:
        later.insert(0, f"By this step any run needs {format_size(written.needed_later_bytes)} more than at its start.")
    return [*first_of(EXTRA_HOST_MEMORY), *later]


def _gap(trial: Trial, fresh: Trial) -> str:
    if trial.extra_needed_bytes is not None:
        verb, extra, base = "needs", trial.extra_needed_bytes, fresh.needed_bytes
    elif (trial.extra_reserved_bytes or 0) - (trial.needed_later_bytes or 0) > tolerance(fresh):
        verb, extra, base = "reserves", trial.extra_reserved_bytes or 0, fresh.peak_reserved_bytes
    else:
        verb = "needs" if trial.extra_reserved_bytes is None else "allocates"
        extra, base = trial.extra_allocated_bytes or 0, fresh.peak_allocated_bytes
    extra -= trial.needed_later_bytes or 0
    share = 100 * extra / ((base or 1) + (trial.needed_later_bytes or 0))
    return f"{verb} {format_size(extra)} (+{share:.{0 if share >= 10 else 1}f}%)"


def _failures(fresh: Trial, others: list[Trial]) -> Iterator[Finding]:
    fix = (
        "Lower the batch size, or raise --memory-limit." if fresh.status == "oom" else "Resume by a strategy that fits."
    )
    for trial in [fresh, *others]:
        if trial.status == "oom":
            yield finding("out-of-memory", f"{trial.strategy} ran out of memory: {trial.reason}", fix)
        elif trial.status == "failed":
            yield finding(
                "trial-failed", f"{trial.strategy} failed: {trial.reason}", "It has no figures. The other rows stand."
            )


def _cache_notes(fresh: Trial, resumes: list[Trial]) -> list[str]:
    """Why `del` seems to do nothing."""

    def cached(trial: Trial) -> int:
        return (trial.reserved_after_load_bytes or 0) - (trial.allocated_after_load_bytes or 0)

    if fresh.allocated_after_load_bytes is None or fresh.reserved_after_load_bytes is None:
        return []
    for trial in (trial for trial in resumes if trial.reserved_after_load_bytes is not None):
        extra = cached(trial) - cached(fresh)
        if extra > max(tolerance(fresh), fresh.allocated_after_load_bytes // 4):
            return [
                f"After {trial.strategy} has loaded, {format_size(extra)} is freed but stays in the allocator's cache, "
                "so nvidia-smi does not drop when the dict is deleted. Training reuses those blocks where they fit."
            ]
    return []


def best_edit(result: Comparison, edits: Container[str]) -> Trial | None:
    """Of the trials with these names, the first that closes the gap, or else the first of those that help most."""
    fresh, written = result.trials[:2]
    trained = [trial for trial in result.trials if trial.strategy in edits and _is_sound(trial)]
    helping = [trial for trial in trained if helps(trial, written, fresh)]
    least = min(map(cost, helping), default=0)
    closing = [trial for trial in helping if trial.removes_extra]
    return next(iter(closing or [trial for trial in helping if cost(trial) <= least + tolerance(fresh)]), None)


def _is_sound(trial: Trial) -> bool:
    return trial.status == "ok" and trial.state_matches is not False


def helps(trial: Trial, written: Trial, fresh: Trial) -> bool:
    if written.status != "ok":
        return True
    return not written.removes_extra and bool(trial.removes_extra or cost(trial) < cost(written) - tolerance(fresh))


def reconcile(result: Comparison) -> Comparison:
    """For a comparison of a user's commands. Every fix in it then either was measured, or says that it was not."""
    findings = [dataclasses.replace(item, fix=_fix_of(item, result)) for item in result.findings]
    return dataclasses.replace(result, findings=findings)


def _fix_of(item: Finding, result: Comparison) -> str:
    fresh, written, *fixes = result.trials
    if item.code in (*_PROCEDURAL, NEEDED_LATER) or (item.code == "out-of-memory" and fresh.status == "oom"):
        return item.fix
    tried = [trial for trial in fixes if trial.status != "skipped"]
    if tried and item.code in (EXTRA_HOST_MEMORY, _HOST_COPIES):
        return _host_fix(item, written, tried)
    if written.removes_extra:
        # There is no gap to close, but a trial still shows whether a cause stays.
        is_measured = bool(tried) and _bytes_of(item, written.causes) > tolerance(fresh)
    else:
        is_measured = item.code in _OF_THE_GAP or any(cause.code == item.code for cause in written.causes)
    at_its_line = [cause for cause in written.causes if cause.location == item.location]
    is_aside = item.severity == "info" and _bytes_of(item, at_its_line) <= tolerance(fresh)
    if not fixes or not is_measured or item.code in NOT_OF_RESUMING or is_aside:
        # The advice for these is what the trials do.
        was_tried = tried and item.code in _OF_THE_GAP
        return f"The trials do not show whether this goes. {item.fix}" if was_tried else _as_suggestion(item)
    curing = [trial for trial in tried if _is_sound(trial) and _is_gone(item, trial, written, fresh)]
    if not curing:
        return _nothing_worked(item, result, tried)
    best = next((trial for trial in curing if trial.strategy == result.recommended), curing[0])
    # The report begins with the recommended one.
    how = "" if best.strategy == result.recommended else f" ({best.summary})"
    sentence = f"Use the fix `{best.strategy}`{how}, which removed this in a trial."
    edit = next((trial for trial in curing if result.patch and trial.code == result.patch), best)
    return sentence if edit is best else f"{sentence} So did the patch."


def _host_fix(item: Finding, written: Trial, tried: list[Trial]) -> str:
    """The trials are judged by device memory, so one on the host goes by their host peaks."""

    def saving(trial: Trial) -> int:
        on_node = item.code == _HOST_COPIES
        before, after = (one.node_host_peak_bytes if on_node else one.host_peak_bytes for one in (written, trial))
        return before - after if before and after and _is_sound(trial) else 0

    names = [trial.strategy for trial in tried]
    advice = item.fix.replace(OR_RUN, "") if Run.name in names else item.fix
    best = max(tried, key=saving)
    if 2 * saving(best) <= (item.bytes or 0):
        return f"No fix that was tried took this off the host peak: {listing(names, 8)}. {advice}"
    return (
        f"Use the fix `{best.strategy}` ({best.summary}), which took {format_size(saving(best))} off the host peak. "
        f"Or {_in_lower_case(advice)}"
    )


def _bytes_of(item: Finding, causes: list[Cause]) -> int:
    return sum(cause.bytes for cause in causes if cause.code == item.code)


def _is_gone(item: Finding, trial: Trial, written: Trial, fresh: Trial) -> bool:
    if written.removes_extra:
        return _bytes_of(item, trial.causes) <= tolerance(fresh)
    if trial.removes_extra or item.code in ("out-of-memory", KILLED_WHILE_LOADING):
        return True
    if not helps(trial, written, fresh):
        return False
    # A cause of the same kind at another line is not this one.
    remaining = [cause for cause in trial.causes if cause.code == item.code]
    if item.code == LAYOUT and written.status == "ok":
        remaining = [cause for cause in remaining if cause.location == item.location]
    return sum(cause.bytes for cause in remaining) <= tolerance(fresh)


def _nothing_worked(item: Finding, result: Comparison, tried: list[Trial]) -> str:
    names = [trial.strategy for trial in tried]
    sentences = [f"No fix that was tried removed this: {listing(names, 8)}."] if names else []
    release = result.trial(Release.name)
    if item.code == "checkpoint-retained" and release and release.status == "skipped":
        sentences.append(f"No edit is given, because {release.reason}.")
        if Run.name not in names:
            sentences.append(f"{_SUGGESTION}ckpt-doctor run keeps a loaded tensor on disk until it is used.")
    elif not names or item.code not in (*_OF_THE_GAP, LAYOUT):
        # Its own advice is none of the trials, so they do not speak against it.
        sentences.append(_as_suggestion(item))
    return " ".join(sentences)


def _as_suggestion(item: Finding) -> str:
    return _SUGGESTION + _in_lower_case(item.fix)


def _in_lower_case(sentence: str) -> str:
    first_word = sentence.partition(" ")[0]
    is_ordinary_word = first_word.isalpha() and first_word.istitle()
    return sentence[0].lower() + sentence[1:] if is_ordinary_word else sentence
