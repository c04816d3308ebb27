"""Answers the calls that a `restricted` trial makes to change files, and notes the path of each that it refuses."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import struct

from ...base.file_copies import remove_tree
from ...recording.guard_plan import GuardPlan, Refusal, is_within
from .programs import LAUNCHERS
from .system_calls import KERNEL_FOLDERS, Call, Path, calls_of
from .view import SHARED_MEMORY

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
# struct seccomp_notif and struct seccomp_notif_resp.
_REQUEST, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_AT_WORKING_FOLDER, _AT_NO_FOLLOW, _LONGEST_PATH = -100, 0x100, 4096
_OWN_FOLDER = re.compile(r"^/(proc/(thread-)?self(?=/)|dev(?=/fd/))")
_POLL_MILLISECONDS = 50


class Supervisor:
    def __init__(self, plan: GuardPlan) -> None:
        self._plan, self._calls = plan, calls_of(os.uname().machine)
        # What the trial has made in shared memory. The rest is the user's.
        self._shared: set[str] = set()
        self.should_stop = False

    def serve(self, listener: int) -> None:
        """Once this returns, the trial's calls fail, so nothing gets past."""
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        try:
            while not self.should_stop:
                for _, events in waiting.poll(_POLL_MILLISECONDS):
                    if not events & select.POLLIN:
                        return
                    # The caller may have been killed meanwhile.
                    with contextlib.suppress(FileNotFoundError, InterruptedError):
                        self._answer(listener)
        finally:
            os.close(listener)
            for path in self._shared:
                with contextlib.suppress(OSError):
                    remove_tree(path)

    def _answer(self, listener: int) -> None:
        fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST.size))
        identity, pid, _, number, _, _, *arguments = _REQUEST.unpack(request)
        call = self._calls[number]
        try:
            error = next(filter(None, (self._judge(pid, call, path, arguments) for path in call.paths)), 0)
        except (OSError, OverflowError):
            # Its memory cannot be read, or the descriptor is not open.
            error = 0 if call.paths[0].use == "runs" else errno.EACCES
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identity, 0, -error, 0 if error else _CONTINUE))

    def _judge(self, pid: int, call: Call, path: Path, arguments: list[int]) -> int:
        """The error to give, or zero."""
        name = "" if path.name is None else _text_at(pid, arguments[path.name])
        if name in ("/dev/stdout", "/dev/stderr"):
            return 0
        folder = _AT_WORKING_FOLDER if path.folder is None else ctypes.c_int(arguments[path.folder]).value
        # CUDA unlinks the empty name of an abstract socket, and gives up on any other error.
        if not name and folder == _AT_WORKING_FOLDER:
            return errno.ENOENT
        follows = path.follows_links and not (call.link_flags and arguments[call.link_flags] & _AT_NO_FOLLOW)
        place = _resolve(pid, folder, name, follows)
        if path.use == "runs":
            is_launcher = os.path.basename(place) in LAUNCHERS and os.path.exists(place) and not self._is_free(place)
            return self._refuse(Refusal("launcher", os.path.basename(place))) if is_launcher else 0
        if self._is_free(place) or self._is_own_shared_memory(place):
            return 0
        flags = None if call.open_flags is None else arguments[call.open_flags]
        exists = os.path.lexists(place)
        # These would change nothing, as with `mkdir -p`, `rm -f` and a lock file.
        if exists and (path.use == "makes" or (flags or 0) & os.O_EXCL):
            return errno.EEXIST
        if not exists and (path.use == "changes" or (flags is not None and not flags & os.O_CREAT)):
            return errno.ENOENT
        if exists and flags is not None and not flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            return 0
        return errno.EACCES if "/__pycache__" in place else self._refuse(Refusal("write", place))

    def _is_free(self, place: str) -> bool:
        if any(is_within(place, folder) for folder in self._plan.writable):
            return True
        # The kernel names so a file that is reached by its descriptor alone.
        if place.endswith(" (deleted)") and not os.path.lexists(place):
            return True
        return any(is_within(place, folder) for folder in KERNEL_FOLDERS) and not is_within(place, SHARED_MEMORY)

    def _is_own_shared_memory(self, place: str) -> bool:
        if not is_within(place, SHARED_MEMORY):
            return False
        top = "/".join(place.split("/")[:4])
        if not os.path.lexists(top):
            self._shared.add(top)
        return top in self._shared

    def _refuse(self, refusal: Refusal) -> int:
        self._plan.note(refusal)
        return errno.EACCES


def _text_at(pid: int, address: int) -> str:
    if not address:
        return ""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, address).partition(b"\0")[0])


def _resolve(pid: int, folder: int, name: str, follows_links: bool) -> str:
    start = f"/proc/{pid}/cwd" if folder == _AT_WORKING_FOLDER else f"/proc/{pid}/fd/{folder}"
    path = os.path.join(start, _OWN_FOLDER.sub(f"/proc/{pid}", name))
    above, last = os.path.split(path)
    if follows_links or last in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(above), last)
