"""The entry point of a trial's process. Its one argument is the job, as JSON."""

import importlib
import json
import os
import sys
import traceback

import msgspec

from ...base.errors import CheckpointError
from ...base.text import clip, first_sentences
from ...recording.events import ProcessStart
from ...recording.places import is_users
from ...recording.trials import Job, JobError
from ...recording.writer import Writer
from ..meters import is_out_of_memory
from .measure import measure
from .prepare import prepare
from .searches import find_batch_size, find_memory_limit

ACTIONS = {
    "prepare": prepare,
    "measure": measure,
    "find-batch-size": find_batch_size,
    "find-memory-limit": find_memory_limit,
}


def _describe(error: BaseException) -> str:
    if isinstance(error, CheckpointError | MemoryError) and str(error):
        return str(error)
    if is_out_of_memory(error):
        return first_sentences(str(error), 2)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if is_users(frame.filename) and not frame.filename.startswith("<")
    ]
    where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}: {clip(' '.join(str(error).split()), 400)}"


def main() -> None:
    job = msgspec.convert(json.loads(sys.argv[1]), Job)
    writer = Writer(job.recording)
    # Every optimizer imports this on first use. Done here, it is neither measured nor repeated in each fork.
    importlib.import_module("torch._dynamo")
    writer.write(ProcessStart())
    try:
        ACTIONS[job.action](job, writer)
    except Exception as error:
        writer.write(JobError(message=_describe(error), out_of_memory=is_out_of_memory(error)))
        sys.exit(1)
    sys.stdout.flush()
    # Tearing torch down takes a second, and a workload's own threads could keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    main()
