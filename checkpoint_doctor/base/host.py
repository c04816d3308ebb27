"""The host's memory and disk: how much is left, and how many ranks share it."""

import contextlib
import ctypes
import os
import re
import shutil
import sys
from collections.abc import Iterator

from .mounts import mount_of

# Of torchrun and Accelerate, DeepSpeed, Open MPI, MPICH and Intel MPI, and MVAPICH. srun may have started any of them.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
# Under /sys/fs/cgroup, for versions 2 and 1: the folder, the limits' files, the usage's file, and the lines of
# memory.stat for what the kernel takes back before it kills. In version 1, only the totals include the groups beneath.
_CGROUP_FILES = (
    ("", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable")),
    ("/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)
_IN_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs")


def distributed_rank() -> tuple[int, int] | None:
    """This process's rank, and the world size. None outside a process group. It does not import torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def rank_and_world_size() -> tuple[int, int]:
    return distributed_rank() or (0, 1)


def ranks_on_this_host() -> int:
    if said := next(filter(None, map(_count, _LOCAL_RANKS)), None):
        return said
    joined = distributed_rank()
    ranks = joined[1] if joined else _count("WORLD_SIZE")
    if tasks := _count("SLURM_STEP_NUM_TASKS"):
        # A task may start ranks of its own.
        return _tasks_on_this_node() * max(1, ranks // tasks)
    # Lightning's launcher and `spawn` say nothing, and start one rank for each GPU unless all are on this host.
    if ranks < 2 or re.match(r"localhost$|127\.|::1$", os.environ.get("MASTER_ADDR", "")):
        return max(1, ranks)
    gpus = sys.modules["torch"].cuda.device_count() if joined else 0
    return min(ranks, gpus or os.cpu_count() or 1)


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _tasks_on_this_node() -> int:
    """Slurm writes 8(x2),4 for three nodes, of which the last has four."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return max(counts[_count("SLURM_NODEID") :][:1] or [1])


def _text(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def host_free_bytes() -> int | None:
    """The least of what the machine, a container and a batch job allow. None outside Linux."""
    try:
        free = int(_text("/proc/meminfo").partition("MemAvailable:")[2].split()[0]) * 1024
        lines = _text("/proc/self/cgroup").splitlines()
    except (OSError, IndexError):
        return None
    # A host with both versions has the memory controller in the first.
    groups = {name: line.split(":", 2)[2] for line in lines for name in line.split(":")[1].split(",")}
    group = groups.get("memory") or groups.get("", "/")
    while True:
        free = min([free, *_free_in_cgroup(group)])
        if not group.strip("/"):
            return max(0, free)
        group = os.path.dirname(group)


def _free_in_cgroup(group: str) -> Iterator[int]:
    """Under each limit that it has."""
    for folder, limits, used, reclaimable in _CGROUP_FILES:
        base = f"/sys/fs/cgroup{folder}{group}"
        for limit in limits:
            with contextlib.suppress(OSError, ValueError):
                words = _text(f"{base}/memory.stat").split()
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                held = int(_text(f"{base}/{used}")) - sum(stat.get(name, 0) for name in reclaimable)
                # A container does not see the groups above its own, but version 1 tells it their limit.
                yield min(own := int(_text(f"{base}/{limit}")), stat.get("hierarchical_memory_limit", own)) - held


def has_room_on_disk(folder: str, nbytes: int) -> bool:
    """False for a folder that is kept in memory."""
    try:
        return mount_of(folder).kind not in _IN_MEMORY_FILESYSTEMS and shutil.disk_usage(folder).free > nbytes
    except OSError:
        return False


def memory_at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
