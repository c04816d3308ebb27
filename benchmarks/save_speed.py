"""Times a save of model and optimizer by save_checkpoint and by its peers, and measures the memory that it takes.

    python benchmarks/save_speed.py [--size small|medium|full] [--repeats 3] [--writes 8] [--folder DIR]
    python benchmarks/save_speed.py --large-gb 42.5

"Stall" is how long training stops. "On disk" is the time until the checkpoint is written and synced. The paths that
keep memory between saves are saved once before they are timed, and that first save gives their host memory.
--large-gb saves that much random data once instead, to show that host memory does not grow with the file. Linux only.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from tabulate import tabulate
from torch.distributed.checkpoint.state_dict import get_state_dict

from checkpoint_doctor import Checkpointer, Workload, save_checkpoint
from checkpoint_doctor.probe.meters import environment, host_growth
from checkpoint_doctor.workloads.build import train_step
from checkpoint_doctor.workloads.builtin import gpt

MIB = 2**20
# A write that failed leaves no file to wait for.
_MOST_STEPS = 500
_STEPS_ALONE = 15
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# It starts a save. What it returns waits until the checkpoint is on disk.
Save = Callable[[], Callable[[], object]]


@dataclass
class Measured:
    stall_seconds: float
    durable_seconds: float
    host_bytes: int
    device_bytes: int

    def __str__(self) -> str:
        return (
            f"stall {self.stall_seconds:.3f} s, on disk {self.durable_seconds:.2f} s, "
            f"host {self.host_bytes // MIB} MiB, device {self.device_bytes // MIB} MiB"
        )


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def sync_file(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def tensors_of(work: Workload) -> dict[str, torch.Tensor]:
    state = work.optimizer.state_dict()["state"]
    moments = {f"{number}.{key}": value for number, entry in state.items() for key, value in entry.items()}
    return dict(work.model.named_parameters()) | moments


def paths(work: Workload, folder: Path) -> dict[str, Save]:
    file = folder / "last.pt"
    cached_writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=True)

    def with_torch() -> Callable[[], object]:
        torch.save({"model": work.model.state_dict(), "optimizer": work.optimizer.state_dict()}, file)
        return lambda: sync_file(file)

    def with_safetensors() -> Callable[[], object]:
        save_file(tensors_of(work), file)
        return lambda: sync_file(file)

    def with_dcp(writer: dcp.FileSystemWriter) -> Callable[[], object]:
        model, optimizer = get_state_dict(work.model, work.optimizer)
        # Its writer syncs each file.
        future: Future[object] = dcp.async_save({"model": model, "optimizer": optimizer}, storage_writer=writer)
        return future.result

    def in_foreground() -> Callable[[], object]:
        save_checkpoint(file, work.model, work.optimizer)
        return lambda: None

    return {
        "torch.save": with_torch,
        "save_checkpoint": in_foreground,
        "save_checkpoint, background": lambda: (
            save_checkpoint(file, work.model, work.optimizer, background=True).result
        ),
        "safetensors (tensors only)": with_safetensors,
        "dcp.async_save, cached": lambda: with_dcp(cached_writer),
        "dcp.async_save": lambda: with_dcp(dcp.FileSystemWriter(folder / "dcp")),
    }


def empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    synchronize()


def measure(save: Save) -> Measured:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    with host_growth(interval=0.02) as host:
        started = time.perf_counter()
        wait = save()
        synchronize()
        stalled = time.perf_counter()
        wait()
        durable = time.perf_counter()
    return Measured(
        stalled - started, durable - started, host.peak_bytes, torch.cuda.max_memory_allocated() - allocated
    )


def pinned_copy_seconds(nbytes: int) -> float:
    host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    device = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    return min(measure(lambda: host.copy_(device, non_blocking=True).size).stall_seconds for _ in range(3))


def step_seconds(work: Workload, goes_on: Callable[[int], bool]) -> list[float]:
    seconds: list[float] = []
    while not seconds or goes_on(len(seconds)):
        started = time.perf_counter()
        train_step(work)
        synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds


def report_slowdown(work: Workload, folder: Path, writes: int) -> None:
    """A Checkpointer's write also looks for NaN. Steps alone are timed before and after each write."""
    step_seconds(work, lambda count: count < 3)
    with Checkpointer(folder, work.model, work.optimizer) as checkpoints:
        starts = {
            "save_checkpoint": lambda: save_checkpoint(folder / "last.pt", work.model, work.optimizer, background=True),
            "Checkpointer": checkpoints.save,
        }
        for name, start in starts.items():
            alone, beside = step_seconds(work, lambda count: count < _STEPS_ALONE), []
            for _ in range(writes):
                empty(folder)
                future = start()
                beside += step_seconds(work, lambda count: count < _MOST_STEPS and not any(folder.glob("*.pt")))
                wait = future.result if future else checkpoints.wait
                wait()
                alone += step_seconds(work, lambda count: count < _STEPS_ALONE)
            usual, slowed = statistics.mean(alone), statistics.mean(beside)
            print(
                f"A step takes {usual * 1000:.1f} ms, and {slowed * 1000:.1f} ms during a write by {name}: "
                f"{slowed / usual - 1:+.1%}, as the mean of {len(alone)} and of {len(beside)} steps.",
                flush=True,
            )


