"""The host's memory and disk: how much is left, and how many ranks share it."""

import contextlib
import ctypes
import os
import shutil

# Under /sys/fs/cgroup, for versions 2 and 1: the folder, the limit's file, the usage's file.
_CGROUP_FILES = (("", "memory.max", "memory.current"), ("/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"))
_IN_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs")


def ranks_on_this_host() -> int:
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(count)) if count.isdecimal() else 1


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
    group = next((line.split(":", 2)[2] for line in lines if ":memory:" in line or line.startswith("0::")), "/")
    while True:
        for folder, limit, used in _CGROUP_FILES:
            base = f"/sys/fs/cgroup{folder}{group}"
            with contextlib.suppress(OSError, ValueError):
                # Usage includes page cache, which the kernel gives back.
                words = _text(f"{base}/memory.stat").split()
                cache = int(words[words.index("inactive_file") + 1])
                free = min(free, int(_text(f"{base}/{limit}")) - int(_text(f"{base}/{used}")) + cache)
        if not group.strip("/"):
            return max(0, free)
        group = os.path.dirname(group)


def has_room_on_disk(folder: str, nbytes: int) -> bool:
    """False for a folder that is kept in memory."""
    try:
        return not _is_in_memory(folder) and shutil.disk_usage(folder).free > nbytes
    except OSError:
        return False


def _is_in_memory(folder: str) -> bool:
    if not os.path.exists("/proc/self/mountinfo"):
        return False
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in _text("/proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if mount.split()[2] == number:
            return filesystem.split()[0] in _IN_MEMORY_FILESYSTEMS
    return False


def memory_at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
