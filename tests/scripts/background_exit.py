"""How a process ends while it saves. Each case is a fork that goes through Python's own exit, and prints one line."""

import atexit
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

from checkpoint_doctor import Checkpointer, CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.save import checkpoint

folder = Path(sys.argv[1])
agree = checkpoint.agree
# Large enough for several threads.
extras = {"data": torch.ones(3 * 2**20)}


def agree_later(*arguments):
    time.sleep(0.2)
    return agree(*arguments)


def exit_waits(path):
    save_checkpoint(path, extras=extras, background=True)


def exit_with_a_status_waits(path):
    save_checkpoint(path, extras=extras, background=True)
    sys.exit(3)


def an_exit_handler_saves(path):
    atexit.register(save_checkpoint, path, extras=extras, background=True)


def failure_at_exit(path):
    global log
    log = open(f"{path}.log", "w")  # noqa: SIM115
    atexit.register(log.write, "the exit handler ran")
    save_checkpoint("/dev/null/last.pt", extras=extras, background=True)


def failure_that_was_handled(path):
    try:
        save_checkpoint("/dev/null/last.pt", extras=extras, background=True).result()
    except CheckpointError:
        return


def failure_in_a_worker_process(path):
    worker = multiprocessing.get_context("fork").Process(target=failure_at_exit, args=(path,))
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)


def a_fork_saves_beside_its_parent(path):
    save_checkpoint(path, extras=extras, background=True)
    other = {"extras": {"data": torch.zeros(3 * 2**20)}, "background": True}
    worker = multiprocessing.get_context("fork").Process(target=save_checkpoint, args=(f"{path}.other",), kwargs=other)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)


def a_pool_can_still_be_ended(path):
    with Checkpointer(f"{path}.run", torch.nn.Linear(1, 1)):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        worker.start()
        time.sleep(0.2)
        worker.terminate()
        worker.join()
    sys.exit(-worker.exitcode)


def sigterm_reaches_the_loaders_workers_too(path):
    os.setpgid(0, 0)
    # The workers treat a signal from their own parent as a request to leave quietly.
    sender = multiprocessing.get_context("fork").Process(target=os.killpg, args=(os.getpid(), signal.SIGTERM))
    with Checkpointer(f"{path}.run", torch.nn.Linear(1, 1)) as checkpoints:
        for _ in torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"):
            sender.start()
            time.sleep(0.3)
            checkpoints.after_step()


checkpoint.agree = agree_later
for case in sys.argv[2:]:
    path = folder / case
    if (pid := os.fork()) == 0:
        os.dup2(os.open(f"{path}.stderr", os.O_WRONLY | os.O_CREAT), 2)
        globals()[case](path)
        sys.exit()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    is_saved = path.exists() and torch.equal(safe_resume(path).extras["data"], extras["data"])
    print(json.dumps([case, [status, is_saved]]), flush=True)
