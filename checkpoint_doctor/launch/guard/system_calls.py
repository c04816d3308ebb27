"""The calls of Linux that change a file or start a program, and where each has its paths."""

import os
from typing import Literal, NamedTuple

# The kernel's own, where nobody keeps files.
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# io_uring_setup, openat2, fchmodat2, setxattrat and removexattrat. Programs go back to the older calls without them.
UNSUPPORTED = (425, 437, 452, 463, 466)


class Architecture(NamedTuple):
    audit: int
    seccomp: int


ARCHITECTURES = {"x86_64": Architecture(0xC000003E, 317), "aarch64": Architecture(0xC00000B7, 277)}


class Path(NamedTuple):
    # The positions of the folder's descriptor and of the name. Without a name, the descriptor is the file's own.
    folder: int | None
    name: int | None
    use: Literal["makes", "changes", "writes", "runs"] = "changes"
    follows_links: bool = False


class Call(NamedTuple):
    # By architecture, in the order of ARCHITECTURES.
    numbers: tuple[int, int | None]
    paths: tuple[Path, ...]
    open_flags: int | None = None
    # The position of the flags that may hold AT_SYMLINK_NOFOLLOW.
    link_flags: int | None = None


_BY_NAME, _THROUGH_LINKS, _BY_DESCRIPTOR = (Path(None, 0),), (Path(None, 0, follows_links=True),), (Path(0, None),)
_AT_THROUGH_LINKS = (Path(0, 1, follows_links=True),)
_RENAME_AT = (Path(0, 1), Path(2, 3, "writes"))
_CALLS = {
    "open": Call((2, None), (Path(None, 0, "writes", True),), open_flags=1),
    "openat": Call((257, 56), (Path(0, 1, "writes", True),), open_flags=2),
    "creat": Call((85, None), (Path(None, 0, "writes", True),)),
    "mkdir": Call((83, None), (Path(None, 0, "makes"),)),
    "mkdirat": Call((258, 34), (Path(0, 1, "makes"),)),
    "mknod": Call((133, None), (Path(None, 0, "makes"),)),
    "mknodat": Call((259, 33), (Path(0, 1, "makes"),)),
    "symlink": Call((88, None), (Path(None, 1, "makes"),)),
    "symlinkat": Call((266, 36), (Path(1, 2, "makes"),)),
    "link": Call((86, None), (Path(None, 0), Path(None, 1, "makes"))),
    "linkat": Call((265, 37), (Path(0, 1, follows_links=True), Path(2, 3, "makes"))),
    "rename": Call((82, None), (Path(None, 0), Path(None, 1, "writes"))),
    "renameat": Call((264, 38), _RENAME_AT),
    "renameat2": Call((316, 276), _RENAME_AT),
    "rmdir": Call((84, None), _BY_NAME),
    "unlink": Call((87, None), _BY_NAME),
    "unlinkat": Call((263, 35), (Path(0, 1),)),
    "truncate": Call((76, 45), _THROUGH_LINKS),
    "chmod": Call((90, None), _THROUGH_LINKS),
    "fchmod": Call((91, 52), _BY_DESCRIPTOR),
    "fchmodat": Call((268, 53), _AT_THROUGH_LINKS),
    "chown": Call((92, None), _THROUGH_LINKS),
    "lchown": Call((94, None), _BY_NAME),
    "fchown": Call((93, 55), _BY_DESCRIPTOR),
    "fchownat": Call((260, 54), _AT_THROUGH_LINKS, link_flags=4),
    "utime": Call((132, None), _THROUGH_LINKS),
    "utimes": Call((235, None), _THROUGH_LINKS),
    "futimesat": Call((261, None), _AT_THROUGH_LINKS),
    "utimensat": Call((280, 88), _AT_THROUGH_LINKS, link_flags=3),
    "setxattr": Call((188, 5), _THROUGH_LINKS),
    "lsetxattr": Call((189, 6), _BY_NAME),
    "fsetxattr": Call((190, 7), _BY_DESCRIPTOR),
    "removexattr": Call((197, 14), _THROUGH_LINKS),
    "lremovexattr": Call((198, 15), _BY_NAME),
    "fremovexattr": Call((199, 16), _BY_DESCRIPTOR),
    "execve": Call((59, 221), (Path(None, 0, "runs"),)),
}


def calls_of(machine: str) -> dict[int, Call]:
    column = list(ARCHITECTURES).index(machine)
    return {number: call for call in _CALLS.values() if (number := call.numbers[column]) is not None}
