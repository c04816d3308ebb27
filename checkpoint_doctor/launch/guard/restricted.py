"""The level `restricted`: the kernel refuses every write outside scratch.

Landlock refuses in silence, and lets modes and times be changed. So seccomp first hands each call that would change a
file to the launcher, which answers it and knows the path. Landlock stands behind that, where the kernel has it.
"""

import contextlib
import ctypes
import errno
import os
import struct

from . import libc
from .system_calls import ARCHITECTURES, KERNEL_FOLDERS, UNSUPPORTED, WRITE_FLAGS, calls_of

_NO_NEW_PRIVILEGES = 38
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _CHANGE_FOLDER, _TRUNCATE = 0x2, 0x3FF0, 0x4000
_SET_FILTER, _NEW_LISTENER, _UNINTERRUPTED = 1, 0x8, 0x20
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
# Offsets in struct seccomp_data.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16


def restrict(writable: list[str]) -> int:
    """Gives the descriptor on which the launcher gets this process's calls, and those of its descendants."""
    machine = os.uname().machine
    if machine not in ARCHITECTURES:
        raise OSError(f"the system calls of {machine} are not known")
    libc.call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    with contextlib.suppress(OSError):
        _apply_landlock([*writable, *KERNEL_FOLDERS])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _filter(machine)))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    number = ARCHITECTURES[machine].seccomp
    # Since Linux 5.19 a signal need not interrupt a call that is being answered.
    with contextlib.suppress(OSError):
        return libc.call("syscall", number, _SET_FILTER, _NEW_LISTENER | _UNINTERRUPTED, program)
    return libc.call("syscall", number, _SET_FILTER, _NEW_LISTENER, program, about="seccomp")


def _apply_landlock(writable: list[str]) -> None:
    version = libc.call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    # The first version forbids every move between folders, even in scratch.
    if version < 2:
        return
    of_files = _WRITE_FILE | (_TRUNCATE if version > 2 else 0)
    rules = libc.call("syscall", _LANDLOCK_CREATE, struct.pack("Q", of_files | _CHANGE_FOLDER), 8, 0)
    for path in writable:
        rule = struct.pack("=Qi", of_files | _CHANGE_FOLDER, os.open(path, os.O_PATH))
        libc.call("syscall", _LANDLOCK_ADD, rules, 1, rule, 0)
    # For /dev/stdout and /dev/stderr. A pipe needs no rule, and takes none.
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            libc.call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", of_files, descriptor), 0)
    libc.call("syscall", _LANDLOCK_RESTRICT, rules, 0)


def _filter(machine: str) -> list[tuple[int, int, int, int]]:
    """Each step is an operation, how many steps to skip if it holds and if not, and an operand."""
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, ARCHITECTURES[machine].audit)]
    steps += [(_RETURN, 0, 0, _NO_SUCH_CALL), (_LOAD, 0, 0, _NUMBER)]
    for number in UNSUPPORTED:
        steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NO_SUCH_CALL)]
    for number, call in calls_of(machine).items():
        answer = [(_RETURN, 0, 0, _ASK)]
        if call.open_flags is not None:
            test = [(_LOAD, 0, 0, _ARGUMENTS + 8 * call.open_flags), (_IF_ANY_BIT, 1, 0, WRITE_FLAGS)]
            answer = [*test, (_RETURN, 0, 0, _ALLOW), *answer]
        steps += [(_IF_EQUAL, 0, len(answer), number), *answer]
    return [*steps, (_RETURN, 0, 0, _ALLOW)]
