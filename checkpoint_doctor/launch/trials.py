"""Running one job of compare-resume in a process of its own."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time

from ..recording.trials import Job, JobError
from .children import Start, run_child
from .guard.trials import Guard
from .recorded import PACKAGE_PARENT, Run, finish_recording, start_recording, with_python_path

IN_TRIAL_VARIABLE = "CKPT_DOCTOR_TRIAL"


def run_job(label: str, job: Job, timeout: float, guard: Guard | None = None) -> Run:
    """A job that records nothing for `timeout` seconds counts as hung. One that runs the user's code has a guard."""
    recording, log_path = os.path.join(job.scratch, f"{label}.jsonl"), os.path.join(job.scratch, f"{label}.log")
    start_recording(recording, [label])
    size, since = -1, 0.0

    def hung(_: int) -> str | None:
        nonlocal size, since
        if (now := os.path.getsize(recording)) != size:
            size, since = now, time.monotonic()
        if time.monotonic() - since > timeout:
            return f"no progress for {timeout:g} s, so it was stopped (--timeout allows more)"
        return None

    command = [
        sys.executable,
        "-m",
        "checkpoint_doctor.probe.trials.main",
        json.dumps(dataclasses.asdict(dataclasses.replace(job, recording=recording))),
    ]
    with contextlib.ExitStack() as stack:
        trial = guard and stack.enter_context(guard.trial(tempfile.mkdtemp(dir=job.scratch), command))
        start = trial or Start(command, dict(os.environ))
        start.environment = with_python_path(start.environment, PACKAGE_PARENT)
        start.environment |= {"TMPDIR": job.scratch, IN_TRIAL_VARIABLE: "1"}
        if job.checkpoint:
            # Before torch 2.6, torch.load runs a file's code by default.
            start.environment["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
            start.environment.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        ending = run_child(start, hung, stack.enter_context(open(log_path, "wb")), subprocess.STDOUT)
    run = finish_recording(recording, ending, log_path)
    if guard and trial:
        error = run.recording.last(JobError)
        guard.judge(trial.plan, run.log_tail, None if error and error.out_of_memory else run.failure)
    return run
