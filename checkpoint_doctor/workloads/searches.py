"""The largest batch that trains, and the smallest memory limit.

Each attempt is a fork of a process that has imported torch but not touched CUDA: as clean as a new process, and
seconds quicker.
"""

import dataclasses
import json
import os

import torch

from ..analysis.processes import highest_peak
from ..base.errors import RunError, UsageError
from ..base.search import confirmed_limit, largest_that_holds
from ..probe.meters import is_out_of_memory
from ..recording.reader import read_recording
from ..recording.workload_jobs import Found, Job
from .trial import Script, job_error, measure

MAX_BATCH_SIZE = 2**20


def _attempt(job: Job, script: Script) -> int | None:
    """The peak allocated, or None where memory ran out."""
    if not hasattr(os, "fork"):
        raise UsageError("Searching needs fork(), which this system lacks. Try sizes one at a time instead.")
    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            outcome: int | str | None = _peak_of_trial(job, script)
        except BaseException as error:
            outcome = None if is_out_of_memory(error) else job_error(error).message
        os.write(write_end, json.dumps(outcome).encode())
        os._exit(0)
    os.close(write_end)
    _, status = os.waitpid(pid, 0)
    with open(read_end, "rb") as pipe:
        answer = pipe.read1()
    outcome = json.loads(answer) if answer else f"it died with status {os.waitstatus_to_exitcode(status)}"
    if isinstance(outcome, str):
        raise RunError(f"with batch size {job.batch_size} and memory limit {job.memory_limit}: {outcome}")
    return None if outcome is None else int(outcome)


def _peak_of_trial(job: Job, script: Script) -> int | None:
    measure(job, script)
    if job.device != "cpu":
        return torch.cuda.max_memory_allocated()
    # The CPU has no cap to set, so what the probe has measured is held against the limit.
    peak = highest_peak(read_recording(script.recording).processes[-1])
    return None if job.memory_limit and peak > job.memory_limit else peak


def find_batch_size(job: Job, script: Script) -> None:
    peaks: dict[int, int] = {}

    def fits(batch_size: int) -> bool:
        peak = _attempt(dataclasses.replace(job, batch_size=batch_size), script)
        if peak is not None:
            peaks[batch_size] = peak
            if max(peaks) >= 256 * min(peaks) and len(set(peaks.values())) == 1:
                raise UsageError(
                    "its memory does not change with batch_size. Use that argument in the workload function"
                )
        return peak is not None

    found = largest_that_holds(fits, job.start, MAX_BATCH_SIZE, stride=job.stride)
    script.writer.write(Found(value=found))


def find_memory_limit(job: Job, script: Script) -> None:
    def trains(limit: int) -> bool:
        return _attempt(dataclasses.replace(job, memory_limit=limit), script) is not None

    limit = confirmed_limit(trains, job.start)
    if limit is None:
        raise RunError("it did not train under any limit near its need")
    script.writer.write(Found(value=limit))
