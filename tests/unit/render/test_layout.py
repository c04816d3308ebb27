"""The order and wording of what is printed."""

from checkpoint_doctor.base.results import CheckpointDiff, CheckpointDifference, Comparison, Trial
from checkpoint_doctor.commands.compare_resume.report import comparison_document
from checkpoint_doctor.render.document import Document, LossChart, Table
from checkpoint_doctor.render.html import render_html
from checkpoint_doctor.render.terminal import error_text, render_text


def comparison_lines(closes_gap=False, were_named=False):
    figures = {"peak_allocated_bytes": 2**20, "extra_allocated_bytes": 0, "removes_extra": closes_gap}
    trials = [Trial(name, "ok", **figures) for name in ("fresh", "release")]
    trials += [Trial(name, "skipped", reason="needs a CUDA GPU") for name in ("to-cpu", "empty-cache")]
    result = Comparison(
        verdict="Verdict.", device="cpu", workload="w", trials=trials, recommended="release", fix="del x"
    )
    return [line for line in render_text(comparison_document(result, were_named=were_named)).splitlines() if line]


def test_the_fix_comes_straight_after_the_verdict():
    assert comparison_lines()[:3] == ["Verdict.", "Fix: release", "    del x"]


def test_skipped_rows_share_one_line():
    assert [line for line in comparison_lines() if "to-cpu" in line] == [
        "Skipped: to-cpu, empty-cache (needs a CUDA GPU)."
    ]


def test_once_the_gap_is_closed_only_skipped_rows_that_were_asked_for_are_named():
    assert "to-cpu" not in " ".join(comparison_lines(closes_gap=True))
    assert "to-cpu" in " ".join(comparison_lines(closes_gap=True, were_named=True))


def test_many_entries_that_one_checkpoint_lacks_are_one_row():
    names = ["step", *(f"optimizer.state.{number}.exp_avg" for number in range(40))]
    result = CheckpointDiff(
        paths=["a", "b"], differences=[CheckpointDifference(name, "only-a", a="1") for name in names]
    )
    rows = [line.split() for line in str(result).splitlines()[-2:]]
    assert rows == [["step", "1"], ["optimizer.state.*", "40", "entries"]]


def test_a_patch_that_was_saved_is_applied_by_its_name():
    patch = "--- a/train.py\n+++ b/train.py\n"
    trials = [Trial("as-written", "ok"), Trial("release", "ok", code=patch)]
    result = Comparison(device="cpu", workload="w", trials=trials, recommended="release", fix=patch, patch=patch)
    unsaved, saved = (render_text(comparison_document(result, patch_file=name), 200) for name in (None, "my fix"))
    assert "--patch FILE saves it" in unsaved
    assert "To apply it, run: patch -p1 < 'my fix'" in saved


def test_an_error_is_wrapped_to_the_terminal():
    assert error_text("one two three four", 16) == "error: one two\n  three four"


LONG_NAME = "trainer." + "callbacks[3].averaged_model." * 3 + "count"


def test_a_narrow_table_cuts_no_name_and_wraps_prose():
    prose = "these words are far too many for one line"
    rows = [["step", "a.py:1"], [LONG_NAME, "a.py:2"], [prose, "a.py:3"], [LONG_NAME + "2", "a.py:4"]]
    lines = render_text(Document("", "", [Table(["\nname", "its\nline"], rows, "ll")]), 40).splitlines()
    assert [line.split() for line in lines[4:]] == [
        ["step", "a.py:1"],
        [LONG_NAME],
        ["a.py:2"],
        ["these", "words", "are", "far", "too", "many", "for", "a.py:3"],
        ["one", "line"],
        [LONG_NAME + "2"],
        ["a.py:4"],
    ]
    assert max(len(line) for line in lines if LONG_NAME not in line) <= 40


def test_the_page_sets_names_as_code_and_lets_a_long_one_break():
    losses = LossChart("Loss", {"fresh": [(1, 0.5), (2, float("inf"))]})
    page = render_html(Document("", "`<b>` is held.", [Table(["name"], [[LONG_NAME]], "l"), losses]))
    assert "<h1><code>&lt;b&gt;</code> is held.</h1>" in page
    assert f'<td class="l long">{LONG_NAME}</td>' in page
    assert "<figcaption>Loss</figcaption>" in page


def test_the_resumed_run_is_charted_where_it_has_no_problem():
    trials = [Trial(name, "ok", timeline=[("load", 1, None)]) for name in ("fresh", "as-written")]
    blocks = comparison_document(Comparison(device="cpu", workload="w", trials=trials)).blocks
    assert [list(block.series) for block in blocks if hasattr(block, "series")] == [["fresh", "as-written"]]
