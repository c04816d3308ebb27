"""Two ranks save over an earlier folder. One is killed at each stage of writing in turn, or room runs out."""

import itertools
import os
import signal
import sys
import tempfile

import torch
import torch._dynamo  # Or each fork would import it.
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint

mode, folder = sys.argv[1:]
path = os.path.join(folder, "sharded")
CHANGES = {"mkdir", "write", "fsync", "link", "rename", "replace", "unlink", "rmdir"}


def kill_at(moment):
    calls, writes = itertools.count(), itertools.count()

    def profile(frame, event, function):
        if event != "c_call" or function.__name__ not in CHANGES:
            return
        # Most writes are a zip's small headers, and only fill a buffer.
        if (function.__name__ != "write" or next(writes) % 16 == 0) and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(profile)


def save(rank, store, step, width, moment):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    weight = distribute_tensor(torch.full((2, width), float(step)), init_device_mesh("cpu", (2,)), [Shard(0)])
    model = nn.ParameterList([weight])
    if moment is not None:
        kill_at(moment)
    try:
        save_checkpoint(path, model, extras={"step": step})
    except CheckpointError as error:
        os.write(2, f"{error}\n".encode())


def save_on_two_ranks(step, width=4, victim=None, moment=None):
    """Whether a rank was killed. The other is then killed too, as torchrun would."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = set()
        for rank in range(2):
            if (pid := os.fork()) == 0:
                save(rank, f"{scratch}/store", step, width, moment if rank == victim else None)
                os._exit(0)
            ranks.add(pid)
        killed = False
        while ranks:
            pid, status = os.wait()
            ranks.remove(pid)
            killed |= os.WIFSIGNALED(status)
            for other in ranks if status else ():
                os.kill(other, signal.SIGKILL)
    return killed


def saved_step():
    model = nn.ParameterList([torch.zeros(2, 4)])
    step = safe_resume(path, model).extras["step"]
    assert model[0].unique().tolist() == [step]
    return step


steps = itertools.count(1)
save_on_two_ranks(next(steps))
if mode == "full":
    save_on_two_ranks(next(steps), width=2**20)
    print(saved_step(), len(os.listdir(path)))
else:
    for victim in (1, 0):
        for moment, step in enumerate(steps):
            before, killed = saved_step(), save_on_two_ranks(step, victim=victim, moment=moment)
            print(victim, killed, {before: "earlier", step: "new"}[saved_step()], flush=True)
            if not killed:
                break
