"""The first program of a trial. It has the kernel guard this process, and then becomes the user's command."""

import json
import os
import signal
import socket
import sys

from ...recording.guard_plan import GUARD_VARIABLE, GuardPlan

# The exit status where the kernel would not do it.
CANNOT_GUARD = 125


def main() -> None:
    options, command = json.loads(sys.argv[1]), sys.argv[2:]
    # Python changes its own environment as it starts.
    with open("/proc/self/environ", "rb") as file:
        environment = dict(os.fsdecode(item).partition("=")[::2] for item in file.read().split(b"\0") if item)
    plan = GuardPlan.from_json(environment[GUARD_VARIABLE])
    with socket.socket(fileno=options.pop("channel")) as channel:
        try:
            descriptor = _enter(plan, options)
        except OSError as error:
            channel.send(str(error.strerror or error).encode(errors="replace"))
            sys.exit(CANNOT_GUARD)
        socket.send_fds(channel, [b"\0"], [] if descriptor is None else [descriptor])
    if not command:
        # Shows that the launcher can read and answer this process's calls.
        os.mkdir(os.path.join(plan.folder, "answered"))
        return
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**environment, GUARD_VARIABLE: plan.to_json()})
    except OSError as error:
        sys.exit(f"Cannot run {command[0]!r}: {error.strerror}.")


def _enter(plan: GuardPlan, options: dict[str, object]) -> int | None:
    if plan.level == "view":
        from .view import enter_view

        return enter_view(plan, **options)  # type: ignore[arg-type]
    from .restricted import restrict

    return restrict(plan.writable)
