"""What can be imported from the top of the package."""

import re

from support import ROOT

import checkpoint_doctor

# One part of the library raises each for another. A caller catches no more than its base.
INTERNAL_ERRORS = {"OtherZipError", "UnfinishedCopyError"}


def public_classes(folder, bases=""):
    sources = (path.read_text() for path in (ROOT / "checkpoint_doctor" / folder).rglob("*.py"))
    return {name for source in sources for name in re.findall(rf"^class ([A-Z]\w+){bases}", source, re.MULTILINE)}


def test_every_error_that_a_caller_can_catch_is_exported_and_documented():
    manual = (ROOT / "docs/reference/api.md").read_text()
    for name in public_classes(".", r"\(\w+Error\)") - INTERNAL_ERRORS:
        assert name in checkpoint_doctor.__all__
        assert issubclass(getattr(checkpoint_doctor, name), checkpoint_doctor.CheckpointError)
        assert f"`{name}`" in manual


def test_every_exported_name_leads_to_its_object():
    assert [
        getattr(checkpoint_doctor, name).__name__ for name in checkpoint_doctor.__all__
    ] == checkpoint_doctor.__all__


def test_no_exported_class_shares_its_name_with_an_integration():
    assert public_classes("integrations") & set(checkpoint_doctor.__all__) == set()
