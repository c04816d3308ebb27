"""Saves over a checkpoint, and is killed before each system call in turn, is interrupted, or runs out of room."""

import itertools
import os
import resource
import signal
import sys

import torch
from torch import nn

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.storage.atomic import replace_file

mode, folder = sys.argv[1:]
path = os.path.join(folder, "last.pt")
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
larger = {"step": 2, "data": [torch.ones(9000) for _ in range(4)]}


def kill_at(moment):
    calls = itertools.count()

    def profile(frame, event, function):
        is_system_call = event == "c_call" and (
            getattr(function, "__module__", None) == "posix" or function.__name__ == "write"
        )
        if is_system_call and frame.f_code.co_filename.endswith("atomic.py") and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(profile)


def interrupt_at(moment):
    calls = itertools.count()

    def profile(frame, event, function):
        # Python runs a signal's handler as a function starts, or as a built-in one returns.
        in_save = frame.f_code.co_filename.endswith(("atomic.py", "serialization.py"))
        if in_save and event in ("call", "c_return") and next(calls) == moment:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)


if mode == "interrupt":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save_checkpoint(path, extras={"step": 1})
    for moment in itertools.count():
        interrupt_at(moment)
        try:
            replace_file(path, lambda file: torch.save({"step": 2, "data": torch.ones(9000)}, file))
        except BaseException as error:
            outcome = type(error).__name__
        else:
            break
        sys.setprofile(None)
        print(outcome, torch.load(path, weights_only=True)["step"], *os.listdir(folder))
    sys.setprofile(None)
elif mode != "kill":
    save_checkpoint(path, model, extras={"step": 1})
    if mode == "limit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    try:
        save_checkpoint(path, model, extras=larger)
    except CheckpointError as error:
        print(error, file=sys.stderr)
    print(safe_resume(path, model).extras["step"], os.listdir(folder))
else:
    for moment in itertools.count():
        save_checkpoint(path, model, extras={"step": 1})
        if (pid := os.fork()) == 0:
            kill_at(moment)
            save_checkpoint(path, model, extras=larger)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(status, safe_resume(path, model).extras["step"], flush=True)
        if status == 0:
            break
