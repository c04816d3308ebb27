"""An edit changes only its own lines, and `patch -p1` makes the same file from its diff."""

import shutil
import subprocess

import pytest
from edited_scripts import edited, holder, script_of

from checkpoint_doctor.fixes.edits.files import NoEdit
from checkpoint_doctor.fixes.edits.patch import patch_of, rewritten
from checkpoint_doctor.fixes.table import FIXES
from checkpoint_doctor.render.document import Code, Document
from checkpoint_doctor.render.terminal import render_text

needs_patch = pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch program")
SOURCE = "# café\nif True:\n\tckpt = load()  # why\n\n\tuse(ckpt)  # last\n{}\t# next\n\tuse( 1 )\ntrain()\n"
SAVED_AS = {
    "UTF-8": lambda text: text.encode(),
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed endings": lambda text: text.replace("why\n", "why\r\n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "Latin-1": lambda text: ("# coding: latin-1\n" + text.replace("why", "où")).encode("latin-1"),
}


def apply_patch(folder, text):
    subprocess.run(["patch", "-p1"], input=text.encode(), cwd=folder, check=True, capture_output=True)


def patch_for(script, folder=None):
    return patch_of(rewritten(FIXES["release"].edit(script)), folder or script.working_folder)


@needs_patch
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_keeps_its_form(tmp_path, form):
    script = script_of(tmp_path, SAVED_AS[form](SOURCE.format("")), name="my train.py")
    expected = SAVED_AS[form](SOURCE.format("\tdel ckpt\n"))
    assert edited(script) == expected
    apply_patch(tmp_path, patch_for(script).text)
    assert (tmp_path / "my train.py").read_bytes() == expected


@needs_patch
def test_the_diff_applies_as_the_terminal_shows_it(tmp_path):
    text = patch_for(script_of(tmp_path, SOURCE.format(""))).text
    apply_patch(tmp_path, render_text(Document("", "A verdict.", [Code(text, "diff")])))
    assert (tmp_path / "train.py").read_bytes() == SOURCE.format("\tdel ckpt\n").encode()


def test_a_file_outside_the_working_folder_has_a_patch_for_its_own(tmp_path):
    patch = patch_for(script_of(tmp_path, SOURCE.format("")), str(tmp_path.resolve() / "elsewhere"))
    assert patch.folder == str(tmp_path.resolve())
    assert patch.text.startswith("--- a/train.py\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("ckpt = load(); use(ckpt); use(1)", "ckpt = load(); use(ckpt); del ckpt; use(1)"),
        ("ckpt = load(); use(ckpt)", "ckpt = load(); use(ckpt)\ndel ckpt"),
        ("if True: ckpt = load(); use(ckpt)  # c", "if True: ckpt = load(); use(ckpt); del ckpt  # c"),
    ],
)
def test_several_statements_on_a_line(tmp_path, before, after):
    assert edited(script_of(tmp_path, f"{before}\ntrain()\n")).decode() == f"{after}\ntrain()\n"


def test_variables_with_one_last_use_share_a_del(tmp_path):
    script = script_of(tmp_path, "a = b = load()\ntrain()\n", holder("a"), holder("b"))
    assert edited(script) == b"a = b = load()\ndel a, b\ntrain()\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("load(str(1))", 'load(str(1), map_location="cpu")'),
        ("load('a', 'cuda')", "load('a', \"cpu\")"),
        ("load('é', map_location = lambda a, b: a)['model']", "load('é', map_location = \"cpu\")['model']"),
        ("load(*'ab', map_location=None, **{})", "load(*'ab', map_location=\"cpu\", **{})"),
        ("load(\n  'a',\n  mmap=True,  # c\n)", "load(\n  'a',\n  mmap=True,  # c\n  map_location=\"cpu\",\n)"),
        ("load(\n  'a'  # c\n)", "load(\n  'a', map_location=\"cpu\"  # c\n)"),
    ],
)
def test_a_load_to_the_cpu(tmp_path, before, after):
    script = script_of(tmp_path, f"ckpt = {before}\nother = {before}\ntrain()\n")
    assert edited(script, "to-cpu").decode() == f"ckpt = {after}\nother = {before}\ntrain()\n"


def test_no_load_to_the_cpu_where_the_device_may_be_in_unpacked_arguments(tmp_path):
    with pytest.raises(NoEdit, match=r"\*\* arguments"):
        edited(script_of(tmp_path, "ckpt = load('a', **{})\ntrain()"), "to-cpu")


def test_no_load_to_the_cpu_where_a_library_loads(tmp_path):
    script = script_of(tmp_path, "ckpt = load('a')\ntrain()")
    script.loads[0].stack.via = "timm"
    with pytest.raises(NoEdit, match="made by timm"):
        edited(script, "to-cpu")


@pytest.mark.parametrize(
    ("fix", "after"),
    [
        ("empty-cache", "  ckpt = load()\n  del ckpt\nuse(1)\ntorch.cuda.empty_cache()\n"),
        (
            "late-placement",
            "  from checkpoint_doctor import enable_safe_resume\n  enable_safe_resume()\n  ckpt = load()\nuse(1)\n",
        ),
    ],
)
def test_the_larger_edits(tmp_path, fix, after):
    around = "import torch\nif True:\n{}for _ in 'ab':\n  train()\n"
    script = script_of(tmp_path, around.format("  ckpt = load()\nuse(1)\n"))
    assert edited(script, fix).decode() == around.format(after)


def test_late_placement_covers_every_branch_that_begins_with_a_load(tmp_path):
    source = "if flag(): ckpt = load('a')\nelif not flag(): ckpt = load('b')\nelse: ckpt = load('c')\ntrain()\n"
    assert edited(script_of(tmp_path, source), "late-placement").decode().endswith("enable_safe_resume()\n" + source)


def test_a_command_that_a_package_installed_is_not_edited(tmp_path):
    with pytest.raises(NoEdit, match="not in your own code"):
        edited(script_of(tmp_path, "ckpt = load()\ntrain()", name="yolo"), "late-placement")
