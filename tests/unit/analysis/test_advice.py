"""A finding's fix agrees with the trials, and the patch is the smallest edit that worked."""

import pytest

from checkpoint_doctor.analysis.memory_diff.host import OR_RUN
from checkpoint_doctor.base.findings import finding
from checkpoint_doctor.base.results import Cause, Comparison, Trial
from checkpoint_doctor.commands.compare_resume.verdict import best_edit, reconcile

MIB = 2**20
KEPT = finding("checkpoint-retained", "It is held.", "Add `del ckpt` after train.py:7.", holder="ckpt")
COUNTERS = finding("step-on-device", "They are on the GPU.", "Load to the CPU.")


def trial(name, extra_mib, cause="checkpoint-retained", **fields):
    extra = extra_mib * MIB
    figures = {"peak_allocated_bytes": 100 * MIB + extra, "extra_allocated_bytes": extra, "removes_extra": not extra}
    return Trial(name, "ok", "what it does", name, causes=[Cause(cause, extra)], **figures | fields)


def comparison(*fixes, item=KEPT, **fields):
    trials = [trial("fresh", 0), trial("as-written", 10), *fixes]
    return Comparison(device="cuda", workload="", trials=trials, findings=[item], **fields)


@pytest.mark.parametrize(
    ("result", "fix"),
    [
        (
            comparison(trial("run", 0), trial("release", 0), recommended="run", patch="release"),
            "Use the fix `run`, which removed this in a trial. So did the patch.",
        ),
        (
            comparison(trial("run", 10), trial("release", 4, "allocator-layout"), recommended="release"),
            "Use the fix `release`, which removed this in a trial.",
        ),
        (
            comparison(trial("run", 10), Trial("release", "failed")),
            "No fix that was tried removed this: run, release.",
        ),
        (
            comparison(trial("run", 10), Trial("release", "skipped", reason="`ckpt` is read later")),
            "No fix that was tried removed this: run. No edit is given, because `ckpt` is read later.",
        ),
        (comparison(trial("release", 0), item=COUNTERS), "A suggestion, not tried: load to the CPU."),
        (
            comparison(trial("run", 0), item=finding(KEPT.code, "", "Use run.", location="other.py:1", harmless=True)),
            "The trials do not show whether this goes. Use run.",
        ),
        (comparison(item=finding("not-comparable", "", "Use one batch size.")), "Use one batch size."),
    ],
)
def test_a_findings_fix(result, fix):
    assert reconcile(result).findings[0].fix == fix


@pytest.mark.parametrize(
    ("fixes", "fix"),
    [
        (
            [trial("run", 0, host_peak_bytes=1256 * MIB)],
            "Use the fix `run` (what it does), which took 289.0 MiB off the host peak. Or let go of `ckpt`.",
        ),
        (
            [trial("run", 0, host_peak_bytes=1540 * MIB)],
            "No fix that was tried took this off the host peak: run. Let go of `ckpt`.",
        ),
        (
            [trial("run", 0, host_peak_bytes=1256 * MIB, state_matches=False)],
            "No fix that was tried took this off the host peak: run. Let go of `ckpt`.",
        ),
        ([], "A suggestion, not tried: let go of `ckpt`, or start with ckpt-doctor run."),
    ],
)
@pytest.mark.parametrize("gap_mib", [0, 10])
def test_a_fix_of_host_memory_says_what_the_trials_did_to_it(fixes, fix, gap_mib):
    result = comparison(*fixes, item=finding("extra-host-memory", "", f"Let go of `ckpt`{OR_RUN}.", 293 * MIB))
    result.trials[1] = trial("as-written", gap_mib, host_peak_bytes=1545 * MIB)
    assert reconcile(result).findings[0].fix == fix


@pytest.mark.parametrize(("left_mib", "opening"), [(0, "Use the fix `run`"), (10, "No fix that was tried")])
def test_a_cause_that_makes_no_gap_is_judged_by_the_trials_too(left_mib, opening):
    result = comparison(trial("run", left_mib, removes_extra=True))
    result.trials[1] = trial("as-written", 10, removes_extra=True)
    assert reconcile(result).findings[0].fix.startswith(opening)


@pytest.mark.parametrize(
    ("fixes", "name"),
    [
        ([trial("run", 0), trial("a", 4), trial("b", 0), trial("c", 0)], "b"),
        ([trial("a", 6), trial("b", 4), trial("c", 4)], "b"),
        ([trial("a", 0, state_matches=False), Trial("b", "failed"), trial("c", 10)], None),
    ],
)
def test_the_edit_that_is_given_as_the_patch(fixes, name):
    assert getattr(best_edit(comparison(*fixes), ["a", "b", "c"]), "strategy", None) == name
