"""What kind of filesystem a folder is on, and what that allows."""

import contextlib
import os
import sys
from typing import NamedTuple

# The ioctl that asks for a reflink, which shares the blocks where the filesystem can.
FICLONE = 0x40049409
# These take writes in any order, although not all of them have unnamed files.
_SHARED_OR_LAYERED = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs", "smb3", "overlay")


class Mount(NamedTuple):
    """Both are empty where the system does not say."""

    # Such as "ext4" or "fuse.gcsfuse".
    kind: str = ""
    source: str = ""


def mount_of(path_or_descriptor: str | int) -> Mount:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as lines:
            device = os.stat(path_or_descriptor).st_dev
            number = f"{os.major(device)}:{os.minor(device)}"
            for line in lines:
                mount, _, filesystem = line.partition(" - ")
                if mount.split()[2] == number:
                    return Mount(*filesystem.split()[:2])
    return Mount()


def open_unnamed(folder: str) -> int | None:
    """The descriptor of a new file that has no name yet, so that a kill leaves nothing behind."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if os.path.isdir("/proc/self/fd") else None
    except (OSError, AttributeError):
        return None


def may_be_bucket(folder: str) -> bool:
    """A mounted bucket takes a file's bytes only in order, or uploads all of them again at each sync.

    A sandbox or a virtual machine shows one under a kind of its own, so whatever is not known to be a disk counts.
    """
    kind = mount_of(folder).kind
    if not kind or kind in _SHARED_OR_LAYERED:
        return False
    if kind.startswith("fuse") or (descriptor := open_unnamed(folder)) is None:
        return True
    os.close(descriptor)
    return False
