"""The first line of inspect."""

from checkpoint_doctor.analysis.checkpoint.findings import verdict
from checkpoint_doctor.base.findings import SEVERITIES, finding
from checkpoint_doctor.base.results import Inspection

CONTENTS = "It holds 168 B in 8 tensors."


def verdict_with(*codes):
    result = Inspection(path="a.pt", format="torch-zip", producer=None, file_bytes=1, tensor_count=8, storage_bytes=168)
    result.findings = [finding(code, "Something is wrong. More about it.", "") for code in codes]
    return verdict(result)


def test_the_verdict_leads_with_a_dtype_mismatch():
    assert verdict_with("dtype-mismatch") == f"Its optimizer state has another dtype than its weights. {CONTENTS}"


def test_no_warning_is_left_out_of_the_verdict():
    for code in (code for code, severity in SEVERITIES.items() if severity == "warning"):
        assert not verdict_with(code).startswith((CONTENTS, "No problem found")), code
