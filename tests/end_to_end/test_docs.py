"""The manual says what the product does."""

import os
import re
import runpy
import shlex
import sys
from xml.etree import ElementTree

import typer
from support import FIXTURES, ROOT, python, run
from watching import python_for_trials

from checkpoint_doctor.base.findings import SEVERITIES
from checkpoint_doctor.commands.app import app

DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_readmes_code_and_commands_run(tmp_path):
    readme = README.read_text()
    (code,), commands = (re.findall(rf"```{language}\n(.*?)```", readme, re.DOTALL) for language in ("python", "sh"))
    (tmp_path / "train.py").write_text(
        (FIXTURES / "case1_resume.py").read_text().replace("default=1024", "default=128")
    )
    python("-c", f"from train import model, optimizer\n{code}\nassert start == 4", cwd=tmp_path, env=NO_GPU)
    path = os.pathsep.join([os.path.dirname(*python_for_trials()), os.environ["PATH"]])
    script = f'ckpt-doctor() {{ {shlex.quote(sys.executable)} -m checkpoint_doctor "$@"; }}\n' + "".join(commands)
    # On a GPU, so small a checkpoint can fit in segments that training reserves anyway.
    done = run("bash", "-ec", script, cwd=tmp_path, env={"PATH": path, **NO_GPU})
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^    \+ +(.*)", done.stdout, re.MULTILINE) == ["ckpt = None"]
    assert all((tmp_path / name).exists() for name in ("run.html", "mended.pt", "model.safetensors"))


def test_every_finding_is_documented_with_its_severity():
    rows = re.findall(r"^\| `([\w-]+)` \| (\w+)", (DOCS / "reference/findings.md").read_text(), re.MULTILINE)
    assert dict(rows) == SEVERITIES


def test_the_table_of_json_keys_is_up_to_date():
    script = runpy.run_path(str(DOCS / "generate_json_keys.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/generate_json_keys.py"


def test_the_picture_shows_what_the_command_prints():
    script = runpy.run_path(str(DOCS / "generate_picture.py"))
    drawn = ElementTree.parse(script["PICTURE"]).iterfind(".//{*}text")
    letters = re.sub(r"\s", "", "".join(element.text or "" for element in drawn))
    assert letters == re.sub(r"\s", "", script["report"]().plain), "run python docs/generate_picture.py"


def test_every_example_uses_options_that_exist():
    commands = typer.main.get_command(app).commands
    examples = [
        example for page in PAGES for example in re.findall(r"^(?:\$ )?ckpt-doctor (.*)", page.read_text(), re.M)
    ]
    assert examples
    for example in examples:
        name, *words = shlex.split(example.partition(" -- ")[0], comments=True)
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, example


def _anchor_of(heading):
    """GitHub drops punctuation."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        if not target.startswith("https://"):
            yield (page.parent / target).resolve() if target else page, anchor


def test_every_link_and_anchor_resolves():
    for page in PAGES:
        for linked, anchor in _links(page):
            assert linked.exists(), (page, linked)
            if anchor:
                prose = re.sub(r"```.*?```", "", linked.read_text(), flags=re.DOTALL)
                assert anchor in map(_anchor_of, re.findall(r"^#+ (.*)", prose, re.MULTILINE)), (page, linked, anchor)


def test_the_readme_links_to_every_page():
    assert set(DOCS.rglob("*.md")) <= {linked for linked, _ in _links(README)}


def test_every_path_that_a_contributor_is_sent_to_exists():
    bases = [ROOT, ROOT / "checkpoint_doctor"]
    for page in (ROOT / "CONTRIBUTING.md", DOCS / "internals/architecture.md"):
        for path in re.findall(r"`([\w.]+/[\w./]*)`", page.read_text()):
            assert any((base / path).exists() for base in bases), (page, path)


def test_every_page_that_the_code_names_exists():
    for folder in ("checkpoint_doctor", "benchmarks", "fixtures", "fuzz"):
        for source in (ROOT / folder).rglob("*.py"):
            for name in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text()):
                assert (ROOT / name).exists(), (source, name)
