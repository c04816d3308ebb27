"""The order and wording of what is printed."""

from checkpoint_doctor.base.results import Comparison, Trial
from checkpoint_doctor.commands.compare_resume.report import comparison_document
from checkpoint_doctor.render.terminal import error_text, render_text


def comparison_lines():
    trials = [Trial(name, "ok", peak_allocated_bytes=2**20, extra_allocated_bytes=0) for name in ("fresh", "release")]
    trials += [Trial(name, "skipped", reason="needs a CUDA GPU") for name in ("to-cpu", "empty-cache")]
    result = Comparison(
        verdict="Verdict.", device="cpu", workload="w", trials=trials, recommended="release", fix="del x"
    )
    return [line for line in render_text(comparison_document(result)).splitlines() if line]


def test_the_fix_comes_straight_after_the_verdict():
    assert comparison_lines()[:3] == ["Verdict.", "Fix: release", "    del x"]


def test_skipped_rows_share_one_line():
    assert [line for line in comparison_lines() if "to-cpu" in line] == [
        "Skipped: to-cpu, empty-cache (needs a CUDA GPU)."
    ]


def test_a_patch_that_was_saved_is_applied_by_its_name():
    patch = "--- a/train.py\n+++ b/train.py\n"
    trials = [Trial("as-written", "ok"), Trial("release", "ok", code=patch)]
    result = Comparison(device="cpu", workload="w", trials=trials, recommended="release", fix=patch, patch=patch)
    unsaved, saved = (render_text(comparison_document(result, patch_file=name), 200) for name in (None, "my fix"))
    assert "save it with --patch FILE" in unsaved
    assert "To apply it, run: patch -p1 < 'my fix'" in saved


def test_an_error_is_wrapped_to_the_terminal():
    assert error_text("one two three four", 16) == "error: one two\n  three four"