def compare(folder: Path, size: str, repeats: int, writes: int, only: str) -> None:
    work = gpt(DEVICE, None, size)
    train_step(work)
    nbytes = sum(tensor.nbytes for tensor in tensors_of(work).values())
    print(f"{nbytes / 1e9:.2f} GB, {environment(DEVICE)}, {os.cpu_count()} cores", flush=True)
    if ON_GPU:
        print(f"The limit for a stall, one pinned copy: {pinned_copy_seconds(nbytes):.3f} s", flush=True)
    report_slowdown(work, folder, writes)
    saves = {name: save for name, save in paths(work, folder).items() if only in name}
    if not ON_GPU:
        # It pins memory, which needs a GPU.
        saves.pop("dcp.async_save, cached", None)
    first, runs = {}, {name: [] for name in saves}
    # In rounds, so that a slow spell of the machine does not fall on one path.
    for _ in range(repeats):
        for name, save in saves.items():
            if name.endswith(("cached", "background")) and name not in first:
                empty(folder)
                first[name] = measure(save)
                print(f"{name}, first: {first[name]}", flush=True)
            empty(folder)
            runs[name].append(measure(save))
            print(f"{name}: {runs[name][-1]}", flush=True)
    rows = []
    for name, measured in runs.items():
        every = [*measured, first.get(name, measured[0])]
        stalls, durable = [run.stall_seconds for run in measured], [run.durable_seconds for run in measured]
        rows.append(
            [
                name,
                statistics.median(stalls),
                first[name].stall_seconds if name in first else None,
                statistics.median(durable),
                f"{min(durable):.2f} to {max(durable):.2f}",
                max(run.host_bytes for run in every) // MIB,
                max(run.device_bytes for run in every) // MIB,
            ]
        )
    headers = ["path", "stall s", "first stall s", "on disk s", "range", "host MiB", "device MiB"]
    print(tabulate(rows, headers, "github", floatfmt=".3f", missingval="-"), flush=True)


def save_large(folder: Path, gigabytes: float) -> None:
    sizes = [int(gigabytes * 1e9 / 8 / 4)] * 8
    model = torch.nn.ParameterList(torch.rand(size, device=DEVICE) for size in sizes)
    synchronize()
    measured = measure(lambda: (save_checkpoint(folder / "large.pt", model), lambda: None)[1])
    loaded = torch.load(folder / "large.pt", map_location="cpu", mmap=True, weights_only=True)["model"]
    for name, param in model.state_dict().items():
        torch.testing.assert_close(loaded[name][-MIB:], param[-MIB:].cpu(), rtol=0, atol=0)
    print(
        f"{(folder / 'large.pt').stat().st_size / 1e9:.1f} GB in {measured.durable_seconds:.1f} s, with "
        f"{measured.host_bytes // MIB} MiB of host memory and {measured.device_bytes // MIB} MiB on the device."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="full", choices=["small", "medium", "full"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--writes", type=int, default=8, help="how many background writes to time steps beside")
    parser.add_argument("--only", default="", help="time only the paths whose name contains this")
    parser.add_argument("--folder", help="where to write; by default the system's temporary folder")
    parser.add_argument("--large-gb", type=float)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    # A save that fell back to the foreground would not be the path that its row names.
    warnings.filterwarnings("error", "Saving in the foreground")
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        if args.large_gb:
            save_large(Path(scratch), args.large_gb)
        else:
            compare(Path(scratch), args.size, args.repeats, args.writes, args.only)


if __name__ == "__main__":
    main()
