"""The level `view`: a root folder in which every mount is copy-on-write, built in a mount namespace of our own.

Nothing real is reachable unless it is mounted here, and whatever the kernel cannot overlay is mounted read-only.
"""

import contextlib
import os
import re
import stat
import tempfile

from ...base.file_copies import copy_entry, copy_tree
from ...recording.guard_plan import GuardPlan, ancestors, is_within
from . import libc
from .ownership import Allowance, foreign_entries, make_folder_like
from .system_calls import KERNEL_FOLDERS

SHARED_MEMORY = "/dev/shm"
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x2000, 0x4000, 0x40000
# An ordinary user may not drop these from a mount. They have the same numbers in statvfs.
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8


def enter_view(plan: GuardPlan, named: list[str], replaced: dict[str, str], hidden_sockets: str) -> int | None:
    """Gives a descriptor of the changes to shared memory, which would otherwise be gone with the namespace.

    `named` are paths that the command is likely to use. `replaced` has the file to show in place of each program.
    """
    here = os.getcwd()
    view = _View(plan, here)
    # Before the namespace, in which every other owner looks alike.
    foreign = foreign_entries([here, *named], here, plan.writable) if os.getuid() else []
    _enter_namespace()
    view.build(foreign)
    if any(is_within(here, point) for point in plan.read_only):
        raise OSError("the kernel cannot overlay the working folder")
    scratch, *caches = plan.writable
    # Not with the mounts beneath it, since the view itself is one of them.
    view.bind(scratch, beneath=False)
    for folder in (*caches, plan.layer(SHARED_MEMORY)):
        view.bind(folder)
    for path in _listening_sockets():
        if not re.search(hidden_sockets, path):
            # An overlay does not connect a socket. Another user's may be out of reach.
            with contextlib.suppress(OSError):
                view.bind(os.path.realpath(path))
    for program, stand_in in replaced.items():
        libc.call("mount", stand_in, view.root + program, None, _BIND, None, about=program)
    os.chdir(view.root)
    libc.call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
    os.chdir(here)
    return view.shared_memory


def _enter_namespace() -> None:
    user, group = os.getuid(), os.getgid()
    # In a user namespace root could no longer read other users' files, so it does without or not at all.
    libc.call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    libc.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


