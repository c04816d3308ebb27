"""Does the job that is the script's one argument, as JSON. Its answers go into the probe's recording."""

import importlib
import json
import os
import sys

import msgspec

from ..recording.workload_jobs import RECORDING_VARIABLE, Heartbeat, Job
from ..recording.writer import Writer
from .prepare import prepare
from .searches import find_batch_size, find_memory_limit
from .trial import Script, job_error, measure, verify

ACTIONS = {
    "prepare": prepare,
    "measure": measure,
    "verify": verify,
    "find-batch-size": find_batch_size,
    "find-memory-limit": find_memory_limit,
}


def main(variables: dict[str, object]) -> None:
    job = msgspec.convert(json.loads(sys.argv[1]), Job)
    recording = os.environ[RECORDING_VARIABLE]
    script = Script(variables, recording, Writer(recording))
    if job.checkpoint:
        # Before torch 2.6, torch.load runs a file's code by default.
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    # Every optimizer imports this on first use. Done here, it is not repeated in each fork.
    importlib.import_module("torch._dynamo")
    script.writer.write(Heartbeat())
    try:
        ACTIONS[job.action](job, script)
    except Exception as error:
        script.writer.write(job_error(error))
        raise
    sys.stdout.flush()
    # Tearing torch down takes a second, and a workload's own threads could keep the process alive.
    os._exit(0)
