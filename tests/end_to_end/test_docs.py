"""The manual says what the product does."""

import dataclasses
import os
import re
import sys

from support import FIXTURES, ROOT, python, run

from checkpoint_doctor.base import results
from checkpoint_doctor.base.findings import SEVERITIES

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_readmes_code_and_commands_run(tmp_path):
    readme = PAGES[0].read_text()
    (code,), commands = (re.findall(rf"```{language}\n(.*?)```", readme, re.DOTALL) for language in ("python", "sh"))
    (tmp_path / "train.py").write_text(
        (FIXTURES / "case1_resume.py").read_text().replace("default=1024", "default=128")
    )
    python("-c", f"from train import model, optimizer\n{code}\nassert start == 4", cwd=tmp_path, env=NO_GPU)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    script = 'ckpt-doctor() { python -m checkpoint_doctor "$@"; }\n' + "".join(commands)
    # On a GPU, so small a checkpoint can fit in segments that training reserves anyway.
    done = run("bash", "-ec", script, cwd=tmp_path, env={"PATH": path, **NO_GPU})
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^    \+ +(.*)", done.stdout, re.MULTILINE) == ["ckpt = None"]
    assert (tmp_path / "run.html").exists()


def test_every_finding_is_documented_with_its_severity():
    rows = re.findall(r"^\| `([\w-]+)` \| (\w+)", (ROOT / "docs" / "findings.md").read_text(), re.MULTILINE)
    assert dict(rows) == SEVERITIES


def test_every_json_key_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "data-formats.md").read_text()))
    classes = [item for item in vars(results).values() if dataclasses.is_dataclass(item)]
    assert {field.name for cls in classes for field in dataclasses.fields(cls)} - words == set()


def _anchor_of(heading):
    """GitHub drops punctuation."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            if target.startswith("https://"):
                continue
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [_anchor_of(text) for text in headings], (page, anchor)