class _View:
    def __init__(self, plan: GuardPlan, here: str) -> None:
        self._plan, self._here = plan, here
        self._mount_points = _mount_points()
        self._allowance = Allowance()
        self._foreign: list[str] = []
        self.root = os.path.join(plan.folder, "root")
        self._work = os.path.join(plan.folder, "work")
        self.shared_memory: int | None = None

    def build(self, foreign: list[str]) -> None:
        self._foreign = foreign
        with open("/proc/self/uid_map") as users:
            self._plan.unprivileged = users.read().split() != ["0", "0", "4294967295"]
        os.mkdir(self.root)
        os.mkdir(self._work)
        os.makedirs(os.path.dirname(self._plan.layer("/")), exist_ok=True)
        # Without such attributes an overlay mounts, but cannot empty a folder.
        os.setxattr(self.root, "user.test" if self._plan.unprivileged else "trusted.test", b"")
        self._mirror("/")

    def bind(self, path: str, beneath: bool = True) -> None:
        if os.path.exists(self.root + path):
            libc.call("mount", path, self.root + path, None, _BIND | _RECURSIVE * beneath, None, about=path)

    def _mirror(self, path: str) -> None:
        """Mounts what is at `path`, and then each mount beneath it."""
        below = self._mounts_below(path)
        is_folder = os.path.isdir(path)
        if path in KERNEL_FOLDERS:
            libc.call("mount", path, self.root + path, None, _BIND | _RECURSIVE, None, about=path)
            below = [SHARED_MEMORY] if path == "/dev" and os.path.isdir(SHARED_MEMORY) else []
        elif not is_folder or os.statvfs(path).f_flag & os.ST_RDONLY:
            self._bind_read_only(path)
        elif not self._overlay(path):
            if below and self._plan.unprivileged and os.access(path, os.R_OK):
                return self._mirror_each_entry(path)
            self._bind_read_only(path)
        for point in below:
            is_next = not any(other != point and is_within(point, other) for other in below)
            # It may be another user's, or hidden by a later mount.
            if is_next and os.path.exists(point) and os.path.exists(self.root + point):
                self._mirror(point)

    def _bind_read_only(self, path: str) -> None:
        flags, place = os.statvfs(path).f_flag, self.root + path
        libc.call("mount", path, place, None, _BIND | _RECURSIVE, None, about=path)
        libc.call("mount", None, place, None, _REMOUNT | _BIND | _READ_ONLY | flags & _LOCKED_FLAGS, None, about=path)
        if not flags & os.ST_RDONLY and (os.path.isdir(path) or os.access(path, os.W_OK)):
            self._plan.read_only.append(path)

    def _overlay(self, path: str) -> bool:
        upper = layer = self._plan.layer(path)
        is_new = not os.path.exists(layer)
        work = tempfile.mkdtemp(dir=self._work)
        if is_new:
            os.mkdir(layer)
        if path == SHARED_MEMORY:
            # It must stay memory: a GPU cannot pin a file's pages.
            libc.call("mount", "tmpfs", work, "tmpfs", 0, None)
            upper, work = f"{work}/upper", tempfile.mkdtemp(dir=work)
            copy_tree(layer, upper)
            libc.call("mount", upper, layer, None, _BIND, None)
        # By descriptor, since the options cannot hold a comma or a colon.
        folders = [os.open(folder, os.O_PATH) for folder in (path, upper, work)]
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{},".format(*folders)
        options += "userxattr" if self._plan.unprivileged else "redirect_dir=on,index=off,metacopy=off"
        try:
            if is_new and not (self._plan.unprivileged and self._mounts_below(path)):
                self._adopt(path, upper)
            libc.call("mount", "overlay", self.root + path, "overlay", 0, options)
        except OSError:
            return False
        finally:
            for descriptor in folders:
                os.close(descriptor)
        self._plan.covered.append(path)
        if path == SHARED_MEMORY:
            self.shared_memory = os.open(upper, os.O_RDONLY)
        return True

    def _mounts_below(self, path: str) -> list[str]:
        return [point for point in self._mount_points if point != path and is_within(point, path)]

    def _adopt(self, path: str, upper: str) -> None:
        """The kernel copies nothing for an ordinary user that has another owner or group, so it is done beforehand."""
        entries = [entry for entry in self._foreign if entry != path and is_within(entry, path)]
        folders = {above for entry in entries for above in ancestors(entry) if above > path and os.path.isdir(above)}
        for folder in folders:
            os.makedirs(os.path.join(upper, os.path.relpath(folder, path)), exist_ok=True)
        for entry in entries:
            if entry not in folders:
                copy_entry(entry, os.path.join(upper, os.path.relpath(entry, path)))
        for folder in (*folders, path):
            make_folder_like(folder, os.path.join(upper, os.path.relpath(folder, path)))

    def _mirror_each_entry(self, path: str) -> None:
        """An ordinary user may not overlay a folder with mounts beneath it. A folder in scratch stands in for it."""
        layer = self._plan.layer(path)
        libc.call("mount", layer, self.root + path, None, _BIND, None, about=path)
        self._plan.covered.append(path)
        # An earlier run may have filled it, and then changed it.
        is_new, mounted = not os.path.exists(f"{layer}-mounted"), f"{layer}-mounted"
        os.makedirs(mounted, exist_ok=True)
        for entry in os.scandir(path) if is_new else ():
            place = os.path.join(layer, entry.name)
            with contextlib.suppress(PermissionError, FileNotFoundError):
                if entry.is_symlink() or self._is_worth_copying(entry.path):
                    copy_tree(entry.path, place)
                elif stat.S_ISFIFO(entry.stat().st_mode):
                    continue
                else:
                    os.mkdir(place) if entry.is_dir() else os.mknod(place)
                    os.mknod(os.path.join(mounted, entry.name))
        for name in os.listdir(mounted):
            if os.path.exists(os.path.join(path, name)):
                self._mirror(os.path.join(path, name))
        make_folder_like(path, layer)

    def _is_worth_copying(self, path: str) -> bool:
        """A copy can be renamed and removed, and a mount cannot."""
        is_plain = not any(is_within(point, path) for point in (*self._mount_points, *self._plan.writable))
        return is_within(os.path.dirname(path), self._here) and is_plain and self._allowance.take(path)


def _mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = {line.split()[4] for line in table}
    return sorted(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), name)) for name in escaped)


def _listening_sockets() -> set[str]:
    """Those of name services, GPU daemons and databases."""
    with open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {line.rstrip("\n").split(maxsplit=7)[-1] for line in table}
    return {path for path in paths if path.startswith("/") and _is_socket(path)}


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False
