"""Stands in for torchrun on the CPU: `python fork_ranks.py RANKS SCRIPT ARGUMENT...`.

Importing torch's distributed parts takes longer than most scripts run, so the ranks are forks of one import. This
process hosts their store, as torchrun's agent does.
"""

import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import wait

os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.optim


def run(rank, ports):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(ports.get()))
    runpy.run_path(sys.argv[0], run_name="__main__")


count, sys.argv = sys.argv[1], sys.argv[2:]
os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, TORCHELASTIC_USE_AGENT_STORE="True")
os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
context = multiprocessing.get_context("fork")
ports = context.SimpleQueue()
ranks = [context.Process(target=run, args=(rank, ports)) for rank in range(int(count))]
for process in ranks:
    process.start()
# Only now, since a fork would copy its thread's locks.
store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
for _ in ranks:
    ports.put(store.port)
while running := [process for process in ranks if process.exitcode is None]:
    if any(process.exitcode for process in ranks):
        for process in running:
            process.kill()
    wait([process.sentinel for process in running])
sys.exit(any(process.exitcode for process in ranks))
