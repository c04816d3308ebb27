"""check-resume calls a whole resume exact, and names each omission alone."""

import random
import subprocess

import pytest
from support import SCRIPTS, codes, line_of

from checkpoint_doctor import RunError, UsageError, check_resume
from checkpoint_doctor.analysis import step_diff
from checkpoint_doctor.commands.check_resume.report import check_resume_document
from checkpoint_doctor.commands.diff.recordings import diff_recordings
from checkpoint_doctor.commands.watch.runs import watch

LOOP = SCRIPTS / "forgetful.py"


# What to leave out, and the name and kind under which it is lost.
OMISSIONS = [
    ("model", "model", "weights"),
    ("adam", "adam.state", "optimizer-state"),
    ("sgd", "sgd.state", "optimizer-state"),
    ("scheduler", "scheduler.last_epoch", "scheduler"),
    ("tokens", "tokens", "scheduler"),
    ("scaler", "scaler", "scaler"),
    ("ema", "ema", "weights"),
    ("sampler", "sampler.position", "data"),
    ("rng", "torch.default_generator", "rng"),
]


def check(python, *options, resume="last.pt"):
    fresh = [*python, str(LOOP), *map(str, options)]
    return check_resume(fresh, [*fresh, "--resume", resume], steps=2)


def test_a_whole_resume_is_exact(python, device, tmp_path):
    result = check(python, "--device", device)
    assert result.exact is True
    assert result.saved_at_step == 4
    assert result.steps_compared == 2
    assert result.findings == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("part", "name", "kind"), OMISSIONS)
def test_each_omission_is_named_alone(replayed, part, name, kind):
    draw = random.Random(part)
    flag, cause = draw.choice([("--unsaved", "never-saved"), ("--unloaded", "never-loaded")])
    saved_at = draw.randint(4, 9)
    result = check(replayed, flag, part, "--save-at", saved_at)
    assert [(item.name, item.kind, item.cause) for item in result.lost] == [(name, kind, cause)]
    assert result.exact is False
    assert result.saved_at_step == saved_at
    assert codes(result) == {"runs-diverge" if kind in ("data", "rng") else "state-lost"}


def test_a_scheduler_built_after_the_load_is_blamed_by_its_line(replayed):
    result = check(replayed, "--fault", "late scheduler")
    assert {(item.cause, item.location) for item in result.lost} == {("overwritten", line_of(LOOP, "Built again"))}
    assert check_resume_document(result).verdict.startswith("The resume after step 4 loses state: `scheduler")


def test_a_save_with_less_precision(python):
    (lost,) = check(python, "--fault", "half").lost
    assert (lost.name, lost.cause, lost.location) == ("model", "saved-with-less-precision", line_of(LOOP, "torch.save"))


def test_an_optimizer_that_steps_tensors_no_longer_in_use(replayed):
    result = check(replayed, "--fault", "assign")
    assert (result.lost[0].kind, result.lost[0].location) == ("structure", line_of(LOOP, "assign=True"))
    assert "state-detached" in codes(result)


def test_a_resume_that_raises_is_explained_by_its_state(python):
    result = check(python, "--fault", "raises")
    assert [item.name for item in result.lost] == ["adam.param_groups[0]['betas']"]
    assert "raised TypeError" in result.findings[1].message


def test_a_script_that_ends_with_its_save_is_not_called_exact(replayed):
    assert check(replayed, "--fault", "stops").exact is None


def test_a_counter_that_acts_rarely_gets_more_steps(python, monkeypatch):
    monkeypatch.setattr("checkpoint_doctor.commands.check_resume.check._STEPS", 1)
    monkeypatch.setattr("checkpoint_doctor.commands.check_resume.check._MORE_STEPS", 2)
    fresh = [*python, str(LOOP), "--fault", "rare average", "--unsaved", "warm_up"]
    assert [item.name for item in check_resume(fresh, [*fresh, "--resume", "last.pt"]).lost] == ["warm_up.count"]


def test_a_loss_whose_effect_is_as_small_as_rounding_is_still_named(replayed, monkeypatch):
    monkeypatch.setattr(step_diff, "_can_be_noisy", lambda *_: True)
    monkeypatch.setattr(step_diff, "_STATE_NOISE", 1e6)
    assert [item.name for item in check(replayed, "--unsaved", "warm_up").lost] == ["warm_up.count"]


def test_a_script_that_never_saves(replayed):
    with pytest.raises(RunError, match=r"ended after step \d+.*lower its save interval"):
        check(replayed, "--save-at", 100)


def test_bad_numbers_are_refused():
    with pytest.raises(UsageError, match="above zero"):
        check_resume("true", "true", steps=0)


def test_diff_shares_the_comparison(python):
    def record(name, *options):
        watch([*python, str(LOOP), *options], steps=6, fingerprint=True, output=name)
        return name

    # What a watched run of a few steps writes is not kept.
    subprocess.run([*python, str(LOOP)], check=True)
    fresh = record("fresh.jsonl")
    whole = diff_recordings(fresh, record("whole.jsonl", "--resume", "last.pt"))
    assert (whole.step_offset, whole.first_divergent_step) == (4, None)
    assert "`ema`" in " ".join(whole.notes)
    forgetful = diff_recordings(fresh, record("forgetful.jsonl", "--resume", "last.pt", "--unloaded", "ema"))
    assert [item.holder for item in forgetful.findings if item.code == "runs-diverge"] == ["ema"]
