"""Finds what the kernel would not copy for an ordinary user: entries with another owner, or with a project's group."""

import collections
import contextlib
import os
import stat

from ...recording.guard_plan import ancestors, is_within

_MOST_ENTRIES, _MOST_BYTES = 5_000, 64 * 2**20
# A folder with more entries than this holds data, and no output.
_MOST_IN_A_FOLDER = 500


class Allowance:
    """How much may still be copied before a trial starts."""

    def __init__(self) -> None:
        self._entries, self._bytes = _MOST_ENTRIES, _MOST_BYTES

    def take(self, path: str) -> bool:
        """Whether a file or a whole folder fits."""
        entries, nbytes, pending = self._entries, self._bytes, [path]
        try:
            while pending and len(pending) <= entries and nbytes >= 0:
                status = os.lstat(current := pending.pop())
                entries, nbytes = entries - 1, nbytes - status.st_size
                if stat.S_ISDIR(status.st_mode):
                    pending += [os.path.join(current, name) for name in os.listdir(current)]
                elif stat.S_ISREG(status.st_mode) and not os.access(current, os.R_OK):
                    return False
        except OSError:
            return False
        if pending or nbytes < 0:
            return False
        self._entries, self._bytes = entries, nbytes
        return True


def foreign_entries(named: list[str], here: str, left_out: list[str]) -> list[str]:
    """The folders above each named path, and the folders and small files within `here` that the user may change."""
    found = {above for path in named for above in ancestors(path) if os.path.isdir(above) and _is_foreign(above)}
    allowance, pending, seen = Allowance(), collections.deque([here]), 0
    while pending and seen < _MOST_ENTRIES:
        with contextlib.suppress(OSError):
            entries = list(os.scandir(pending.popleft()))
            for entry in entries if len(entries) <= _MOST_IN_A_FOLDER else ():
                seen += 1
                if entry.name == ".git" or any(is_within(entry.path, folder) for folder in left_out):
                    continue
                if entry.is_symlink():
                    above = ancestors(os.path.realpath(entry.path))
                    found |= {folder for folder in above if os.path.isdir(folder) and _is_foreign(folder)}
                    continue
                if entry.is_dir():
                    pending.append(entry.path)
                may_change = _is_foreign(entry.path) and os.access(entry.path, os.W_OK)
                if may_change and (entry.is_dir() or allowance.take(entry.path)):
                    found.add(entry.path)
    return sorted(found)


def _is_foreign(path: str) -> bool:
    status = os.lstat(path)
    return (status.st_uid, status.st_gid) != (os.getuid(), os.getgid())


def make_folder_like(real: str, copy: str) -> None:
    """Where the copy must be the user's own, its owner may write only if the user may write in the real one."""
    status = os.stat(real)
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, status.st_uid, status.st_gid)
    except OSError:
        mode = mode & ~0o700 | (0o700 if os.access(real, os.W_OK) else 0o500)
    os.chmod(copy, mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
