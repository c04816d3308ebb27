"""One trial: build, resume by one strategy's own lines, train, and record what each part cost."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator

import torch

from ...base.memory import CUDA_BLOCK_BYTES, in_cuda_blocks, over_limit
from ...base.strategies import FRESH, Workload
from ...recording.trials import Job, Stage, Trained
from ...recording.writer import Writer
from ..meters import host_growth, limit_memory, nvidia_smi_bytes
from ..tensors import storages_in, tensors_in
from .books import Books
from .digests import state_digests
from .peaks import Peaks
from .prepare import choose_device
from .workloads import build_workload, builder, train_step


def measure(job: Job, writer: Writer) -> None:
    TrialRun(job).measure(writer)


class TrialRun:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.build = builder(job)
        self.device = choose_device(job.device)
        self.peaks = Peaks(self.device)
        self.code = compile(job.code, f"<{job.strategy}>", "exec")
        self.variables: dict[str, object] = {}
        self.stages: list[Stage] = []
        if self.device.type == "cuda":
            limit_memory(self.device, job.memory_limit)
        # Importing is not loading.
        exec("\n".join(line for line in job.code.splitlines() if line.startswith("from ")), {})

    def _check(self, stage: Stage) -> None:
        """The CPU has no cap to set, so its measured tensor bytes are held against the limit."""
        limit = self.job.memory_limit
        if self.device.type == "cpu" and limit and (peak := stage.peak_allocated_bytes or 0) > limit:
            raise MemoryError(over_limit(peak, limit))

    def _resume(self, workload: Workload) -> None:
        self.variables = {
            "torch": torch,
            "path": self.job.path,
            "device": self.device,
            "model": workload.model,
            "optimizer": workload.optimizer,
        }
        exec(self.code, self.variables)

    def train(self, writer: Writer | None = None, books: Books | None = None) -> tuple[Workload, int]:
        """Also gives the peak allocated."""
        with self._stage("build", writer, books):
            workload = build_workload(self.build, self.device, self.job.batch_size)
            self.peaks.wait()
        with self._stage("load", writer, books) as loaded, host_growth() as loaded.host:
            loaded.seconds = self._timed(self._resume, workload)
        take_step = functools.partial(train_step, before_update=books.update_began) if books else train_step
        for step in range(1, self.job.steps + 1):
            with self._stage(f"step {step}", writer, books) as stepped:
                stepped.seconds = self._timed(take_step, workload)
            if books and step == 1:
                books.note_state(workload)
        return workload, max(stage.peak_allocated_bytes or 0 for stage in self.stages)

    @contextlib.contextmanager
    def _stage(self, label: str, writer: Writer | None, books: Books | None) -> Iterator[Stage]:
        if books:
            books.stage_began(label)
        with self.peaks.stage(label) as stage:
            yield stage
        if books:
            books.stage_ended(label)
        self.stages.append(stage)
        if writer:
            writer.write(stage)
        self._check(stage)

    def _timed(self, action: Callable[[Workload], None], workload: Workload) -> float:
        started = time.perf_counter()
        action(workload)
        self.peaks.wait()
        return time.perf_counter() - started

    def measure(self, writer: Writer) -> None:
        books = Books(self.device, self.job.memory_limit)
        workload, _ = self.train(writer, books)
        for event in books.close(workload, self.variables, self.job.steps, self.stages[-1].allocated_bytes):
            writer.write(event)
        held = self._held_bytes(workload)
        smi = self._nvidia_smi_peak() if self.device.type == "cuda" else None
        # Timed apart, since the CPU's meter slows a step down.
        seconds = min(self._timed(train_step, workload) for _ in range(2))
        matches = self._restores_exactly(workload)
        writer.write(Trained(step_seconds=seconds, nvidia_smi_bytes=smi, held_bytes=held, state_matches=matches))

    def _nvidia_smi_peak(self) -> int | None:
        """The driver gives only the present figure, and the allocator may since have released some of its peak."""
        now, peak = nvidia_smi_bytes(self.device), max(stage.peak_reserved_bytes or 0 for stage in self.stages)
        return now + peak - torch.cuda.memory_reserved(self.device) if now else None

    def _held_bytes(self, workload: Workload) -> dict[str, int]:
        """The parts of the ledger's rows that have a finding of their own."""
        state = list(workload.optimizer.state.values())
        saved = {}
        if self.job.keeps_optimizer_dict:
            saved = eval(f"ckpt{self.job.subscripts.optimizer}['state']", self.variables)
        dtypes = {(tensor.shape, tensor.dtype) for tensor in tensors_in(state)}
        cast = storages_in([tensor for tensor in tensors_in(saved) if (tensor.shape, tensor.dtype) not in dtypes])
        counters = [
            entry["step"] for entry in state if isinstance(entry.get("step"), torch.Tensor) and entry["step"].is_cuda
        ]
        return {
            "optimizer-state-cast": sum(self._size(item) for item in cast.values() if item.device == self.device),
            "file-mapped": self._mapped_beyond(state),
            "step-on-device": CUDA_BLOCK_BYTES * len(counters),
        }

    def _mapped_beyond(self, state: object) -> int:
        """On the CPU, state that aliases a mapped file keeps the rest of that file mapped too."""
        if self.device.type != "cpu" or not os.path.exists("/proc/self/maps"):
            return 0
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            lines = [line for line in maps if line.rstrip("\n").endswith(os.path.realpath(self.job.path))]
        spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
        aliased = [
            storage for storage in storages_in(state).values() if any(storage.data_ptr() in span for span in spans)
        ]
        return os.path.getsize(self.job.path) - sum(storage.nbytes() for storage in aliased) if spans else 0

    def _size(self, storage: torch.UntypedStorage) -> int:
        return in_cuda_blocks(storage.nbytes()) if self.device.type == "cuda" else storage.nbytes()

    def _restores_exactly(self, workload: Workload) -> bool | None:
        """Resumes once more, over the trained state. Looking at the first resume would have changed its memory."""
        if self.job.strategy == FRESH:
            return None
        self.variables.clear()
        workload.optimizer.state.clear()
        if self.device.type == "cuda":
            limit_memory(self.device, None)
        self._resume(workload)
        self.variables.clear()
        # Looking places pending state, so the comparison sees what a step would.
        list(workload.optimizer.state.values())
        has = self.job.subscripts
        restored = state_digests(
            workload.model.state_dict() if has.model is not None else None,
            workload.optimizer.state_dict() if has.optimizer is not None else None,
        )
        with open(os.path.join(self.job.scratch, "digests.json")) as file:
            return bool(restored == json.load(file))
