"""Which files an output flag may replace."""

import pickle

import pytest
from support import SAMPLES

from checkpoint_doctor import UsageError
from checkpoint_doctor.analysis.allocator import read_snapshot
from checkpoint_doctor.commands.output import checked_outputs, marked_patch
from checkpoint_doctor.recording.snapshots import write_snapshot
from checkpoint_doctor.render.document import Document
from checkpoint_doctor.render.html import render_html
from checkpoint_doctor.render.markdown import render_markdown

DIFF = "--- a/train.py\r\n+++ b/train.py\n@@ -1,0 +2 @@\n+del ckpt  # caf\udce9\n"
REPORTS = [Document(f"ckpt-doctor {title}", "Verdict.", []) for title in ("compare-resume", "inspect last.pt")]
SNAPSHOT = SAMPLES / "traces" / "filled.pickle"


def written(tmp_path, text):
    (tmp_path / "output").write_bytes(text.encode(errors="surrogateescape"))
    return str(tmp_path / "output")


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--patch", marked_patch(DIFF)),
        *(("--html", render_html(report)) for report in REPORTS),
        *(("--markdown", render_markdown(report)) for report in REPORTS),
    ],
    ids=lambda value: value[:10],
)
def test_an_earlier_output_may_be_replaced(tmp_path, flag, text):
    assert flag in checked_outputs({flag: written(tmp_path, text)})


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--patch", DIFF),
        ("--patch", marked_patch(DIFF) + "+my own line\n"),
        ("--patch", render_markdown(REPORTS[0])),
        ("--markdown", "# My notes\n\n" + render_markdown(REPORTS[0])),
        ("--markdown", "## ckpt-doctor notes\n\nTry it on Monday."),
        ("--html", "<!doctype html><title>ckpt-doctor notes</title>"),
    ],
    ids=lambda value: value[:10],
)
def test_a_users_file_is_refused(tmp_path, flag, text):
    with pytest.raises(UsageError, match=f"not recognised as an earlier output of {flag}"):
        checked_outputs({flag: written(tmp_path, text)})


def test_only_our_own_snapshot_may_be_replaced(tmp_path):
    ours = str(tmp_path / "ours.pickle")
    write_snapshot(ours, pickle.loads(SNAPSHOT.read_bytes()))
    assert checked_outputs({"--snapshot": ours}) == {"--snapshot": ours}
    assert read_snapshot(ours).events == read_snapshot(SNAPSHOT).events
    with pytest.raises(UsageError, match="not recognised"):
        checked_outputs({"--snapshot": written(tmp_path, SNAPSHOT.read_bytes().decode(errors="surrogateescape"))})
