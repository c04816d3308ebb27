"""Builds a workload, resumes it by a strategy's own lines, and trains it."""

import json
import os
import time
import traceback
from dataclasses import dataclass

import torch

from ..base.errors import CheckpointError
from ..base.strategies import FRESH, Workload
from ..base.text import clip, first_sentences
from ..probe.meters import host_growth, is_out_of_memory, limit_memory
from ..recording.places import is_users
from ..recording.workload_jobs import Heartbeat, Job, JobError, Resume, Resumed, Verified
from ..recording.writer import Writer
from .build import build_workload, builder, choose_device, train_step
from .digests import state_digests


@dataclass
class Script:
    # The globals of `__main__`.
    variables: dict[str, object]
    recording: str
    writer: Writer


class Trainer:
    def __init__(self, job: Job, script: Script) -> None:
        self.variables = script.variables
        build = builder(job)
        script.writer.write(Heartbeat())
        self.device = choose_device(job.device)
        if self.device.type == "cuda" and job.memory_limit:
            limit_memory(self.device, job.memory_limit)
        self.workload = workload = build_workload(build, self.device, job.batch_size)
        script.writer.write(Heartbeat())
        self.variables.update(
            torch=torch, device=self.device, model=workload.model, optimizer=workload.optimizer, loss=workload.loss
        )

    def resume(self, how: Resume) -> Resumed:
        # Importing is not loading.
        exec("\n".join(line for line in how.code.splitlines() if line.startswith("from ")), {})
        lines = compile(how.code, f"<{how.strategy}>", "exec")
        self.variables["path"] = how.path
        if is_cuda := self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with host_growth() as host:
            started = self._clock()
            exec(lines, self.variables)
            resumed = Resumed(seconds=self._clock() - started, host=host)
        if is_cuda:
            resumed.peak_allocated_bytes = torch.cuda.max_memory_allocated()
            resumed.allocated_bytes = torch.cuda.memory_allocated()
            resumed.reserved_bytes = torch.cuda.memory_reserved()
        return resumed

    def step(self) -> float:
        """Gives its seconds."""
        started = self._clock()
        train_step(self.workload)
        return self._clock() - started

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def measure(job: Job, script: Script) -> None:
    trainer = Trainer(job, script)
    script.writer.write(trainer.resume(job.resumes[0]))
    for _ in range(job.steps):
        trainer.step()


def verify(job: Job, script: Script) -> None:
    """Resumes by each strategy in turn, over the state that the last one trained, and times that and a step.

    A trial can do neither: looking at its state would change its memory, and the probe slows it down.
    """
    trainer = Trainer(job, script)
    workload, own_names = trainer.workload, set(script.variables)
    with open(job.digests_path) as file:
        saved = json.load(file)
    # The fresh start's steps would otherwise end at the very state that was saved.
    trainer.step()
    for how in job.resumes:
        workload.optimizer.state.clear()
        torch.cuda.empty_cache()
        load_seconds = trainer.resume(how).seconds
        for name in set(script.variables) - own_names:
            del script.variables[name]
        matches = None if how.strategy == FRESH else _digests(workload, job) == saved
        step_seconds = min(trainer.step() for _ in range(2))
        mapped = _mapped_beyond_state(workload, how.path) if job.device == "cpu" else 0
        script.writer.write(Verified(how.strategy, matches, load_seconds, step_seconds, mapped))


def _digests(workload: Workload, job: Job) -> dict[str, object]:
    # Looking places pending state, so the comparison sees what a step would.
    list(workload.optimizer.state.values())
    return state_digests(
        workload.model.state_dict() if job.subscripts.model is not None else None,
        workload.optimizer.state_dict() if job.subscripts.optimizer is not None else None,
    )


def _mapped_beyond_state(workload: Workload, path: str) -> int:
    """On the CPU, state that aliases a mapped file keeps the rest of that file mapped too."""
    if not os.path.exists("/proc/self/maps"):
        return 0
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        lines = [line for line in maps if line.rstrip("\n").endswith(os.path.realpath(path))]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    state = [value for entry in workload.optimizer.state.values() for value in entry.values()]
    dense = [value for value in state if isinstance(value, torch.Tensor) and value.layout == torch.strided]
    aliased = sum(tensor.nbytes for tensor in dense if any(tensor.data_ptr() in span for span in spans))
    return os.path.getsize(path) - aliased if aliased else 0


def job_error(error: BaseException) -> JobError:
    return JobError(message=_describe(error), out_of_memory=is_out_of_memory(error))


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
