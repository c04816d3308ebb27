"""Running one job of compare-resume in a process of its own."""

import json
import os
import subprocess
import sys
import time
from typing import Any

from .children import run_child
from .recorded import PACKAGE_PARENT, Run, finish_recording, start_recording, with_python_path


def run_job(scratch: str, label: str, job: dict[str, Any], timeout: float) -> Run:
    """A job that records nothing for `timeout` seconds counts as hung."""
    recording, log_path = os.path.join(scratch, f"{label}.jsonl"), os.path.join(scratch, f"{label}.log")
    start_recording(recording, job=label)
    size, since = -1, 0.0

    def hung() -> str | None:
        nonlocal size, since
        if (now := os.path.getsize(recording)) != size:
            size, since = now, time.monotonic()
        return (
            f"no progress for {timeout:g} s, so it was stopped (--timeout allows more)"
            if time.monotonic() - since > timeout
            else None
        )

    environment = {
        **with_python_path(dict(os.environ), PACKAGE_PARENT),
        # Before torch 2.6, torch.load runs a file's code by default.
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"
        if job.get("checkpoint")
        else os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "0"),
        "TMPDIR": scratch,
    }
    if job.get("checkpoint"):
        environment.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    command = [
        sys.executable,
        "-m",
        "checkpoint_doctor.probe.trials.main",
        json.dumps({**job, "recording": recording, "scratch": scratch}),
    ]
    with open(log_path, "wb") as log:
        ending = run_child(command, environment, hung, log, subprocess.STDOUT)
    return finish_recording(recording, ending, log_path)
