"""Reading host memory, the figure that nvidia-smi shows, and the versions in use."""

import contextlib
import functools
import os
import platform
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..fixes.expandable_segments import allocator_settings
from ..recording.events import Setting
from ..recording.workload_jobs import HostGrowth


class HostMemory(NamedTuple):
    anonymous: int
    file_backed: int


@functools.cache
def _descriptor(name: str, pid: int) -> int:
    """A watched run asks at every step, and opening the file costs as much as reading it. A fork needs its own."""
    return os.open(f"/proc/self/{name}", os.O_RDONLY)


@functools.lru_cache(maxsize=1)
def _status(pid: int, page_counts: bytes) -> list[bytes]:
    """The kernel takes long to write this out, so it is read again only once the counts of pages have changed."""
    return os.pread(_descriptor("status", pid), 2**14, 0).partition(b"RssAnon:")[2].split(None, 8)


def host_memory() -> HostMemory | None:
    """Shared memory, which pinned buffers are, counts as anonymous: the kernel cannot drop it."""
    try:
        pid = os.getpid()
        descriptor = _descriptor("statm", pid)
        words = _status(pid, os.pread(descriptor, 2**8, 0))
        if words[2:8:3] == [b"RssFile:", b"RssShmem:"]:
            return HostMemory((int(words[0]) + int(words[6])) * 1024, int(words[3]) * 1024)
    except OSError:
        pass
    try:
        import psutil
    except ImportError:
        return None
    return HostMemory(psutil.Process().memory_info().rss, 0)


@contextlib.contextmanager
def host_growth(interval: float = 0.004) -> Iterator[HostGrowth]:
    """What it yields is filled in on leaving."""
    growth = HostGrowth()
    before, done = host_memory(), threading.Event()
    if before is None:
        yield growth
        return
    peaks = [0, 0, 0]

    def sample() -> tuple[int, int]:
        now = host_memory() or before
        anonymous, file_backed = now.anonymous - before.anonymous, now.file_backed - before.file_backed
        peaks[:] = map(max, peaks, (anonymous + file_backed, anonymous, file_backed))
        return anonymous, file_backed

    def keep_sampling() -> None:
        while not done.wait(interval):
            sample()

    sampler = threading.Thread(target=keep_sampling, daemon=True)
    sampler.start()
    try:
        yield growth
    finally:
        done.set()
        sampler.join()
    growth.kept_anonymous_bytes, growth.kept_file_bytes = sample()
    growth.peak_bytes, growth.peak_anonymous_bytes, growth.peak_file_bytes = peaks


def resident_record() -> int:
    """The most that the process has ever had in memory, files included. Zero where the system does not say."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def private_bytes(pid: int) -> int | None:
    """What a process has written to and shares with no other. A forked worker starts with next to none."""
    for name in ("smaps_rollup", "smaps"):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
            return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(b"Private_Dirty:"))
    return None


def nvidia_smi_bytes(device: torch.device) -> int | None:
    """This process's memory on the GPU. None where the driver does not know our pid, as in most containers."""
    # torch 2.4 does not give the UUID. A process that uses only one GPU does not need it.
    wanted = str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))
    used = []
    try:
        import pynvml

        pynvml.nvmlInit()
        for number in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            if str(pynvml.nvmlDeviceGetUUID(handle)).endswith(wanted):
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                used += [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
    except Exception:
        return None
    return int(used[0]) if len(used) == 1 and used[0] else None


def limit_memory(device: torch.device | int, nbytes: int | None) -> None:
    total = torch.cuda.get_device_properties(device).total_memory
    with _keeping_current_gpu(device):
        torch.cuda.set_per_process_memory_fraction(min(1.0, (nbytes or total) / total), device)


def memory_limit(device: torch.device) -> int | None:
    """None where there is none, or torch is too old to be asked."""
    with _keeping_current_gpu(device):
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(fraction * torch.cuda.get_device_properties(device).total_memory) if fraction < 1 else None


def _keeping_current_gpu(device: torch.device | int) -> contextlib.AbstractContextManager[object]:
    """In torch 2.8, for one, the calls about a GPU's memory fraction leave that GPU as the current one."""
    return torch.cuda.device(device) if torch.cuda.device_count() > 1 else contextlib.nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def environment(device: torch.device) -> dict[str, Setting]:
    facts: dict[str, Setting] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("lightning", "pytorch_lightning", "transformers", "accelerate"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            facts[name] = str(version)
    facts["cuda"] = torch.version.cuda
    if device.type == "cuda":
        facts["hardware"] = torch.cuda.get_device_name(device)
    else:
        facts["hardware"] = f"{platform.machine()} CPU, {os.cpu_count()} cores"
    facts["allocator_settings"] = allocator_settings(os.environ)
    return facts
