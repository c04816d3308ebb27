"""The ranks that share a host, and the memory that they can have."""

import os

import pytest
import torch

from checkpoint_doctor.base import host
from checkpoint_doctor.base.text import GIB

SRUN = "SLURM_STEP_NUM_TASKS=20 SLURM_STEP_TASKS_PER_NODE=8(x2),4"


@pytest.mark.parametrize(
    ("variables", "group_size", "expected"),
    [
        ("", 0, 1),
        ("LOCAL_WORLD_SIZE=8 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)", 16, 8),
        ("LOCAL_SIZE=8", 0, 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=8", 0, 8),
        ("MPI_LOCALNRANKS=8", 0, 8),
        (f"{SRUN} SLURM_NODEID=1", 0, 8),
        (f"{SRUN} SLURM_NODEID=2", 20, 4),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)", 16, 8),
        ("SLURM_NTASKS_PER_NODE=8", 0, 1),
        ("WORLD_SIZE=8 MASTER_ADDR=127.0.0.1", 0, 8),
        ("MASTER_ADDR=localhost", 8, 8),
        ("MASTER_ADDR=first", 16, 4),
    ],
)
def test_ranks_are_counted_under_each_launcher(monkeypatch, variables, group_size, expected):
    for name, value in (item.split("=") for item in variables.split()):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: group_size > 0)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: group_size)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert host.ranks_on_this_host() == expected


def version_1(limit, used, **stat):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def version_2(limit, used, high="max", **stat):
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


CACHE = {"total_inactive_file": 10, "total_active_file": 30}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("3:memory:/a/b\n0::/", {"memory/a": version_1(48, 45, **CACHE), "memory/a/b": version_1(2**33, 45)}, 43),
        ("0::/x\n3:cpu,memory:/docker/1", {"memory": version_1(2**33, 45, hierarchical_memory_limit=50, **CACHE)}, 45),
        ("0::/a/b", {"a": version_2(48, 45, inactive_file=1, active_file=39), "a/b": version_2("max", 45)}, 43),
        ("0::/", {".": version_2("max", 5, high=20, shmem=4)}, 15),
        ("0::/", {".": version_2(8, 9)}, 0),
        ("0::/a", {}, 500),
    ],
)
def test_free_memory_is_the_least_that_any_cgroup_allows(monkeypatch, membership, groups, expected):
    def shown(value):
        if isinstance(value, dict):
            return "".join(f"{name} {shown(item)}\n" for name, item in value.items())
        return f"{value if value == 'max' else value * GIB}"

    files = {"/proc/meminfo": f"MemAvailable: {500 * GIB // 1024} kB", "/proc/self/cgroup": membership}
    for group, contents in groups.items():
        files |= {os.path.normpath(f"/sys/fs/cgroup/{group}/{name}"): shown(item) for name, item in contents.items()}

    def read(path):
        if os.path.normpath(path) not in files:
            raise FileNotFoundError(path)
        return files[os.path.normpath(path)]

    monkeypatch.setattr(host, "_text", read)
    assert host.host_free_bytes() == expected * GIB
