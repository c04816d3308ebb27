"""A private copy that is made only when a writer comes.

Linux makes whoever opens a leased file for writing wait until the lease is given up. lease_keeper.py then makes the
copy, and gives it up. Deleting or replacing the file does no harm, since it is open.
"""

import contextlib
import io
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO

from ...base.errors import changed_while_read
from ...base.host import ranks_on_this_host
from ...base.mounts import mount_of
from ...base.text import MIB
from .fetched import Range, joined_ranges

if sys.platform == "linux":
    import fcntl

# On any other, a writer may come from another host, and this kernel would not know.
_LOCAL_KINDS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "tmpfs", "overlay")
# Less is copied sooner than the keeper starts.
MIN_BYTES = 64 * MIB
# A lease is taken only where a disk as slow as this would finish the copy before the kernel ends the wait.
_SLOW_BYTES_A_SECOND = 100 * MIB
# Ranges that are nearer than this are copied as one.
_GAP_BYTES = MIB


def can_lease(path: str, nbytes: int) -> bool:
    if sys.platform != "linux" or nbytes < MIN_BYTES or getattr(sys, "frozen", False):
        return False
    is_in_time = nbytes * ranks_on_this_host() < _SLOW_BYTES_A_SECOND * _seconds_to_copy()
    return is_in_time and mount_of(path).kind in _LOCAL_KINDS


def _seconds_to_copy() -> int:
    try:
        return int(Path("/proc/sys/fs/lease-break-time").read_text()) - 1
    except OSError:
        return 0


class LeasedFile(io.FileIO):
    """Its descriptor is the checkpoint's until a writer has come, and then the copy's, with the same offsets.

    A read counts only if `is_intact` afterwards, or if it began after `use_copy`.
    """

    def __init__(self, path: str, ranges: list[Range], copy: IO[bytes]) -> None:
        """Raises OSError if the file is another user's, or is open for writing."""
        super().__init__(path)
        self.is_copy, self._copy, self._owner = False, copy, os.getpid()
        self._size = os.fstat(self.fileno()).st_size
        try:
            # The default, SIGIO, would end this process. This one is ignored, and then nobody is signalled at all.
            fcntl.fcntl(self, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(self, fcntl.F_SETOWN, 0)
            descriptors = self.fileno(), copy.fileno()
            runs = joined_ranges(ranges, _GAP_BYTES, math.inf)
            words = [*descriptors, _seconds_to_copy(), *(f"{start}:{end}" for start, end in runs)]
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("lease_keeper.py")), *map(str, words)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except BaseException:
            super().close()
            copy.close()
            raise

    def has_keeper(self) -> bool:
        """Waits for it to start."""
        assert self._keeper.stdout is not None
        return self._keeper.stdout.read(1) == b"1"

    def is_intact(self) -> bool:
        return fcntl.fcntl(self, fcntl.F_GETLEASE) == fcntl.F_RDLCK

    def use_copy(self) -> None:
        """Has the copy made, if no writer has. Any thread or fork may call this."""
        assert self._keeper.stdin is not None and self._keeper.stdout is not None
        if self.is_copy:
            return
        with contextlib.suppress(BrokenPipeError):
            self._keeper.stdin.write(b"1")
        # It returns when the keeper has ended.
        self._keeper.stdout.read()
        if os.fstat(self._copy.fileno()).st_size <= self._size:
            raise changed_while_read(str(self.name))
        os.dup2(self._copy.fileno(), self.fileno(), inheritable=False)
        self.is_copy = True

    def close(self) -> None:
        # A forked worker has our descriptors too, so closing them would end neither the keeper nor the lease.
        if not self.closed and os.getpid() == self._owner:
            with self._keeper:
                self._keeper.kill()
            with contextlib.suppress(OSError):
                fcntl.fcntl(self, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._copy.close()
        super().close()
