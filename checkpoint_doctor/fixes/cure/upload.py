"""Copying many host storages to a device at once.

CUDA takes memory that is not pinned through one buffer of its own, however many threads ask. Through pinned buffers of
ours, on several threads, it is several times faster.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch

from ...base.text import MIB
from ...checkpoints.tensors.buffers import host_buffer
from ...checkpoints.threads import share, thread_count

# Less is copied sooner than the buffers are pinned.
MIN_BYTES = 64 * MIB
_BUFFER_BYTES = 4 * MIB
_MOST_THREADS = 6


def uploaded(hosts: list[torch.UntypedStorage], device: torch.device) -> list[torch.Tensor]:
    """The bytes of each. They are allocated in this order, and filled on the device's default stream."""
    targets = [torch.empty(host.nbytes(), dtype=torch.uint8, device=device) for host in hosts]
    pieces = [
        (host.data_ptr() + start, target[start : start + _BUFFER_BYTES])
        for host, target in zip(hosts, targets, strict=True)
        for start in range(0, host.nbytes(), _BUFFER_BYTES)
    ]
    share(pieces, partial(_fill, device), thread_count(_MOST_THREADS))
    return targets


def _fill(device: torch.device, pieces: Iterator[tuple[int, torch.Tensor]]) -> None:
    gpu = device if device.type == "cuda" else None
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        if gpu is not None:
            # A new thread starts on cuda:0, and would make a context there.
            stack.enter_context(torch.cuda.device(gpu))
        buffer = torch.frombuffer(stack.enter_context(host_buffer(_BUFFER_BYTES, gpu)), dtype=torch.uint8)
        for address, target in pieces:
            ctypes.memmove(buffer.data_ptr(), address, target.nbytes)
            target.copy_(buffer if target.nbytes == _BUFFER_BYTES else buffer[: target.nbytes])
